from dataclasses import replace
from math import inf

import pytest

from benchmarks.studies import StudyCase, dense_capacity
from loadtest.report.units import number
from loadtest.studies.results import Point
from loadtest.studies.search import find_limit
from loadtest.studies.simulated import SimTarget
from loadtest.studies.sweep import knee
from loadtest.workload.spec import WorkloadSpec

CAPACITY = "capacity --sim qwen-27b-h100 --policy round-robin --repeats 1"
SLO = "--slo ttft=1s,tpot=50ms"


@pytest.mark.parametrize("true_limit", [0.02, 0.3, 1.0, 1.1, 7.7, 40.0, 63.0])
def test_the_search_is_within_5_percent_in_10_points(true_limit):
    limit = find_limit(lambda load: true_limit - load, start=1.0)
    assert limit.points <= 10
    assert 0.95 * true_limit <= limit.load <= true_limit < limit.failed


def test_a_search_over_integers_ends_between_neighbours():
    limit = find_limit(lambda clients: 13 - clients, start=8, whole=True)
    assert (limit.load, limit.failed) == (13, 14)


def test_a_search_stops_at_its_ceiling():
    limit = find_limit(lambda load: 1.0, start=1.0, ceiling=5.0)
    assert (limit.load, limit.failed, limit.points) == (5.0, inf, 4)


@pytest.mark.parametrize(
    ("goodputs", "load"), [([1, 2, 3, 3.2, 3.3], 3), ([1, 2, 1.5, 0.2, 0], 2), ([1, 2, 3, 4, 5], None), ([0] * 5, None)]
)
def test_the_knee_is_where_goodput_stops_following_load(goodputs, load):
    points = [Point(load=n, rate_rps=n, passed=True, goodput_rps=each) for n, each in enumerate(goodputs, 1)]
    assert knee(points) == load


def test_capacity_matches_a_dense_sweep():
    case = StudyCase("qwen-27b-h100", WorkloadSpec(name="1024x64", duration_s=60), "round-robin")
    sweep = case.capacity()
    dense = dense_capacity(case, sweep.capacity_load, 3, [0.9 + step / 50 for step in range(11)])
    assert len(sweep.points) <= 10
    assert sweep.capacity_load == pytest.approx(dense, rel=0.05)


def test_the_plan_follows_from_the_point_at_capacity(weir):
    run = weir(
        f"{CAPACITY} {SLO} --workload 900x100 --duration 40 --gpus 2 --demand 10 --gpu-hour-price 3.6 --api-price 1,11"
    )
    summary, [sweep] = run.summary, run.summary["sweeps"]
    plan, tokens_per_s = sweep["plan"], summary["goodput_rps"] * 1000
    assert summary["attainment"] >= 0.9 and summary["requests"] == len(run.rows())
    assert plan["tokens_per_s_per_gpu"] == pytest.approx(tokens_per_s / 2)
    assert (plan["replicas_needed"] - 2) * summary["capacity_rps"] < 10
    assert (plan["replicas_needed"] - 1) * summary["capacity_rps"] >= 10
    assert plan["cost_per_million_tokens"] == pytest.approx(0.002 / tokens_per_s * 1e6)
    assert plan["break_even_tokens_per_day"] == pytest.approx(2 * 3.6 * 24 / 2 * 1e6)
    assert summary["engine"]["output_tokens_per_s"] == pytest.approx(summary["output_tokens_per_s"], rel=0.05)
    assert 0 < summary["engine"]["kv_headroom"] < 1
    assert run.stdout.startswith("Capacity is")


def test_a_short_duration_is_stretched_to_two_waves_after_a_warm_up(weir):
    [sweep] = weir(f"{CAPACITY} {SLO} --workload 256x512 --rate 1 --duration 2 --max-load 2").summary["sweeps"]
    for point in sweep["points"]:
        wave_s = point["e2e_ms"]["p50"] / 1000
        assert point["window_s"] >= 2 * wave_s and point["warmup_s"] >= wave_s > 2


def test_concurrency_is_swept_for_a_percentile_and_each_workload(weir):
    run = weir(f"{CAPACITY} --slo ttft=2s --percentile 99 --workload 2048x4,4096x4 --duration 3 --concurrency 4")
    short, long = run.summary["sweeps"]
    assert short["capacity_load"] > long["capacity_load"] >= 1
    for point in short["points"] + long["points"]:
        assert point["passed"] == (point["held_ms"]["ttft"] <= 2000)
        assert point["requests"] >= 2 * point["load"]


def test_a_trace_is_swept_by_speed(weir, tmp_path):
    rows = "".join(f'{{"arrival_s": {n}, "input_tokens": 1024, "output_tokens": 32}}\n' for n in range(100))
    (tmp_path / "trace.jsonl").write_text(rows)
    [sweep] = weir(f"{CAPACITY} {SLO} --trace trace.jsonl").summary["sweeps"]
    assert sweep["axis"] == "speed" and sweep["limit_found"]
    assert sweep["capacity_rps"] == pytest.approx(sweep["capacity_load"], rel=0.02)


def test_sessions_are_measured_at_their_full_rate(weir):
    run = weir(f"{CAPACITY} {SLO} --workload 64x8 --turns 4 --think-time 3s --rate 2 --duration 20 --max-load 2")
    assert run.summary["offered_rps"] == pytest.approx(run.summary["capacity_rps"], rel=0.15)


def test_two_capacities_stand_side_by_side(weir):
    line = f"--policy lmetric --repeats 1 {SLO} --workload 4096x2 --duration 20"
    slow, fast = (
        weir(f"capacity --sim qwen-27b-h100@{speed} {line}", out=name).summary["capacity_rps"]
        for name, speed in (("slow", 1), ("fast", 2))
    )
    assert fast > slow
    assert (
        f"Capacity in requests/s is {number(slow)} for slow, {number(fast)} for fast."
        in weir("report slow fast").stdout
    )


def test_a_sweep_that_never_fails_says_so(weir):
    run = weir(f"{CAPACITY} {SLO} --workload 64x8 --duration 20 --max-load 1")
    assert "never found the limit" in run.stdout
    assert not run.summary["sweeps"][0]["limit_found"]


@pytest.mark.parametrize("finished", [0, 1])
def test_ctrl_c_keeps_the_points_so_far(weir, monkeypatch, finished):
    runs, real = [], SimTarget.run

    def stopped_in_time(*arguments):
        runs.append(real(*arguments))
        return replace(runs[-1], interrupted=len(runs) > finished)

    monkeypatch.setattr(SimTarget, "run", stopped_in_time)
    run = weir(f"{CAPACITY} {SLO} --workload 64x2 --rate 0.1 --duration 20 --max-load 1", status=130)
    assert len(run.summary["sweeps"][0]["points"]) == finished
    assert run.summary["requests"] == len(run.rows()) > 0
    assert "never found the limit" in run.stdout


def test_an_slo_that_no_load_meets_ends_the_search(weir):
    run = weir(f"{CAPACITY} --slo tpot=1ms --workload 64x8 --duration 5 --min-attainment 50%", status=1)
    assert run.summary["capacity_rps"] == 0 and len(run.summary["sweeps"][0]["points"]) < 10
    assert run.summary["headline"].startswith("No load") and run.stdout.startswith("Failed: Attainment of 0.0%")


@pytest.mark.parametrize(
    ("options", "message"),
    [("", "--slo"), (f"{SLO} --api-price 1", "--gpu-hour-price"), (f"{SLO} --gpu-hour-price nan", "not a number")],
)
def test_bad_options_are_named(weir, options, message):
    assert message in weir(f"{CAPACITY} --workload chat {options}", status=2).output
