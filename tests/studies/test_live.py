"""Studies over real sockets, against `weir sim`."""

import json
import re
import signal

import httpx
import psutil
import pytest

from gateway.core.settings import Settings
from gateway.fleet.scrape import read_page
from loadtest import demo
from loadtest.studies.own_gateway import own_gateway
from tests.processes import PATIENCE, WEIR, Process, free_port, sim, wait_for

LOAD = "--workload 64x8 --rate 20 --duration 1"


@pytest.fixture(scope="module")
def fleet():
    with sim("llama-8b-h100", replicas=2) as process:
        yield process


def generated(url):
    return read_page(httpx.get(f"{url}/metrics", trust_env=False).content).generation_tokens


def test_a_url_is_measured_and_no_secret_is_kept(weir, fleet):
    secrets = ["--api-key", "hunter2", "--extra-body", '{"auth_token": "hunter2", "temperature": 0}']
    run = weir(f"bench --url {fleet.urls[0]}/v1/completions {LOAD} --duration 2", *secrets)
    assert run.summary["outcomes"] == {"ok": 40} and run.summary["simulated"]
    assert run.summary["engine"]["output_tokens_per_s"] > 0
    assert run.summary["tester"]["lag_max_ms"] > 0
    manifest = run.json("manifest.json")
    assert manifest["targets"]["target"]["engines"][fleet.urls[0]]["cache_config"]["block_size"]
    assert manifest["flags"]["--extra-body"]["temperature"] == 0
    assert not any("hunter2" in file.read_text() for file in run.folder.iterdir())


@pytest.mark.parametrize(("api", "kind"), [("completions", "s"), ("chat", "n"), ("messages", "s"), ("responses", "s")])
def test_an_agents_turn_finds_the_answer_before_it_in_the_cache(weir, fleet, tmp_path, api, kind):
    turns = [{"type": kind, "in": tokens, "out": 160 if tokens < 500 else 1} for tokens in (200, 500)]
    (tmp_path / "one.json").write_text(json.dumps({"requests": turns}))
    first, second = weir(f"bench --url {fleet.urls[0]} --api {api} --trace one.json --agents 1").rows()
    assert (first["session"], second["session"], first["stream"]) == ("s0", "s0", kind == "s")
    assert second["cached_tokens"] > 200 + 160 - 80 and abs(second["input_tokens"] - 500) < 16


def test_backends_are_compared_behind_gateways_that_then_end(weir, fleet, monkeypatch):
    monkeypatch.setenv("WEIR_API_KEY", "the production gateway's")
    before = set(psutil.Process().children(recursive=True))
    backends = " ".join(f"--backend {url}" for url in fleet.urls)
    run = weir(f"compare {backends} {LOAD} --policy round-robin --policy slack --repeats 1")
    assert run.summary["outcomes"] == {"ok": 40}
    assert {row["replica"] for row in run.rows() if row["policy"] == "round-robin"} == set(fleet.urls)
    assert set(psutil.Process().children(recursive=True)) <= before


def test_classes_from_a_configuration_reach_the_gateway_and_the_summary(weir, fleet, tmp_path):
    config = (
        f"redis: redis://127.0.0.1:{free_port()}\npolicy: lmetric\nslo: e2e=1us\nclasses: {{batch: {{slo: e2e=5m}}}}\n"
    )
    (tmp_path / "weir.yaml").write_text(config)
    rows = [{"arrival_s": 0, "input_tokens": 50, "output_tokens": 4, "class": name} for name in ("batch", None)]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for target in (f"--backend {fleet.urls[0]}", "--sim llama-8b-h100"):
        summary = weir(f"bench {target} --config weir.yaml --trace trace.jsonl").summary
        assert {part["name"]: part["attainment"] for part in summary["by_class"]} == {"batch": 1, "default": 0}


def test_a_dead_replica_is_noted_and_the_replicas_key_is_not_lent(fleet):
    with own_gateway([fleet.urls[0], f"http://127.0.0.1:{free_port()}"], "key", Settings()) as gateway:
        assert len(gateway.notes) == 1
        assert httpx.get(f"{gateway.url}/v1/models", trust_env=False).status_code == 401


def test_ctrl_c_keeps_what_was_measured(fleet, tmp_path):
    url, before = fleet.urls[1], generated(fleet.urls[1])
    command = [*WEIR, "bench", "--backend", url, *LOAD.split(), "--duration", 600, "--out", tmp_path]
    with Process(command) as bench:
        bench.wait_for(lambda: generated(url) > before + 80)
        children = psutil.Process(bench.pid).children()
        bench.signal(signal.SIGINT)
        assert bench.popen.wait(PATIENCE) == 130
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["interrupted"] and summary["good"] > 0 and summary["window_s"] < 600
    assert children and not any(child.is_running() for child in children)


def test_the_demo_compares_policies_on_a_trace_that_it_leaves(weir, monkeypatch):
    for name, value in {"WINDOW_S": 1.0, "WARMUP_S": 0.2, "CONVERSATIONS_PER_S": 3.0, "AGENT_MINUTES": 1}.items():
        monkeypatch.setattr(demo, name, value)
    run = weir("demo")
    assert [arm["policy"] for arm in run.summary["arms"]] == list(demo.POLICIES)
    assert all(arm["requests"] == len(run.rows("trace.jsonl")) > 0 for arm in run.summary["arms"])
    assert run.summary["simulated"] and "failed" not in run.summary["outcomes"]
    assert [arm["agents"] for arm in run.json("agents/summary.json")["arms"]] == [demo.AGENTS] * 2
    assert "Turns/min" in run.stdout
    suggested = re.search(r"weir (compare .*)", run.stdout)[1]
    assert weir(suggested, out="next").summary["comparison"]["repeats"] >= 3


def test_the_demo_stays_with_an_experiment_and_its_children_end_with_it():
    with Process([*WEIR, "demo", "--stay"]) as stay:
        url = stay.wait_for(lambda: re.search(r"(http://\S+)/dashboard", stay.output()))[1]
        assert stay.http.get(f"{url}/dashboard").status_code == 200
        [experiment] = stay.http.get(f"{url}/admin/experiments").json()
        assert [arm["policy"] for arm in experiment["arms"]] == ["round-robin", "slack"]
        stay.wait_for(lambda: re.search(r"weir_offered_requests_total [1-9]", stay.http.get(f"{url}/metrics").text))
        children = psutil.Process(stay.pid).children()
        stay.signal(signal.SIGKILL)
        wait_for(lambda: all(map(ended, children)))
    assert len(children) == 2


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
