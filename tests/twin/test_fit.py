from math import inf
from pathlib import Path

import pytest
from msgspec.structs import asdict, replace

from benchmarks.twin import TIMED
from gateway.core.errors import InputError
from gateway.core.settings import Settings
from loadtest.twin.engine import Engine
from loadtest.twin.fit import procedure, search
from loadtest.twin.fit.procedure import fit, starting_from
from loadtest.twin.fit.replay import Replay, misses
from loadtest.twin.fit.stretch import Row, affordable, cut, joined, split
from loadtest.twin.fleet import ReplicaSpec, parse_fleet
from loadtest.twin.profile import KnownError, load_profile
from loadtest.twin.simulation import simulate
from loadtest.workload.model import Arrival, Workload
from loadtest.workload.records import read_records, write_records
from loadtest.workload.spec import WorkloadSpec
from tests.processes import run_weir, sim

SMALL = str(Path(__file__).parents[1] / "release/stored/profile-v1.json")
H100 = Path(__file__).parents[3] / "shared" / "h100"


def rows_of(workload, scenario=None, replicas=1, **settings):
    records = simulate(workload, parse_fleet([f"{SMALL}:{replicas}"]), Settings(policy="round-robin", **settings))
    return [Row(**asdict(record), scenario=scenario) for record in records]


def poisson(rate=5, seconds=12):
    return WorkloadSpec(name="700x40", rate=rate, duration_s=seconds).build()


def test_the_true_profile_replays_a_gateways_log():
    rows = rows_of(poisson(14), "log", replicas=2, max_inflight=4)
    assert any(row.queue_ms for row in rows)
    assert all(abs(miss.error) < 0.02 for miss in misses(load_profile(SMALL), cut(rows)))


def test_a_fit_finds_the_costs_and_the_token_budget():
    rows = rows_of(poisson(), "open")
    for clients, prompt in ((1, 128), (1, 1024), (1, 8192), (6, 1024), (24, 256), (4, 4096)):
        rows += rows_of(Workload([Arrival(0.0, prompt, 24)] * clients, inf, clients), f"closed-{clients}-{prompt}")
    result = fit("small", rows, {})
    assert [stretch.name for stretch in result.held_out] == ["open sim-0"]
    assert all(abs(miss.error) < 0.1 for miss in result.misses)
    assert (result.inferred, result.profile.max_num_batched_tokens) == (["max_num_batched_tokens"], 2048)
    assert result.profile.costs.token_us == pytest.approx(50, rel=0.1)


def test_the_cost_of_output_is_fitted_where_many_streams_show_it(monkeypatch):
    monkeypatch.setattr(procedure, "SEARCH_S", inf)  # a busy machine would cut the search short
    small = load_profile(SMALL)
    true = replace(small, kv_tokens=100_000, max_num_seqs=256, costs=replace(small.costs, output_us=300))
    rows = []
    for name, clients in (("closed-1", 1), ("closed-24", 24), ("closed-150", 150), ("open", 200)):
        workload = Workload([Arrival(0.0, 16, 32)] * clients, inf, clients)
        records = simulate(workload, [ReplicaSpec(true)], Settings(policy="round-robin"))
        rows += [Row(**asdict(record), scenario=name) for record in records]
    assert fit("small", rows, {}).profile.costs.output_us == pytest.approx(300, rel=0.1)


def overloaded(requests=300):
    """Long answers, and more streams than the API server keeps up with."""
    workload = Workload([Arrival(n / 100, 500 + n * 37 % 1500, 500 + n * 53 % 300) for n in range(requests)], 3.0)
    records = simulate(workload, parse_fleet(["llama-8b-h100"]), Settings(policy="round-robin", max_inflight=5000))
    return [Row(**asdict(record)) for record in records]


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 40}, {"kv_tokens": 60_000}])
def test_an_overloaded_log_is_replayed_once_in_few_steps_with_every_time_as_if_stepped(monkeypatch, limits):
    stretches, profile = cut(overloaded()), replace(load_profile("llama-8b-h100"), **limits)
    ((run, parts),) = joined(stretches)
    assert (len(run.sent), [len(part) for part in parts]) == (300, [stretch.scored for stretch in stretches])
    quick = Replay(profile, run)
    monkeypatch.setattr(Engine, "coast", lambda self, now: None)
    stepped = Replay(profile, run)
    assert quick.work < stepped.work
    assert quick.work < 10 * 300
    assert [time for timing in quick.timings for time in timing[:2]] == pytest.approx(
        [time for timing in stepped.timings for time in timing[:2]]
    )


