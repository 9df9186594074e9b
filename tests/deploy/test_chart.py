import json
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from gateway.config.pools import ModelConfig, PoolConfig
from gateway.config.reader import read_config
from tests.processes import gateway
from tests.scripted import ScriptedReplica, answer

pytestmark = pytest.mark.services
OPERATOR = ("--api-versions", "monitoring.coreos.com/v1")
TP = ("--values", "helm/weir/values-tp.yaml")


@pytest.fixture
def notes(tool, tmp_path):
    def text(**values):
        (tmp_path / "values.json").write_text(json.dumps(values))
        printed = tool("helm", "install", "w", "helm/weir", "--dry-run=client", "--values", tmp_path / "values.json")
        return printed.partition("NOTES:")[2]

    return text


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
        *OPERATOR,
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
    text = (deploy / "helm/weir/values.yaml").read_text()
    values = yaml.safe_load(text.replace("config: {}", "config:").replace("\n    # ", "\n    "))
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


@pytest.mark.parametrize(
    ("slo", "expected"),
    [
        ({}, "ttft=1s,tpot=50ms"),
        ({"slo": {"ttft": "2s"}}, "ttft=2s"),
        ({"slo": "e2e=9s"}, "e2e=9s"),
        ({"slo": {"tpot": None}}, "ttft=1s"),
        ({"slo": {"ttft": "2s", "tpot": None}}, "ttft=2s"),
        ({"slo": None}, ""),
    ],
)
def test_an_slo_replaces_the_default_whole(render, gateway_config, slo, expected):
    assert str(gateway_config(render(validate=False, gateway={"config": slo})).slo) == expected


@pytest.mark.parametrize(
    ("values", "stopped_first", "note"),
    [
        ({}, 1, None),
        ({"vllm": {"replicas": 1}}, 0, "waits until there are GPUs"),
        ({"autoscaling": {"enabled": True}}, 0, "waits until there are GPUs"),
        ({"vllm": {"replicas": 1}, "autoscaling": {"enabled": True, "minReplicas": 2}}, 1, None),
        ({"vllm": {"replicas": 1, "rollingUpdate": {"maxSurge": 0}}}, 1, "an outage"),
        ({"vllm": {"replicas": 1, "rollingUpdate": {"maxUnavailable": "100%"}}}, "100%", "an outage"),
    ],
)
def test_a_rollout_keeps_a_single_replica_or_warns(render, notes, values, stopped_first, note):
    spec = render(validate=False, **values)["Deployment/w-vllm"]["spec"]
    assert spec["strategy"]["rollingUpdate"]["maxUnavailable"] == stopped_first
    assert note in notes(**values) if note else "single replica" not in notes(**values)


@pytest.mark.parametrize(
    ("generate", "health", "lives"),
    [
        ((200, b""), 200, True),
        ((404, {"detail": "Not Found"}), 200, True),
        ((404, {"detail": "Not Found"}), 503, False),
        ((503, {"status": "not_ready", "reason": "sleeping"}), 200, True),
        ((503, {"status": "not_ready", "reason": "probe_timeout"}), 200, False),
    ],
)
def test_liveness_spares_an_older_vllm_and_a_paused_engine(render, generate, health, lives):
    assert pod(render(validate=False), "vllm")[1]["livenessProbe"]["httpGet"]["path"] == "/health"
    probe = pod(render(validate=False, vllm={"livenessPath": "/health_generate"}), "vllm")[1]["livenessProbe"]
    with ScriptedReplica() as replica:
        replica.pages = {"/health_generate": generate, "/health": (health, b"")}
        command = [sys.executable, *probe["exec"]["command"][1:-1], str(replica.port)]
        assert (subprocess.run(command).returncode == 0) == lives


@pytest.mark.parametrize(
    ("memory", "mebibytes"), [("2Gi", 512), ("1.5Gi", 384), ("1G", 238), (1 << 30, 256), (None, 2048)]
)
def test_held_bodies_follow_the_memory_limit(render, gateway_config, memory, mebibytes):
    objects = render(validate=False, gateway={"resources": {"limits": {"memory": memory}}})
    assert gateway_config(objects).limits.max_held_bytes == mebibytes << 20


def test_a_limit_on_bodies_that_the_pod_cannot_hold_is_kept_with_a_warning(render, gateway_config, notes):
    values = {"config": {"limits": {"max_held_bytes": "2GiB"}}}
    assert gateway_config(render(validate=False, gateway=values)).limits.max_held_bytes == 2 << 30
    assert "max_held_bytes" in notes(gateway=values) and "WARNING" not in notes()


