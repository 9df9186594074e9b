"""A gateway's configuration judges a study as it would judge the gateway."""

import json

import pytest

SIM = "--sim llama-8b-h100 --config weir.yaml"
LOAD = f"{SIM} --workload 256x8 --rate 5 --duration 2"
STRICT = {"slo": "ttft=1ms"}


@pytest.fixture
def config(tmp_path):
    return lambda **keys: (tmp_path / "weir.yaml").write_text(json.dumps(keys))


@pytest.fixture
def trace(tmp_path):
    def write(*labels):
        rows = [{"arrival_s": n / 4, "input_tokens": 256, "output_tokens": 8} | labels[n % 2] for n in range(16)]
        (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))

    return write


@pytest.mark.parametrize("study", ["bench", "compare --repeats 1"])
def test_the_named_models_slo_judges_a_simulated_run(weir, config, study):
    config(slo="ttft=1m", models={"mine": STRICT})
    run = weir(f"{study} {LOAD} --model mine --min-attainment 90%", status=1)
    assert (run.summary["slo"], run.summary["attainment"]) == ("ttft=1ms", 0)
    assert {row["model"] for row in run.rows()} == {"mine"}


def test_each_deployment_is_judged_by_its_own_model(weir, config):
    config(slo="ttft=1m", models={"mine": STRICT})
    arms = "--deployment a,sim=llama-8b-h100,model=mine --deployment b,sim=llama-8b-h100"
    run = weir(f"compare {arms} --config weir.yaml --workload 256x8 --rate 5 --duration 2 --repeats 1")
    assert [arm["attainment"] for arm in run.summary["arms"]] == [0, 1]


@pytest.mark.parametrize("goal", ["", "--percentile 90"])
def test_capacity_holds_the_models_slo(weir, config, goal):
    config(slo="ttft=1m", models={"mine": STRICT})
    assert weir(f"capacity {LOAD} --model mine --repeats 1 --max-load 6 {goal}").summary["capacity_rps"] == 0


def test_autoscale_holds_the_models_slo(weir, config):
    config(models={"mine": STRICT, "llama-8b-h100": {"slo": "ttft=1m"}})
    assert "no number of replicas" in weir(f"autoscale {LOAD} --model mine --duration 40", status=2).output


def test_an_slo_for_another_model_is_not_taken_for_one_that_applies(weir, config):
    config(models={"mine": STRICT})
    assert any("--model mine" in note for note in weir(f"bench {LOAD}").summary["notes"])
    for study in ("capacity", "autoscale"):
        assert "--model mine" in weir(f"{study} {LOAD}", status=2).output


@pytest.mark.parametrize("label", [{"class": "urgent"}, {"tenant": "search"}])
def test_a_rows_class_or_tenant_selects_its_slo(weir, config, trace, label):
    config(slo="ttft=1m", classes={"urgent": STRICT}, tenants={"search": {"api_keys": "k", "class": "urgent"}})
    trace(label, {})
    assert weir(f"bench {SIM} --trace trace.jsonl").summary["attainment"] == 0.5


def test_a_percentile_holds_each_class_to_its_own_limits(weir, config, trace):
    config(slo="ttft=1m", classes={"urgent": STRICT})
    trace({"class": "urgent"}, {})
    run = weir(f"capacity {SIM} --trace trace.jsonl --speed 1 --percentile 90 --repeats 1 --max-load 2")
    assert run.summary["capacity_rps"] == 0
