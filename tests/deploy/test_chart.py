import json

import pytest
import yaml

from gateway.config.pools import ModelConfig, PoolConfig
from gateway.config.reader import read_config

pytestmark = pytest.mark.services
CUSTOM_KINDS = {"ServiceMonitor", "PrometheusRule", "ScaledObject"}  # kubernetes-validate has no schemas for these
TP = ("--values", "helm/weir/values-tp.yaml")


@pytest.fixture
def render(tool, tmp_path):
    """The chart's objects by kind and name, once Kubernetes' schemas accept them."""
    import kubernetes_validate  # plain `make test` collects this file without the dev extra

    def objects(*flags, **values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        text = tool("helm", "template", "w", "helm/weir", "-n", "llm", *flags, "--values", tmp_path / "values.json")
        documents = [document for document in yaml.safe_load_all(text) if document]
        for document in documents:
            if document["kind"] not in CUSTOM_KINDS:
                kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
        return {f"{document['kind']}/{document['metadata']['name']}": document for document in documents}

    return objects


@pytest.fixture
def gateway_config(tmp_path):
    def read(objects):
        (tmp_path / "weir.yaml").write_text(objects["ConfigMap/w-gateway"]["data"]["weir.yaml"])
        return read_config(tmp_path / "weir.yaml")

    return read


def pod(objects, name):
    spec = objects[f"Deployment/w-{name}"]["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


@pytest.mark.parametrize(("flags", "gpus"), [((), 1), (TP, 4)])
def test_replicas_get_their_gpus_and_time_to_load(tool, render, flags, gpus):
    tool("helm", "lint", "--strict", "helm/weir", *flags)
    _, vllm = pod(render(*flags), "vllm")
    assert vllm["resources"]["limits"]["nvidia.com/gpu"] == gpus
    assert f"--tensor-parallel-size={gpus}" in vllm["args"]
    assert vllm["startupProbe"]["periodSeconds"] * vllm["startupProbe"]["failureThreshold"] > 600


def test_the_gateway_finds_the_charts_services(render, gateway_config):
    objects = render()
    config = gateway_config(objects)
    assert [entry.url for entry in config.backends] == ["dns+http://w-vllm.llm.svc:8000"]
    assert objects["Service/w-vllm"]["spec"]["clusterIP"] == "None"
    assert config.redis == "redis://w-redis:6379"
    assert config.port == pod(objects, "gateway")[1]["ports"][0]["containerPort"]
    for name in ("gateway", "vllm", "redis"):
        labels = objects[f"Deployment/w-{name}"]["spec"]["template"]["metadata"]["labels"]
        assert objects[f"Service/w-{name}"]["spec"]["selector"] == labels


def test_pods_are_not_killed_before_they_have_drained(render, gateway_config):
    objects = render(gateway={"drainSeconds": 300}, vllm={"drainSeconds": 300})
    assert gateway_config(objects).grace_period == 300
    assert "--shutdown-timeout=300" in pod(objects, "vllm")[1]["args"]
    for name in ("gateway", "vllm"):
        spec, container = pod(objects, name)
        assert (
            spec["terminationGracePeriodSeconds"] > int(container["lifecycle"]["preStop"]["exec"]["command"][1]) + 300
        )
        assert objects[f"PodDisruptionBudget/w-{name}"]["spec"]["maxUnavailable"] == 1


def test_values_arrive_as_written(render, gateway_config, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    args = ["--max-model-len", 1048576, "--hf-overrides", '{"a": "b: c"}\n#{{ .x }}']
    config = {"tenants": {"a: b": {"api_keys": ["${KEY}"], "tokens_per_minute": 20_000_000}}, "max_queue": 1_000_000}
    objects = render(
        vllm={"model": "x: y", "args": args, "cacheClaim": "weights", "existingSecret": "hub"},
        gateway={"config": config, "existingSecret": "keys"},
        monitoring={"labels": {"release": "stack"}, "attainmentTarget": 0.99},
    )
    rendered = pod(objects, "vllm")[1]["args"]
    assert (rendered[0], rendered[-4:]) == ("x: y", list(map(str, args)))
    assert gateway_config(objects).tenants["a: b"].api_keys == ("secret",)
    assert gateway_config(objects).max_queue == 1_000_000
    assert objects["ServiceMonitor/w-metrics"]["metadata"]["labels"]["release"] == "stack"
    assert objects["PrometheusRule/w-rules"]["spec"]["groups"][0]["rules"][0]["expr"] == "vector(0.99)"
    assert json.loads(objects["ConfigMap/w-dashboard"]["data"]["weir.json"])["uid"] == "weir"


def test_only_gateways_before_replicas_elsewhere(render, gateway_config):
    objects = render(
        vllm={"enabled": False},
        redis={"enabled": False},
        monitoring={"serviceMonitor": False, "rules": False, "dashboard": False},
        gateway={"config": {"backends": ["http://gpu1:8000"]}},
    )
    assert {name.split("/")[1] for name in objects} == {"w-gateway"}
    assert ([entry.url for entry in gateway_config(objects).backends], gateway_config(objects).redis) == (
        ["http://gpu1:8000"],
        None,
    )


def test_the_commented_pools_load_with_a_providers_key_from_a_secret(render, gateway_config, deploy, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "secret")
    values = yaml.safe_load((deploy / "helm/weir/values.yaml").read_text().replace("\n    # ", "\n    "))
    reference = {"name": "provider", "key": "token"}
    objects = render(
        gateway={"config": values["gateway"]["config"], "secretKeys": {"PROVIDER_KEY": reference}},
        vllm={"pool": "stable"},
        networkPolicy={"otherReleases": ["main"]},
    )
    config = gateway_config(objects)
    assert ([entry.url for entry in config.pools["stable"].backends], config.backends) == (
        ["dns+http://w-vllm.llm.svc:8000"],
        (),
    )
    assert (config.pools["provider"].backends[0].api_key, config.cors_origins) == (
        "secret",
        ("https://app.example.com",),
    )
    assert pod(objects, "gateway")[1]["env"] == [{"name": "PROVIDER_KEY", "valueFrom": {"secretKeyRef": reference}}]
    for name, releases in (("vllm", ["w", "main"]), ("redis", ["w"])):
        peers = objects[f"NetworkPolicy/w-{name}"]["spec"]["ingress"][0]["from"]
        labels = [peer["podSelector"]["matchLabels"] for peer in peers if "podSelector" in peer]
        assert [each["app.kubernetes.io/instance"] for each in labels] == releases


def test_the_schema_knows_every_key_of_pools_and_models(deploy):
    known = json.loads((deploy / "helm/weir/values.schema.json").read_text())["definitions"]
    assert known["pool"]["properties"].keys() == PoolConfig.model_fields.keys()
    assert known["model"]["properties"].keys() == ModelConfig.model_fields.keys()


def test_an_autoscaler_owns_the_replica_count(render):
    scaling = {"enabled": True, "signal": "waiting", "threshold": 2.5, "scaleDownWindowSeconds": 900}
    keda, hpa = (render(autoscaling=scaling | {"kind": kind}) for kind in ("keda", "hpa"))
    assert "replicas" not in keda["Deployment/w-vllm"]["spec"]
    trigger = keda["ScaledObject/w-vllm"]["spec"]["triggers"][0]["metadata"]
    assert (trigger["query"], trigger["threshold"]) == (
        'sum(vllm:num_requests_waiting{namespace="llm",fleet="w"})',
        "2.5",
    )
    spec = hpa["HorizontalPodAutoscaler/w-vllm"]["spec"]
    assert spec["metrics"][0]["external"]["metric"]["name"] == "weir_vllm_waiting"
    assert spec["behavior"]["scaleDown"]["stabilizationWindowSeconds"] == 900


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("vllm.tensorParalelSize=2", "tensorParalelSize"),
        ("autoscaling.signal=cpu", "signal"),
        ("gateway.config.models.m.overfow=p", "overfow"),
        ("gateway.config.pools.p.backends[0].api_key=sk-plain", "api_key"),
        ("vllm.enabled=false", "gateway.config.backends"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above maxReplicas"),
    ],
)
def test_a_wrong_value_is_named(tool, setting, cause):
    assert cause in tool("helm", "template", "w", "helm/weir", "--set", setting, succeeds=False)