def test_large_bodies_get_429_within_the_pods_memory(render, gateway_config, tmp_path):
    with ScriptedReplica() as replica, ThreadPoolExecutor(24) as threads:
        replica.default = lambda turn: answering.wait(60) and answer(turn)
        answering, config = threading.Event(), {"backends": replica.url, "slo": "none", "policy": "round-robin"}
        values = {"config": config, "resources": {"limits": {"memory": "512Mi"}}}
        gateway_config(render(validate=False, gateway=values, vllm={"enabled": False}, redis={"enabled": False}))
        body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "x" * (8 << 20)}], "stream": True})
        with gateway("--config", tmp_path / "weir.yaml", "--host", "127.0.0.1") as weir:
            calls = []
            while not any(call.done() for call in calls):
                assert len(calls) < 24
                calls.append(threads.submit(weir.http.post, "/v1/chat/completions", content=body))
                weir.wait_for(lambda: len(replica.received) == len(calls) or calls[-1].done())
            peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{weir.pid}/status").read_text())[1]) >> 10
            answering.set()
            print(f"peak: {peak} MiB")
            assert [call.result().status_code for call in calls] == [200] * 15 + [429] and peak < 512


@pytest.mark.parametrize("backends", ["http://gpu1:8000", ["http://gpu1:8000"], [{"url": "http://gpu1:8000"}]])
def test_backends_in_each_form_join_the_charts_own(render, gateway_config, backends):
    config = gateway_config(render(validate=False, gateway={"config": {"backends": backends}}))
    assert [entry.url for entry in config.backends] == ["http://gpu1:8000", "dns+http://w-vllm.llm.svc:8000"]


def test_the_tensor_parallel_example_has_a_token_and_a_lasting_cache(render):
    spec, vllm = pod(render(*TP, validate=False), "vllm")
    assert [each["valueFrom"]["secretKeyRef"]["name"] for each in vllm["env"] if each["name"] == "HF_TOKEN"]
    assert "hostPath" in spec["volumes"][1]
    claimed, _ = pod(render(*TP, validate=False, vllm={"cacheClaim": "weights"}), "vllm")
    assert claimed["volumes"][1]["persistentVolumeClaim"] == {"claimName": "weights"}


def test_each_model_has_its_own_pods_and_autoscaler(render, gateway_config):
    more = {
        "b": {"model": "b", "image": {"tag": 20260102}, "autoscaling": {"maxReplicas": 3}},
        "c": {"model": "c", "replicas": 0, "autoscaling": {"enabled": False}},
    }
    objects = render(extraModels=more, vllm={"args": ["--x"]}, autoscaling={"enabled": True})
    names = ["w-vllm", "w-b-vllm", "w-c-vllm"]
    assert [entry.url for entry in gateway_config(objects).backends] == [f"dns+http://{n}.llm.svc:8000" for n in names]
    for name in names:
        labels = objects[f"Deployment/{name}"]["spec"]["template"]["metadata"]["labels"]
        assert objects[f"NetworkPolicy/{name}"]["spec"]["podSelector"]["matchLabels"] == labels
    second = pod(objects, "b-vllm")[1]
    assert (second["image"], second["args"][0], "--x" in second["args"]) == ("vllm/vllm-openai:20260102", "b", False)
    assert [objects[f"ScaledObject/{name}"]["spec"]["maxReplicaCount"] for name in names[:2]] == [8, 3]
    assert [objects[f"Deployment/{name}"]["spec"].get("replicas") for name in names] == [None, None, 0]
    assert "ScaledObject/w-c-vllm" not in objects


def test_monitors_are_made_where_they_are_defined_or_asked_for(render):
    def made(*flags, **monitoring):
        return [
            name for name in render(*flags, validate=False, monitoring=monitoring) if re.match("ServiceM|Prom", name)
        ]

    assert made() == [] and made(*OPERATOR, serviceMonitor=False, rules=False) == []
    assert (
        made(*OPERATOR)
        == made(serviceMonitor=True, rules=True)
        == ["PrometheusRule/w-rules", "ServiceMonitor/w-metrics"]
    )


def test_the_released_charts_values_work_without_todays_defaults(tool, deploy, tmp_path):
    """Which is how `helm upgrade --reuse-values` renders."""
    chart = shutil.copytree(deploy / "helm/weir", tmp_path / "chart")
    shutil.copy(deploy.parent / "tests/release/stored/values.yaml", chart)
    for kind, made in (("keda", "ScaledObject"), ("hpa", "HorizontalPodAutoscaler")):
        text = tool("helm", "template", "w", chart, "--set", f"autoscaling.enabled=true,autoscaling.kind={kind}")
        assert f"kind: {made}" in text and "kind: ServiceMonitor" in text and "<nil>" not in text


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("vllm.tensorParalelSize=2", "tensorParalelSize"),
        ("autoscaling.signal=cpu", "signal"),
        ("gateway.config.models.m.overfow=p", "overfow"),
        ("gateway.config.pools.p.backends[0].api_key=sk-plain", "api_key"),
        ("extraModels.b.replicas=1", "model"),
        ("extraModels.b.model=b,extraModels.b.autoscaling.treshold=1", "treshold"),
        ("vllm.enabled=false", "gateway.config.backends"),
        ("autoscaling.enabled=true,autoscaling.minReplicas=9", "above maxReplicas"),
    ],
)
def test_a_wrong_value_is_named(tool, setting, cause):
    assert cause in tool("helm", "template", "w", "helm/weir", "--set", setting, succeeds=False)
