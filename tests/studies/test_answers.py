"""What a report leads with: the answer, how sure it is, a failed gate, and what the total hides."""

import json
import subprocess
import sys

import numpy as np
import pytest
from msgspec.structs import replace

from gateway.core.record import Record
from gateway.core.slo import Slo
from loadtest.report import autoscale
from loadtest.report.answer import headline
from loadtest.report.folder import read_folder
from loadtest.studies.autoscale.findings import Outcome
from loadtest.studies.autoscale.hpa import SYNC_S, Cluster
from loadtest.studies.autoscale.study import sudden_share
from loadtest.studies.summary import summarize
from loadtest.studies.sweep import knee
from tests.studies.test_report import FROZEN

LOAD = "--sim qwen-27b-h100 --policy lmetric --workload 1024x32 --duration 10 --slo ttft=1s,tpot=50ms"
GOOD = {"outcome": "ok", "input_tokens": 2000, "output_tokens": 8, "ttft_ms": 50, "e2e_ms": 99, "slo": "ttft=1s"}


def write_rows(path, rows):
    path.write_text("".join(json.dumps({"arrival_s": at / 2} | row) + "\n" for at, row in enumerate(rows)))
    return str(path)


@pytest.mark.parametrize("study", ["bench", "compare --policy round-robin --repeats 2"])
def test_a_failed_gate_comes_first_and_stays_with_the_run(weir, study):
    run = weir(f"{study} {LOAD} --rate 8 --min-attainment 99%", status=1)
    (gate,) = run.summary["failed_gates"]
    assert "is below --min-attainment 99.0%" in gate and run.page.index(gate) < run.page.index("<h1>")
    assert weir("report out", out="again").stdout.startswith(f"Failed: {gate}")


def test_a_gate_that_holds_is_not_shown(weir):
    run = weir(f"bench {LOAD} --rate 1 --min-attainment 50%")
    assert run.summary["failed_gates"] == [] and "Failed:" not in run.page + run.stdout


def test_runs_that_differ_by_noise_have_no_winner(weir):
    one, two = (weir(f"bench {LOAD} --rate 6 --seed {seed}", out=f"s{seed}").summary for seed in (1, 2))
    assert one["goodput_rps"] != two["goodput_rps"]
    run = weir("report s1 s2")
    assert run.stdout.startswith("No winner is named.") and '<tr class="highlight"' not in run.page


@pytest.mark.parametrize("kind", ["bench", "compare", "capacity"])
def test_when_every_request_fails_the_answer_is_the_cause(kind):
    study = read_folder(FROZEN / kind).study
    for result in (study, *study.arms, *(point for sweep in study.sweeps for point in sweep.points)):
        result.outcomes, result.reasons = {"failed": 9}, {"failed: connect_failed": 9}
    assert headline(study).endswith("All ended as failed: connect_failed (the server could not be reached).")


def test_a_reason_has_its_meaning_and_a_dead_run_gets_no_advice_on_its_slo(weir, tmp_path):
    rows = [{"outcome": "failed", "status": 502, "e2e_ms": 1}] * 3 + [{"outcome": "refused", "reason": "queue_full"}]
    run = weir("report", write_rows(tmp_path / "dead.jsonl", rows))
    assert "3 ended as failed: HTTP 502 (the server answered with status 502)" in run.stdout
    assert "queue_full (the gateway&#39;s queue was full)" in run.page and "give one with --slo" not in run.page


@pytest.mark.parametrize(
    ("starved", "named"),
    [
        ({"input_tokens": 70_000}, "prompts of over 64k tokens"),
        ({"model": "small"}, "the model small"),
        ({"class": "batch"}, "the class batch"),
    ],
)
def test_a_part_that_gets_nothing_is_named_though_the_total_passes(weir, tmp_path, starved, named):
    good = GOOD | {"model": "large"}
    run = weir("report", write_rows(tmp_path / "log.jsonl", [good] * 97 + [good | starved | {"ttft_ms": 5000}] * 3))
    assert f"attainment is 97.0%, but far lower for {named} (0 of 3 good)" in run.page


