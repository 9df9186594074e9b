"""The generated files against Kubernetes' schemas, the chart, and a real Prometheus."""

import subprocess
from pathlib import Path

import pytest
import yaml

from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.manifests import ScaleTarget, manifests
from loadtest.studies.autoscale.signals import SIGNALS
from tests.processes import gateway, run_weir, sim
from tests.prometheus import prometheus

pytestmark = pytest.mark.services

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "weir"
LABELS = {"namespace": "default", "fleet": "weir"}


def files(signal, labels):
    return manifests(Scaler(signal, 0.875, 2, 9, 600), ScaleTarget(labels=labels), "A comment.")


def rendered(values, *settings):
    command = ["helm", "template", "weir", CHART, "--values", values, "--set", "autoscaling.kind=" + ",".join(settings)]
    documents = yaml.safe_load_all(subprocess.run(command, check=True, capture_output=True).stdout)
    return next(each for each in documents if each and each["kind"] in ("ScaledObject", "HorizontalPodAutoscaler"))


@pytest.mark.parametrize("signal", SIGNALS)
def test_the_hpa_validates_and_the_chart_renders_the_same_scalers(signal, tmp_path):
    import kubernetes_validate

    hpa = yaml.safe_load(files(signal, {"fleet": "weir"})["hpa.yaml"])
    kubernetes_validate.validate(hpa, kubernetes_validate.utils.latest_version(), strict=True)
    texts = files(signal, LABELS | {"model": "Qwen/Qwen3-8B"})
    (values := tmp_path / "values.yaml").write_text(texts["values.yaml"])
    assert rendered(values, "hpa")["spec"] == hpa["spec"]
    assert (
        rendered(values, "keda", "gateway.config.backends=http://other:8000")["spec"]
        == yaml.safe_load(texts["scaledobject.yaml"])["spec"]
    )


def test_each_query_returns_one_value_from_prometheus(tmp_path):
    def query(signal, labels):
        return yaml.safe_load(files(signal, labels)["scaledobject.yaml"])["spec"]["triggers"][1]["metadata"]["query"]

    with (
        sim() as replicas,
        gateway("--slo", "ttft=1s,tpot=50ms", backends=replicas.urls) as weir,
        prometheus(tmp_path, {"weir": [weir.url], "vllm": replicas.urls}, labels=LABELS) as server,
    ):
        run_weir("bench", "--url", weir.url, "--workload", "1024x8", "--rate", 10, "--duration", 3, "--out", tmp_path)
        for signal in SIGNALS:
            for labels in ({}, LABELS, LABELS | {"model": "llama-8b-h100"}):
                assert len(server.samples(query(signal, labels))) == 1
            assert server.query(query(signal, LABELS | {"model": "another"})) == []
        assert server.samples(f"{query('demand', LABELS)} > 0")
