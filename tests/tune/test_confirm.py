import json
import os
import shlex
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from loadtest.live.endpoint import Endpoint
from loadtest.studies.simulated import SimTarget
from loadtest.studies.tune.candidate import BATCHING
from loadtest.studies.tune.engines import Machine
from loadtest.twin.fleet import parse_fleet
from tests.processes import WEIR, Process, free_port, gateway

SEARCH = "--sim llama-8b-h100 --workload 6000x8 --limit 40 --slo ttft=2s,tpot=50ms"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two GPUs and a stand-in for vLLM. Gives the record of its starts."""
    (tmp_path / "vllm").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tests.tune.sim_vllm "$@"\n')
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("STARTS", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    (log := tmp_path / "starts.jsonl").touch()
    return lambda: [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.long
def test_both_are_started_in_turn_measured_and_stopped(machine, tune):
    line = f"{SEARCH} --policy round-robin --confirm --confirm-duration 8s --confirm-loads 2 --out out"
    done = tune(line, "--", "--load-format", "dummy", out=None)
    done.folder /= "out"
    found, (baseline, best) = done.summary, machine()
    assert baseline["args"][:2] == ["serve", "meta-llama/Llama-3.1-8B-Instruct"]
    assert (baseline["gpus"], baseline["args"][-3].isdigit()) == ("4", True)  # the port, and then no tuned flag
    assert best["args"][-len(found["best"]["vllm_args"]) - 2 :] == [
        *found["best"]["vllm_args"],
        "--load-format",
        "dummy",
    ]
    assert not any(psutil.pid_exists(start["pid"]) for start in (baseline, best))
    assert "dummy" not in (done.folder / "values.yaml").read_text()

    confirmation = found["confirmation"]
    assert confirmation["simulated"]
    assert "Measured on stand-ins" in done.stdout
    for arm in (confirmation["baseline"], confirmation["best"]):
        measured = arm["measured"]["points"]
        assert len(measured) == 2
        assert arm["predicted"]["capacity_load"] in [point["load"] for point in measured]
        assert [point["load"] for point in arm["beside"]] == [point["load"] for point in measured]
        assert all(point["tester"] and point["served_share"] == 1 for point in measured)
    assert {row["arm"].partition(":")[0] for row in done.rows("sweep.jsonl")} == {"baseline", "best"}


@pytest.mark.parametrize(
    ("speed", "status", "words"), [(1, 0, "confirm a gain"), (0.2, 1, "show a loss: keep the baseline")]
)
def test_the_verdict_is_of_the_same_requests_at_every_load(machine, tune, monkeypatch, speed, status, words):
    played, engines = [], []

    def serving(_, model, candidate, *__):
        [spec] = parse_fleet([f"llama-8b-h100@{speed if engines else 1}"])
        engines.append(spec.with_flags(**candidate.flags(BATCHING)))
        return nullcontext(Endpoint(urls=()))

    class Engines(SimTarget):
        def run(self, workload, *more):
            played.append((workload.rate, {row.input_tokens for row in workload.requests}))
            return super().run(workload, *more)

    monkeypatch.setattr(Machine, "serving", serving)
    monkeypatch.setattr("loadtest.studies.tune.confirm.LiveTarget", lambda *_, **__: Engines(engines[-1:]))
    rows = [f"{index + 50 * (index // 30)},{6000 + index},8" for index in range(120)]
    Path("t.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens", *rows]))
    line = "--sim llama-8b-h100 --trace t.csv --slo ttft=2s,tpot=50ms --policy round-robin"
    done = tune(f"{line} --confirm --confirm-duration 8s --confirm-loads 6", status=status)
    failed = "Failed: The measurement refutes the twin's gain.\n" * ("loss" in words)
    assert done.stdout.startswith(f"{failed}Simulated stand-ins for vLLM {words}.")
    assert len({rate for rate, _ in played}) > 4
    assert all(prompts == played[0][1] and min(prompts) == 6060 for _, prompts in played)


@pytest.mark.long
def test_ctrl_c_under_load_stops_the_engines_and_keeps_the_search(machine, tmp_path):
    with Process([*WEIR, "tune", *SEARCH.split(), "--confirm", "--out", tmp_path / "out"]) as weir:
        weir.wait_for(lambda: " sent, " in weir.output())
        weir.signal(signal.SIGINT)
        assert weir.popen.wait(60) == 130
    assert not psutil.pid_exists(machine()[0]["pid"])
    found = json.loads((tmp_path / "out/summary.json").read_text())
    assert (found["verdict"], found["basis"], found["interrupted"]) == ("tuned", "unseen", True)


@pytest.mark.long
def test_the_script_and_the_configuration_serve_as_written(machine, tune, monkeypatch):
    monkeypatch.setattr("loadtest.studies.tune.files.FIRST_PORT", free_port(2))
    done = tune(f"{SEARCH.replace('h100', 'h100:2')} --policy least-inflight")
    with Process([done.folder / "serve.sh"]) as script, gateway("--config", done.folder / "weir.yaml") as weir:
        weir.wait_for(lambda: weir.metric("weir_replica_up") == 2)
        body = {"model": done.summary["model"], "prompt": "hi", "max_tokens": 2}
        assert weir.http.post("/v1/completions", json=body).status_code == 200
        script.stop()
        assert sorted(start["gpus"] for start in machine()) == ["0", "1"]
        assert not any(psutil.pid_exists(start["pid"]) for start in machine())


def test_an_engine_that_does_not_start_says_why_and_loses_no_result(machine, tune):
    line = "--sim llama-8b-h100 --workload 32x2 --concurrency 2 --limit 12 --slo e2e=45ms --policy lmetric"
    done = tune(f"{line} --confirm --confirm-duration 0.1s --out out -- --no-such-flag", out=None, status=2)
    assert "did not start" in done.output
    assert "unrecognized arguments: --no-such-flag" in done.output
    assert json.loads((done.folder / "out/summary.json").read_text())["best"]["capacity_rps"] > 0


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--sim llama-8b-h100:2", "only 2 can be used"),
        ("--vllm absent", "cannot find the command absent"),
        ("-- --max_num_seqs=8", "sets vLLM's --max-num-seqs itself"),
        ("-- -pp 2", "no pipeline or data parallelism"),
        ("-- --api-key k", "set VLLM_API_KEY"),
    ],
)
def test_bad_input_is_refused_before_the_search(machine, tune, more, cause):
    done = tune(f"{SEARCH} --confirm {more}", out=None, status=2)
    assert cause in done.output
    assert machine() == []
    assert not (done.folder / "runs").exists()
