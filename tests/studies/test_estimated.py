"""What a profile says of itself, its GPUs and its known error, reaches every study."""

import json
from pathlib import Path

import pytest

from loadtest.twin.profile import load_profile
from tests.processes import sim

SMALL = json.loads((Path(__file__).parents[1] / "release/stored/profile-v1.json").read_text())
ERROR = {"ttft": 0.4, "tpot": 0.12}
CAVEAT = "12% in median TPOT and 40% in median TTFT"
LOAD = "--workload 200x8 --slo ttft=100ms --policy round-robin"


@pytest.fixture(autouse=True)
def profiles(tmp_path):
    (tmp_path / "fitted.json").write_text(json.dumps(SMALL))
    (tmp_path / "tp4.json").write_text(json.dumps(SMALL | {"format_version": 2, "gpus": 4, "estimated": ERROR}))


def test_cost_charges_every_gpu_of_a_replica(weir):
    run = weir(f"capacity --sim tp4.json:2 {LOAD} --duration 2 --max-load 20 --gpu-hour-price 3.6")
    plan, tokens_per_s = run.summary["sweeps"][0]["plan"], run.summary["goodput_rps"] * 208
    assert plan["cost_per_million_tokens"] == pytest.approx(8 * 0.001 / tokens_per_s * 1e6)
    assert plan["tokens_per_s_per_gpu"] == pytest.approx(tokens_per_s / 8)


def test_deployments_are_compared_by_their_profiles_gpus(weir):
    arms = "--deployment a,sim=fitted.json:2 --deployment b,sim=tp4.json,sim=fitted.json"
    run = weir(f"compare {arms} {LOAD} --rate 5 --duration 2 --repeats 2")
    assert [arm["gpus"] for arm in run.summary["arms"]] == [2, 5]
    assert run.summary["estimated"] == ERROR


def test_an_estimate_is_labelled_in_all_that_a_study_writes(weir):
    run = weir(f"bench --sim tp4.json {LOAD} --rate 5 --duration 2")
    assert run.summary["estimated"] == run.json("manifest.json")["targets"]["round-robin"]["estimated"] == ERROR
    for text in (run.stdout, run.page, weir("report out", out=None).stdout):
        assert CAVEAT in text and "small (estimated)" in text
    fitted = weir(f"bench --sim fitted.json {LOAD} --rate 5 --duration 2", out="fitted")
    assert fitted.summary["estimated"] is None and "estimated" not in fitted.stdout


@pytest.mark.long
def test_the_label_crosses_http(weir):
    with sim("tp4.json") as served:
        run = weir(f"bench --url {served.urls[0]} --workload 200x8 --rate 10 --duration 1")
    assert run.summary["estimated"] == ERROR and CAVEAT in run.stdout


@pytest.mark.long
def test_autoscaling_counts_the_profiles_gpus(weir):
    line = f"autoscale {LOAD} --rate 1 --duration 240 --cold-start 10s --confirm 0 --max-replicas 2"
    one, four = weir(f"{line} --sim fitted.json", out="one"), weir(f"{line} --sim tp4.json")
    assert four.summary["gpu_hours"] == pytest.approx(4 * one.summary["gpu_hours"]) and one.summary["gpu_hours"]
    assert four.summary["estimated"] == ERROR and CAVEAT in four.page


@pytest.mark.long
def test_a_fit_corrects_an_estimate_and_keeps_its_shape(weir, tmp_path):
    true = SMALL | {"format_version": 2, "costs": SMALL["costs"] | {"experts_ms": 20, "expert_share": 0.1}}
    guess = true | {"gpus": 4, "estimated": ERROR, "costs": true["costs"] | {"weights_ms": 6, "token_us": 80}}
    for name, profile in (("true", true), ("guess", guess)):
        (tmp_path / f"{name}.json").write_text(json.dumps(profile))
    weir(f"bench --sim true.json {LOAD} --rate 4 --duration 8")
    weir("fit out --start guess.json", out="new.json")
    found = load_profile("new.json")
    assert (found.estimated, found.gpus, found.kv_tokens, found.costs.experts_ms) == (None, 4, SMALL["kv_tokens"], 20)
    assert found.costs.step_s(0, 1, 200, 0) == pytest.approx(load_profile("true.json").costs.step_s(0, 1, 200, 0), 0.05)