def test_misses_that_fall_evenly_get_no_warning(weir, tmp_path):
    rows = [GOOD | {"model": f"m{n % 3}", "ttft_ms": 5000 if n % 10 == 0 else 50} for n in range(90)]
    assert "Warning" not in weir("report", write_rows(tmp_path / "log.jsonl", rows)).page


def test_a_capacity_warns_of_a_short_trace_and_of_long_prompts_left_out(weir, tmp_path):
    rows = [{"input_tokens": 70_000 if n == 30 else 900, "output_tokens": 8} for n in range(60)]
    line = "capacity --sim llama-8b-h100 --policy lmetric --slo ttft=1s --repeats 1 --trace"
    run = weir(line, write_rows(tmp_path / "short.jsonl", rows))
    opening = run.page.split('class="stats"')[0]
    assert "too short for a capacity: 60 requests" in opening and "over 64k tokens (0 of 1 good)" in opening


def test_a_long_trace_gets_no_warning(weir, tmp_path):
    trace = write_rows(tmp_path / "long.jsonl", [{"input_tokens": 64, "output_tokens": 1}] * 500)
    line = "capacity --sim llama-8b-h100 --policy lmetric --slo ttft=1s --repeats 1 --speed 2 --max-load 2 --trace"
    assert "Warning" not in weir(line, trace).page


def test_loads_close_together_place_no_knee():
    (point, *_) = read_folder(FROZEN / "capacity").study.sweeps[0].points

    def knee_of(*loads):
        return knee([replace(point, load=load, goodput_rps=min(load, 8.0)) for load in loads])

    assert (knee_of(4, 8, 16), knee_of(8, 9, 10)) == (8, None)


def test_a_band_is_shown_with_both_ends_and_stored_as_before(weir, tmp_path):
    run = weir("report", write_rows(tmp_path / "log.jsonl", [GOOD]))
    assert "1k to 2k tokens" in run.page and "≤" not in run.page
    stored = summarize([Record(arrival_s=0.0, outcome="ok", input_tokens=2000)], Slo(), 1.0)
    assert [band.name for band in stored.by_prompt_size] == ["≤2k"]


def test_a_stored_comparison_says_that_it_charts_one_repeat(weir):
    assert "Only the first repeat was stored." in weir("report", str(FROZEN / "compare")).page


def test_a_stored_autoscaling_study_opens_as_one(weir):
    run = weir("report", str(FROZEN / "autoscale"))
    for shown in ("Signals compared", "sum(weir_demand_replicas)", "kubectl apply -f scaledobject.yaml"):
        assert shown in run.page
    assert "Goodput" not in run.page


@pytest.mark.parametrize(
    ("attainment", "sudden", "cause"),
    [
        (0.5, 0.8, "bursts outrun the cold start, and the best scaler reaches 50.0% attainment, short of 95.0%"),
        (0.9, 0.0, "the best scaler reaches 90.0% attainment, short of 95.0%"),
        (0.97, 0.0, "the best scaler takes 2.00 GPU-hours where a fixed fleet takes 2.01"),
    ],
)
def test_a_fixed_fleet_is_advised_for_its_true_cause(attainment, sudden, cause):
    best = Outcome(name="best", attainment=attainment, gpu_hours=2.0)
    found = read_folder(FROZEN / "autoscale").study
    found = replace(found, signal=None, best_scaler=best, sudden_share=sudden, fixed_gpu_hours=2.01)
    assert autoscale.headline(found).startswith(f"No threshold helps: {cause}.")


def test_only_a_rise_within_a_cold_start_is_sudden():
    seconds = np.arange(0, 7200, SYNC_S)
    swing = np.random.default_rng(0).poisson(SYNC_S * (0.9 - 0.7 * np.cos(seconds / 1800 * 2 * np.pi))) / SYNC_S
    assert sudden_share(swing, Cluster(30)) < 0.02
    assert sudden_share(np.where(seconds % 2400 // 60 == 20, 4, 0.02), Cluster(325)) > 0.6


def test_reading_a_folder_loads_no_numeric_library():
    check = "import sys, loadtest.report.layout; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
