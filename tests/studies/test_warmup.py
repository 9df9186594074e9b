import pytest

from gateway.core.settings import Settings
from loadtest.studies.measure import Subject, measure
from loadtest.studies.simulated import SimTarget
from loadtest.studies.warmup import warmed
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.model import Arrival, Workload
from loadtest.workload.spec import WorkloadSpec

SUBJECT = Subject("", SimTarget(parse_fleet(["llama-8b-h100"])), Settings(policy="round-robin"))


@pytest.mark.parametrize("warmup_s", [1.0, 10.0])
def test_a_warm_up_is_left_out_and_leaves_the_cache_cold(warmup_s):
    requests = [Arrival(index * 0.5, 1024, 200, (1, 2)) for index in range(6)]
    run = measure(SUBJECT, Workload(requests, 3.0), warmup_s=warmup_s)
    assert [record.arrival_s for record in run.records] == [request.arrival_s for request in requests]
    assert [bool(record.cached_tokens) for record in run.records] == [False] + [True] * 5
    assert run.carried, "the warm-up should still be loading the engine when the window opens"
    assert run.result.window_s == pytest.approx(3.0)


def test_an_opening_burst_is_not_doubled():
    requests = [Arrival(0.0, 64, 8)] * 90 + [Arrival(9.0, 64, 8)] * 10
    assert len(warmed(Workload(requests, 10.0), 2.0).requests) == 100 + 30


def test_sessions_keep_their_turns_after_a_warm_up():
    workload = WorkloadSpec(name="256x16", rate=6, turns=3, think_s=0.5, duration_s=5).build()
    records = measure(SUBJECT, workload, warmup_s=2.0).records
    assert sorted(r.input_tokens for r in records) == sorted(r.input_tokens for r in workload.requests)


@pytest.mark.parametrize("duration_s", [2.0, 2.3, 2.6])
def test_a_closed_loops_goodput_does_not_depend_on_where_the_window_cuts_a_wave(duration_s):
    workload = WorkloadSpec(name="128x128", concurrency=8, duration_s=duration_s).build()
    result = measure(SUBJECT, workload, warmup_s=0.1).result
    assert result.goodput_rps == pytest.approx(8 / (result.e2e_ms.p50 / 1000), rel=0.03)