def test_a_lasting_backlog_is_replayed_from_where_it_began_or_not_at_all():
    profile = replace(load_profile(SMALL), max_num_seqs=2)
    workload = Workload([Arrival(n / 20, 200, 20) for n in range(4000)], 200.0)
    records = simulate(workload, [ReplicaSpec(profile)], Settings(policy="round-robin", max_inflight=5000))
    assert records[-1].ttft_ms > 60_000
    stretches = cut([Row(**asdict(record)) for record in records])
    assert 8 <= len(stretches) < 20
    for stretch in (stretches[5], stretches[-1]):
        assert all(abs(miss.error) < 0.01 for miss in misses(profile, [stretch]))


def test_a_long_log_is_fitted_in_part_from_all_over():
    rows = [Row(arrival_s=n, input_tokens=100, output_tokens=9, ttft_ms=20, e2e_ms=99) for n in range(20_000)]
    taken = affordable(cut(rows), procedure.TRIAL_WORK)
    assert 1000 < sum(len(stretch.sent) for stretch in taken) < 2000
    assert {int(stretch.sent[0].at // 5000) for stretch in taken} == {0, 1, 2, 3}


@pytest.mark.parametrize("cause", ["interrupted", "hurried"])
def test_a_search_that_is_stopped_keeps_its_best_so_far_and_is_no_estimate(monkeypatch, cause):
    trials, true = [], load_profile(SMALL)

    def advance(self, work):
        trials.append(work)
        if len(trials) == 80 and cause == "interrupted":
            raise KeyboardInterrupt

    monkeypatch.setattr(search.Countdown, "advance", advance)
    monkeypatch.setattr(search, "monotonic", lambda: 1.0 if len(trials) < 80 else inf)
    start = replace(true, gpus=4, estimated=KnownError(ttft=0.2, tpot=0.1), costs=replace(true.costs, weights_ms=20))
    result = fit("small", rows_of(poisson()), starting_from(start))
    assert (getattr(result, cause), len(trials)) == (True, 80)
    assert (result.profile.gpus, result.profile.estimated) == (4, None)
    assert all(abs(miss.error) < 0.1 for miss in result.misses)


def test_no_request_is_both_fitted_and_checked():
    rows = rows_of(poisson())
    fitted, held_out = (
        {request.at for stretch in part for request in stretch.sent if any(request.measured)}
        for part in split(cut(rows), ())
    )
    assert held_out
    assert not fitted & held_out
    assert len(fitted | held_out) == len(rows)


def test_a_trace_cannot_be_fitted():
    with pytest.raises(InputError, match="no timings"):
        cut([Row(arrival_s=second, input_tokens=10, output_tokens=10) for second in range(100)])


def test_the_command_fits_whole_responses_and_keeps_an_earlier_profile(tmp_path):
    workload = poisson(1, 8)
    write_records(tmp_path / "log.jsonl", rows_of(Workload([replace(r, stream=False) for r in workload.requests], 8)))
    (tmp_path / "p.json").write_text("mine")
    result = run_weir("fit", tmp_path / "log.jsonl", "--out", tmp_path / "p.json")
    assert "E2E p95" in result.stdout, result.stderr
    assert load_profile(str(tmp_path / "p.json")).name == "small"
    assert (tmp_path / "p.json.1").read_text() == "mine"


def test_the_command_asks_which_model(tmp_path):
    write_records(tmp_path / "log.jsonl", [Row(arrival_s=0, model=name) for name in "ab"])
    result = run_weir("fit", tmp_path / "log.jsonl", "--out", tmp_path / "p.json")
    assert (result.returncode, "--model: 'a', 'b'" in result.stderr) == (2, True)


def test_a_live_replica_is_calibrated(tmp_path):
    with sim(f"{SMALL}@10") as server:
        result = run_weir("fit", "--url", server.url, "--out", tmp_path / "p.json", timeout=280)
    assert "poisson" in result.stdout, result.stderr
    profile = load_profile(str(tmp_path / "p.json"))
    assert (profile.name, profile.kv_tokens, profile.max_model_len) == ("small", 100_000, 32_768)


@pytest.mark.skipif(not H100.is_dir(), reason="needs the H100 timings")
@pytest.mark.parametrize(("model", "profile"), TIMED.items())
def test_the_built_in_profiles_predict_the_runs_left_out_of_their_fit(model, profile):
    _, held_out = split(cut(list(read_records(H100 / f"{model}.jsonl", Row))), ())
    for stretch in held_out:
        for miss in misses(load_profile(profile), [stretch]):
            assert abs(miss.error) < {"ttft": 0.2, "tpot": 0.1}[miss.metric], (stretch.name, miss)
