from random import Random

import pytest

from gateway.core.dispatcher import Dispatcher
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.proxy.limits import Limits
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import MAX_ATTEMPTS, simulate
from loadtest.workload.model import Arrival, Workload
from loadtest.workload.retry import retry_delay

ONE = parse_fleet(["llama-8b-h100"])
ONE_AT_A_TIME = Settings(policy="least-inflight", max_inflight=1, max_queue=0, slo=Slo(ttft=1.0))


@pytest.mark.parametrize(
    ("status", "retry_after", "should_retry", "delay"),
    [
        (503, 2.5, None, 2.5),
        (429, 120.0, None, 120.0),
        (408, 1.0, None, 1.0),
        (503, 121.0, True, None),
        (503, 1.0, False, None),
        (400, 1.0, None, None),
        (400, 1.0, True, 1.0),
    ],
)
def test_a_caller_obeys_the_server(status, retry_after, should_retry, delay):
    assert retry_delay(status, 0, Random(0), retry_after, should_retry) == delay


@pytest.mark.parametrize(("retries", "longest"), [(0, 0.5), (1, 1.0), (4, 8.0), (5000, 8.0)])
def test_without_advice_it_backs_off_with_jitter(retries, longest):
    delays = [retry_delay(None, retries, Random(seed), 0.0) for seed in range(200)]
    assert (min(delays), max(delays)) == pytest.approx((0.75 * longest, longest), rel=0.01)


def test_a_retried_request_has_one_record_timed_from_its_first_attempt(monkeypatch):
    seen, arrive = [], Dispatcher.arrive
    monkeypatch.setattr(Dispatcher, "arrive", lambda self, r, now: seen.append(r) or arrive(self, r, now))
    requests = [Arrival(0.0, 100, 20), Arrival(0.01, 100, 2000), Arrival(2.5, 100, 5), Arrival(2.6, 200_000, 1)]
    workload = Workload(requests, 3.0, retries=2).faster(1.0).within(100_000)
    first, second, third = simulate(workload, ONE, ONE_AT_A_TIME)
    assert [(r.outcome, r.client_attempts) for r in (first, second, third)] == [("ok", 1), ("ok", 2), ("refused", 3)]
    assert (second.arrival_s, second.slo) == (0.01, "ttft=1s")
    assert 1000 < 1000 * (seen[2].arrived - 0.01) < second.ttft_ms < 2100  # a second, and up to one of jitter
    assert third.total_ms == pytest.approx(1000 * (seen[5].arrived - 2.5), abs=5)
    assert 2000 < third.total_ms < 4005
    assert [r.retries for r in seen] == [0, 0, 1, 0, 1, 2]


@pytest.mark.parametrize(("retries", "last"), [(0, ("failed", 503, 3, 1)), (1, ("ok", 200, 1, 2))])
def test_a_full_engine_passes_a_request_to_another_and_then_to_its_caller(retries, last):
    fleet = [spec.with_flags(max_num_queued_tokens=1000) for spec in ONE * 2]
    burst = Workload([Arrival(at / 1000, 2048, 5, (1, 2, 3, 4)) for at in range(3)], 1.0, retries=retries)
    records = simulate(burst, fleet, Settings(policy="cache-aware"))
    outcomes = [(r.outcome, r.status, r.attempts, r.client_attempts) for r in records]
    assert outcomes == [("ok", 200, 1, 1), ("ok", 200, 2, 1), last]


def test_the_twin_tries_as_many_replicas_as_the_gateway():
    assert Limits().max_attempts == MAX_ATTEMPTS
