from collections import defaultdict

import pytest

from benchmarks.studies import StudyCase, tally_winners
from gateway.core.errors import InputError
from loadtest.studies.simulated import SimTarget
from loadtest.workload.spec import WorkloadSpec

SLO = "--slo ttft=1s,tpot=50ms"
SLOW = "qwen-27b-h100-slow-host"
UNEVEN = f"compare --sim {SLOW} --sim {SLOW}@2 --workload 1024x64 --duration 20 {SLO}"
POLICIES = "--policy round-robin --policy least-inflight"


def test_arms_get_the_same_arrivals_in_interleaved_repeats(weir):
    run = weir(f"{UNEVEN} --rate 11 {POLICIES} --repeats 4")
    arrivals = defaultdict(list)
    for row in run.rows():
        arrivals[row["repeat"], row["policy"]].append(row["arrival_s"])
    assert [policy for _, policy in arrivals] == ["round-robin", "least-inflight", "least-inflight", "round-robin"] * 2
    assert all(arrivals[n, "round-robin"] == arrivals[n, "least-inflight"] for n in range(1, 5))
    assert arrivals[1, "round-robin"] != arrivals[2, "round-robin"]
    assert run.summary["requests"] == len(run.rows()) == 8 * 220
    assert run.summary["winner"] == "least-inflight"
    assert run.stdout.startswith("least-inflight wins") and "95% interval" in run.stdout


def test_a_light_load_tells_nothing(weir):
    run = weir(f"{UNEVEN} --rate 0.5 {POLICIES}")
    assert run.summary["winner"] is None
    assert "load too light to tell" in run.stdout


def test_a_policy_does_not_beat_itself(weir):
    run = weir(f"{UNEVEN} --rate 8 --policy round-robin --policy round-robin")
    assert [arm["name"] for arm in run.summary["arms"]] == ["round-robin", "round-robin #2"]
    assert run.summary["winner"] is None
    assert "no winner" in run.stdout


def test_false_winners_are_rare_and_a_slower_fleet_is_found():
    case = StudyCase(SLOW, WorkloadSpec(name="1024x64", rate=2.5, duration_s=30), "round-robin")
    same, slower = tally_winners(case, 1.0, 3), tally_winners(case, 1 / 1.1, 3)
    assert same.first_won + same.second_won == 0
    assert slower.first_won == 3


def test_deployments_are_compared_for_each_gpu(weir):
    run = weir(
        "compare --deployment one,sim=qwen-27b-h100 --deployment tp2,gpus=2,sim=qwen-27b-h100@1.5"
        " --policy lmetric --workload 256x32 --concurrency 16 --duration 20"
    )
    one, tp2 = run.summary["arms"]
    assert tp2["goodput_per_gpu"] == tp2["goodput_rps"] / 2
    assert (one["scaling_efficiency"], tp2["scaling_efficiency"]) == (1, pytest.approx(0.75, abs=0.03))
    assert run.summary["winner"] == "one"
    assert "per GPU" in run.stdout.splitlines()[0]


@pytest.mark.parametrize(("cause", "status"), [(KeyboardInterrupt(), 130), (InputError("the replica is gone"), 2)])
def test_stopping_early_keeps_the_finished_runs(weir, monkeypatch, cause, status):
    runs, real = [], SimTarget.run

    def five_runs(*arguments):
        if len(runs) == 5:
            raise cause
        runs.append(real(*arguments))
        return runs[-1]

    monkeypatch.setattr(SimTarget, "run", five_runs)
    run = weir(f"{UNEVEN} --rate 5 {POLICIES} --repeats 9", status=status)
    assert run.summary["interrupted"] and run.summary["comparison"]["repeats"] == 2
    assert len(run.rows()) == 5 * 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sim llama-8b-h100 --policy slack", "two arms"),
        ("--url http://127.0.0.1:1", "--backend"),
        ("--deployment a,url=http://127.0.0.1:1", "how many GPUs"),
        ("--deployment gpus=2,sim=llama-8b-h100", "write a name"),
        ("--deployment a,gpu=2", "KEY=VALUE"),
        ("--deployment a,sim=llama-8b-h100 --sim llama-8b-h100", "its own target"),
    ],
)
def test_bad_arms_are_named(weir, options, message):
    assert message in weir(f"compare --workload chat --rate 1 {options}", status=2).output
