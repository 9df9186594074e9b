from math import inf

import pytest
from msgspec.structs import replace

from gateway.core.dispatcher import Dispatcher
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo
from gateway.policies.loading import PUBLISHED
from loadtest.twin.conditions import Conditions
from loadtest.twin.engine import Engine
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation, simulate
from loadtest.workload.model import Arrival, Workload
from loadtest.workload.spec import WorkloadSpec

ONE, TWO = parse_fleet(["llama-8b-h100"]), parse_fleet(["llama-8b-h100:2"])
SLO = Slo(ttft=1.0, tpot=0.05)
TURNS, SLACK = Settings(policy="round-robin", slo=SLO), Settings(slo=SLO)


def load(rate, seconds=10, **more):
    return WorkloadSpec(name="1024x64", rate=rate, duration_s=seconds, **more).build()


def mean_tpot(records):
    return sum(record.tpot_ms for record in records) / len(records)


def test_a_seed_repeats_a_run_and_every_row_is_labelled():
    first, again, other = (simulate(load(30), TWO, SLACK, seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == 300
    assert all(record.simulated for record in first)


@pytest.mark.parametrize(("tokens", "overtaken"), [(30_000, False), (72_000, True)])
def test_a_body_that_takes_several_reads_is_overtaken_by_the_rest_of_its_burst(tokens, overtaken):
    records = simulate(Workload([Arrival(0.0, tokens, 8), Arrival(0.0, 1000, 8)], 1.0), ONE, TURNS)
    ttft = {record.input_tokens: record.ttft_ms for record in records}
    assert (ttft[1000] < ttft[tokens] / 10) == overtaken


@pytest.mark.parametrize("limits", [{}, {"max_num_seqs": 2}, {"kv_tokens": 2500}])
def test_coasting_changes_no_time(monkeypatch, limits):
    workload = WorkloadSpec(name="512x400", rate=3, duration_s=10).build()
    fleet = [spec.with_flags(**limits) for spec in TWO]
    coasted = simulate(workload, fleet, TURNS)
    monkeypatch.setattr(Engine, "quiet_until", lambda self: -inf)
    for quick, stepped in zip(coasted, simulate(workload, fleet, TURNS), strict=True):
        for time in ("ttft_ms", "e2e_ms", "max_gap_ms"):
            assert getattr(quick, time) == pytest.approx(getattr(stepped, time), abs=0.002)


def test_the_dispatcher_sees_an_estimated_size_a_cap_and_current_cells(monkeypatch):
    jobs, cells, arrive = [], [], Dispatcher.arrive

    def spy(self, job, now):
        cells.extend(now - other.progress.last_event for other in jobs if 0 < other.progress.events < 64)
        jobs.append(job)
        return arrive(self, job, now)

    monkeypatch.setattr(Dispatcher, "arrive", spy)
    simulate(load(5), ONE, TURNS, conditions=Conditions(predicted=True))
    assert {job.max_tokens for job in jobs} == {4096}
    assert len({job.prompt_tokens for job in jobs}) > 20
    assert all(job.prompt_tokens == pytest.approx(1024, rel=0.15) and job.progress.events == 64 for job in jobs)
    assert 0 <= min(cells) <= max(cells) < 0.1


def test_a_refused_row_keeps_its_lengths():
    records = simulate(load(20, 2), ONE, Settings(policy="least-inflight", max_inflight=1, max_queue=0))
    refused = [record for record in records if record.outcome == "refused"]
    assert {(r.input_tokens, r.output_tokens, r.reason, r.ttft_ms) for r in refused} == {(1024, 64, "queue_full", None)}


def test_a_request_beyond_the_context_is_invalid():
    (record,) = simulate(Workload([Arrival(0.0, 200_000, 1)], 1.0), ONE, TURNS)
    assert (record.outcome, record.status) == ("invalid", 400)


def test_a_closed_loop_keeps_its_clients_busy_until_the_end():
    records = simulate(Workload([Arrival(0.0, 100, 20)] * 10_000, 2.0, concurrency=3), ONE, TURNS)
    ends = [record.arrival_s + record.total_ms / 1000 for record in records]
    assert {sum(r.arrival_s <= t < end for r, end in zip(records, ends, strict=True)) for t in (0.05, 1.0)} == {3}
    assert 1.8 < records[-1].arrival_s < 2.0


def test_a_turn_follows_its_answer_and_finds_its_prefix():
    turns = [Arrival(0.0, 1024, 50, (1, 2)), Arrival(0.0, 1500, 5, (1, 2, 3), follows=0, think_s=2.0)]
    first, second = simulate(Workload(turns, 1.0), TWO, Settings(policy="lmetric"))
    assert second.arrival_s == pytest.approx(first.total_ms / 1000 + 2.0)
    assert (second.replica, second.cached_tokens) == (first.replica, 1024)


def test_a_whole_response_has_no_first_token_and_chunks_widen_the_gaps():
    request = Arrival(0.0, 100, 30)
    (streamed,) = simulate(Workload([request], 1.0), ONE, TURNS)
    (whole,) = simulate(Workload([replace(request, stream=False)], 1.0), ONE, TURNS)
    (chunked,) = simulate(Workload([request], 1.0), ONE, TURNS, conditions=Conditions(chunk_tokens=4))
    assert whole.ttft_ms is None
    assert whole.e2e_ms == streamed.e2e_ms == chunked.e2e_ms
    assert chunked.max_gap_ms == pytest.approx(4 * streamed.max_gap_ms, rel=0.01)


def test_a_service_class_reaches_the_dispatcher():
    requests = [Arrival(0.0, 100, 50), Arrival(0.01, 100, 5, service_class="batch"), Arrival(0.02, 100, 5)]
    settings = Settings(policy="round-robin", max_inflight=1, classes={"batch": ServiceClass(priority=1)})
    _, batch, urgent = simulate(Workload(requests, 1.0), ONE, settings)
    assert batch.service_class == "batch"
    assert batch.queue_ms > urgent.queue_ms


def test_load_that_bypasses_the_gateway_slows_the_rest_and_is_not_recorded():
    alone = simulate(load(5), ONE, TURNS)
    beside = simulate(load(5), ONE, TURNS, conditions=Conditions(bypass=load(15)))
    assert len(beside) == len(alone)
    assert mean_tpot(beside) > 1.3 * mean_tpot(alone)


def test_gateways_hear_of_each_other_unless_they_share_nothing():
    def peers(delay):
        simulation = Simulation(load(10, 3), TWO, SLACK, conditions=Conditions(gateways=2, message_delay=delay))
        simulation.run()
        return [len(dispatcher.peers) for dispatcher in simulation.dispatchers]

    assert (peers(0.002), peers(None)) == ([1, 1], [0, 0])


def test_replicas_join_drain_and_change_speed():
    simulation = Simulation(load(5, 12), ONE, TURNS)
    old = simulation.replicas["sim-0"]
    simulation.clock.at(3, lambda now: simulation.join(ONE[0]))
    simulation.clock.at(6, lambda now: simulation.drain(old))
    simulation.clock.at(9, lambda now: simulation.replicas["sim-1"].set_speed(0.5))
    records = simulation.run()
    assert all(record.outcome == "ok" for record in records)
    assert {record.replica for record in records if 3 < record.arrival_s < 6} == {"sim-0", "sim-1"}
    assert {record.replica for record in records if record.arrival_s > 6} == {"sim-1"}
    assert 6 <= old.left < 7
    before, after = ([r for r in records if start < r.arrival_s < start + 2] for start in (6, 9))
    assert mean_tpot(after) > 1.8 * mean_tpot(before)


def test_a_hopeless_run_is_given_up_with_every_request_accounted_for():
    workload = load(200)
    simulation = Simulation(workload, ONE, TURNS, conditions=Conditions(give_up=0.1))
    records = simulation.run()
    assert simulation.gave_up
    assert len(records) == len(workload.requests)
    assert any(record.reason == "gave_up" for record in records)


def test_samples_and_counters_add_up():
    simulation = Simulation(load(20), TWO, TURNS, conditions=Conditions(sample_s=1.0))
    simulation.run()
    counters = simulation.counters()
    assert (counters.prompt_tokens, counters.generation_tokens) == (200 * 1024, 200 * 64)
    assert [sample.time_s for sample in simulation.samples[:3]] == [0, 1, 2]
    assert any(sample.replicas["sim-1"].kv_usage for sample in simulation.samples)


def test_a_year_of_silence_is_skipped():
    simulation = Simulation(Workload([Arrival(0.0, 10, 2), Arrival(3e7, 10, 2)], 3e7), ONE, TURNS)
    calls = []
    simulation.every(1.0, calls.append, while_idle=False)
    assert len(simulation.run()) == 2
    assert len(calls) < 10


@pytest.mark.parametrize("stream", [True, False])
def test_a_run_is_given_up_when_its_misses_are_certain_and_never_sooner(stream):
    def run(share):
        simulation = Simulation(workload, ONE, TURNS, conditions=Conditions(give_up=share))
        simulation.run()
        return simulation

    workload = Workload([Arrival(0.0, 4096, 32, stream=stream)] * 100, 1.0)
    missed = sum(SLO.miss(record) is not None for record in simulate(workload, ONE, TURNS))
    assert (run((missed - 0.5) / 100).gave_up, run((missed + 0.5) / 100).gave_up) == (True, False)
    assert run(0.1).clock.now == pytest.approx(1.0 if stream else 1.0 + 31 * 0.05, abs=0.001)


def test_a_request_has_its_own_bytes_per_token_and_may_end_in_silence():
    def run(**more):
        simulation, seen = Simulation(Workload([Arrival(0.0, 1000, 300, **more)], 1.0), ONE, TURNS), []
        simulation.on_record.append(lambda record, request, now: seen.append(request))
        return simulation.run()[0], seen[0]

    (plain, _), (record, request) = run(), run(bytes_per_token=1.4, silent_tokens=200)
    assert (request.body_bytes, request.prompt_tokens) == pytest.approx((1400, 1000), rel=0.1)
    assert (request.progress.events, record.ttft_ms, record.e2e_ms) == (101, plain.ttft_ms, plain.e2e_ms)
    assert record.max_gap_ms == pytest.approx(200 * plain.tpot_ms, rel=0.02)


@pytest.mark.parametrize("policy", PUBLISHED)
def test_a_policy_fares_the_same_without_what_it_does_not_read(policy):
    workload, settings = load(40, 3, shared_prefix=512), Settings(policy=policy, slo=SLO)
    assert simulate(workload, TWO, settings) == simulate(workload, TWO, settings, conditions=Conditions(predicted=True))
