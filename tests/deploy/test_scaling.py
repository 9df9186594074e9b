"""What an autoscaler reads. With no value from a trigger or a metric, it does not scale down."""

import signal
from contextlib import ExitStack

import pytest
import yaml

from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.manifests import ScaleTarget, manifests
from tests.processes import gateway, sim
from tests.prometheus import prometheus

pytestmark = pytest.mark.services
MODEL = "Qwen/Qwen3-8B"


def queries(scaled_object):
    triggers = [trigger["metadata"] for trigger in scaled_object["spec"]["triggers"]]
    assert {trigger["ignoreNullValues"] for trigger in triggers} == {"false"}
    return [trigger["query"] for trigger in triggers]


@pytest.fixture
def rendered(render):
    def of(name="w-vllm", autoscaling=(), **values):
        objects = render(validate=False, autoscaling=dict(autoscaling, enabled=True), **values)
        return queries(objects[f"ScaledObject/{name}"])

    return of


@pytest.fixture
def evaluates(tool, deploy, tmp_path):
    """Checks (query, seconds, value or None) in promtool, against series that have a sample every 15 s."""

    def check(series, expected):
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        cases = [
            {"expr": f"sum({query})", "eval_time": f"{at}s", "exp_samples": [{"value": value}] * (value is not None)}
            for query, at, value in expected
        ]
        test = {"interval": "15s", "input_series": inputs, "promql_expr_test": cases}
        rules = [str(deploy / "helm/weir/files/rules.yaml")]
        content = {"rule_files": rules, "evaluation_interval": "15s", "tests": [test]}
        (tmp_path / "test.yaml").write_text(yaml.safe_dump(content))
        tool("promtool", "test", "rules", tmp_path / "test.yaml")

    return check


def target(instance, job="w-gateway", fleet="w", **more):
    labels = {"namespace": "llm", "fleet": fleet, "job": job, "instance": instance} | more
    return "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def gateway_series(name, values="1x80", fleet="w", **overrides):
    """`values` says when it was scraped. Its demand is 1."""
    labels = {"weir_replica_up": {"replica": "r"}, "weir_demand_replicas": {"model": MODEL}}
    series = dict.fromkeys(["up", "weir_info", *labels], values) | {"process_start_time_seconds": "0x80"} | overrides
    return {m + target(name, fleet=fleet, **labels.get(m, {})): each for m, each in series.items() if each}


# Each begins at 300 s, and is over by 600 s.
EVENTS = {
    "a scrape outage": gateway_series("b", "1x19 stale _x18 1x40", up="1x19 0x19 1x40"),
    "a restart between scrapes": gateway_series("b", process_start_time_seconds="0x19 295x60"),
    "a gateway replaced": gateway_series("b", "1x19 stale") | gateway_series("c", "_x24 1x56"),
    "samples that stop coming": gateway_series("b", "1x19 _x12 1x48"),
    "a replica that is down": gateway_series("b", weir_replica_up="1x19 0x19 1x40"),
    "no replica listed": gateway_series("b", weir_replica_up="1x19 stale _x18 1x40"),
    "a replica that is loading": gateway_series("b") | {"up" + target("r", "w-vllm"): "_x20 0x19 1x40"},
}


@pytest.mark.parametrize("event", EVENTS)
def test_every_form_of_the_scaler_holds_through_an_event_and_then_resumes(rendered, evaluates, event):
    sure, plain = rendered()
    written = yaml.safe_load(manifests(Scaler("demand", 1, 1, 8, 0), ScaleTarget("w-vllm"), "")["scaledobject.yaml"])
    strangers = gateway_series("x", "0x80", fleet="other") | {"up" + target("y", "node", fleet=""): "0x80"}
    during = 390 if event == "samples that stop coming" else 345
    expected = [(plain, 15, 2)]
    for query, value in ((sure, 2), (queries(written)[0], 2), ('weir:steady:sum{fleet="w"}', 0)):
        expected += [(query, 45, None), (query, 210, value), (query, during, None), (query, 780, value)]
    evaluates(gateway_series("a") | EVENTS[event] | strangers, expected)


