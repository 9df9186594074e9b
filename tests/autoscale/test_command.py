import json
import math
import random

import pytest
import yaml

from tests.processes import run_weir

pytestmark = pytest.mark.long

TARGET = ("--sim", "qwen-27b-h100", "--slo", "ttft=2s,tpot=100ms")


def study(folder, rate_at, seconds, *flags):
    """Poisson arrivals at a rate of up to 20 a second that changes with time."""
    rng, clock, lines = random.Random(0), 0.0, []
    while (clock := clock + rng.expovariate(20)) < seconds:
        if rng.random() * 20 < rate_at(clock):
            lines.append(json.dumps({"arrival_s": clock, "input_tokens": 8000, "output_tokens": 8}))
    (folder / "trace.jsonl").write_text("\n".join(lines))
    result = run_weir("autoscale", *TARGET, "--trace", folder / "trace.jsonl", "--out", folder, *flags, timeout=280)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "summary.json").read_text()), result.stdout


def slow_swing(mean):
    return lambda t: mean - (mean - 0.2) * math.cos(t * math.tau / 1800)


def test_a_slow_swing_is_followed_on_fewer_gpu_hours(tmp_path):
    summary, said = study(tmp_path, slow_swing(1.6), 3600, "--cold-start", "30s")
    assert (summary["verdict"], summary["basis"], summary["held_out_start_s"]) == ("scale", "twin", 1800)
    assert summary["attainment"] > 0.93
    assert summary["gpu_hours"] < 0.95 * summary["fixed_gpu_hours"]
    check = summary["check"]
    assert check["rate_model"]["attainment"] == pytest.approx(check["twin"]["attainment"], abs=0.05)
    assert check["rate_model"]["gpu_hours"] == pytest.approx(check["twin"]["gpu_hours"], rel=0.2)
    assert "Simulated" in said
    assert len((tmp_path / "requests.jsonl").read_text().splitlines()) == summary["requests"]
    triggers = yaml.safe_load((tmp_path / "scaledobject.yaml").read_text())["spec"]["triggers"]
    assert {float(trigger["metadata"]["threshold"]) for trigger in triggers} == {summary["threshold"]}
    assert summary["query"] == triggers[-1]["metadata"]["query"]
    assert summary["headline"] in run_weir("report", tmp_path, "--out", tmp_path / "again.html").stdout
    assert (tmp_path / "again.html").read_text() == (tmp_path / "report.html").read_text()


def test_a_small_slow_swing_is_not_blamed_on_bursts(tmp_path):
    summary, _ = study(tmp_path, slow_swing(0.9), 3600, "--cold-start", "30s")
    best = summary["best_scaler"]
    assert summary["verdict"] == "fixed"
    assert best["attainment"] >= 0.95 and best["gpu_hours"] > 0.95 * summary["fixed_gpu_hours"]
    assert summary["headline"].startswith("No threshold helps: the best scaler takes")


def test_bursts_that_outrun_the_cold_start_get_a_fixed_size(tmp_path):
    summary, said = study(tmp_path, lambda t: 4 if 1200 < t % 2400 < 1260 else 0.02, 9600, "--cold-start", "325s")
    assert "No threshold helps: bursts outrun the cold start" in said
    assert (summary["verdict"], summary["threshold"]) == ("fixed", None)
    assert summary["attainment"] >= 0.95
    spec = yaml.safe_load((tmp_path / "hpa.yaml").read_text())["spec"]
    assert spec["minReplicas"] == spec["maxReplicas"] == summary["min_replicas"] > 2


def test_a_folder_that_lacks_a_manifest_does_not_pass_for_finished(tmp_path):
    (tmp_path / ".hpa.yaml.new").mkdir()  # in the way of that file's draft
    quick = ("--policy", "round-robin", "--signal", "demand", "--confirm", "0s")
    result = run_weir("autoscale", *TARGET, *quick, "--workload", "8000x8", "--rate", 1, "--out", tmp_path, timeout=280)
    assert (result.returncode, "hpa.yaml" in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "summary.json").exists()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--sim", "qwen-27b-h100"), "--slo"),
        (("--sim", "qwen-27b-h100", "--slo", "ttft=10ms"), "no number of replicas"),
        ((*TARGET, "--sim", "llama-8b-h100"), "one kind"),
        ((*TARGET, "--label", 'a="}'), "NAME=VALUE"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, flags, words):
    result = run_weir("autoscale", *flags, "--workload", "512x4", "--rate", 1, "--out", tmp_path)
    assert (result.returncode, words in result.stderr) == (2, True), result.stderr
    assert not list(tmp_path.iterdir())