def test_each_query_reads_its_own_release_and_model(rendered, render, evaluates):
    series = {}
    for fleet, job, address, model, load in (
        ("w", "w-vllm", "10.0.0.1:8000", MODEL, 1),
        ("w", "w-b-vllm", "10.0.0.2:8000", "b.1", 10),
        ("w", "w-c-vllm", "10.0.0.3:8000", "bx1", 100),
        ("other", "other-vllm", "10.0.0.4:8000", MODEL, 1000),
    ):
        names = ["weir_demand_replicas" + target("g", fleet=fleet, model=model)]
        names += ["weir_inflight_requests" + target("g", fleet=fleet, replica=f"http://{address}#0")]
        names += [
            f"weir_pool_{m}" + target("g", fleet=fleet, pool=job) for m in ("demand_replicas", "inflight_requests")
        ]
        for metric in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"):
            names.append(f"vllm:{metric}" + target(address, job, fleet, model_name=model))
        series |= dict.fromkeys(names, f"{load}x2")
    more = {
        "b": {"model": "/weights", "args": ["--served-model-name", "b.1", "b2", "--seed", 1]},
        "c": {"model": "/weights", "args": ["--served_model_name=bx1"], "pool": "w-c-vllm"},
    }
    expected = []
    for name in ("demand", "inflight", "waiting", "kv"):
        values = {"extraModels": more, "autoscaling": {"enabled": True, "signal": name}}
        keda = render(validate=False, **values)
        hpa = render("--set=autoscaling.kind=hpa", validate=False, monitoring={"rules": True}, **values)
        for deployment, load in (("w-vllm", 1), ("w-b-vllm", 10), ("w-c-vllm", 100)):
            query = queries(keda[f"ScaledObject/{deployment}"])[1]
            expected.append((query, 15, load))
            (rule,) = hpa[f"PrometheusRule/{deployment}"]["spec"]["groups"][0]["rules"]
            metric = hpa[f"HorizontalPodAutoscaler/{deployment}"]["spec"]["metrics"][0]["external"]["metric"]
            assert rule["expr"] == query and rule["labels"] == metric["selector"]["matchLabels"] | {"namespace": "llm"}
    adapters = {"args": ["--enable-lora"]}
    expected.append((rendered(vllm=adapters)[1], 15, 111))
    expected.append((rendered(vllm=adapters, autoscaling={"models": [MODEL, "b.1"]})[1], 15, 11))
    evaluates(series, expected)


def test_a_query_of_ones_own_is_used_as_written(rendered):
    assert rendered(autoscaling={"query": "sum(mine)"}) == ["sum(mine)"]


def test_the_rendered_query_through_a_cold_start_a_restart_and_a_scrape_outage(rendered, tmp_path):
    releases = ("restarted", "unscraped", "calm")
    sure, plain = zip(*(rendered(f"{name}-vllm", release=name) for name in releases), strict=True)
    with sim("llama-8b-h100", "--model", MODEL) as replica, ExitStack() as stack:
        restarted, unscraped, calm = (stack.enter_context(gateway(backends=replica.urls)) for _ in releases)
        jobs = {"restarted": [restarted.url], "unscraped": [unscraped.url, calm.url], "calm": [calm.url]}
        server = stack.enter_context(prometheus(tmp_path, jobs, labels=lambda job: {"namespace": "llm", "fleet": job}))

        def values(each):
            return [[value for _, value in server.query(query)] for query in each]

        server.wait_for(lambda: values(plain) == [[0]] * 3)
        assert values(sure) == [[]] * 3
        server.wait_for(lambda: server.query(sure[0]) and values(sure) == [[0]] * 3)
        unscraped.signal(signal.SIGSTOP)
        restarted.kill()
        stack.enter_context(gateway(backends=replica.urls, port=restarted.port))
        server.samples('up{job="unscraped"} == 0')
        server.samples('time() - process_start_time_seconds{job="restarted"} < 50')
        server.wait_for(lambda: values(plain) == [[0]] * 3)
        assert values(sure) == [[], [], [0]]
