"""Late before refused: what `slack` does with more than it can serve well."""

from dataclasses import replace
from statistics import quantiles

import pytest

from gateway.core.request import Placement
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from loadtest.twin.simulation import Simulation
from loadtest.workload.model import Arrival, Workload
from tests.core.fleet import arrive, job, stream
from tests.policies.engines import decoding, pressed, priced
from tests.policies.twin import CHAT, attainment, run, served, simulation, together, traffic

# A replica of a quarter the speed, under limits to match, is overloaded by a quarter of the requests.
SLOW, SLOW_CHAT = "llama-8b-h100@0.25", Slo(ttft=4.0, tpot=0.2)


def refusals(records):
    return [record for record in records if record.outcome == "refused"]


@pytest.mark.parametrize("shedding", ["goodput", "size-blind"])
def test_a_fleet_under_its_capacity_serves_everything_though_bursts_make_some_late(shedding):
    bursts = Workload([Arrival(at, 1500, 100) for at in (5.0, 20.0) for _ in range(60)], 30)
    records = run(together(traffic(6), bursts), shedding=shedding)
    assert served(records) and 0.6 < attainment(records) < 0.95


@pytest.mark.parametrize(("shedding", "reason"), [("goodput", "no_slack"), ("size-blind", "queue_slow")])
def test_in_lasting_overload_refusals_come_at_once(shedding, reason):
    records = run(traffic(14, 45), SLOW, slo=SLOW_CHAT, shedding=shedding)
    refused = refusals(records)
    assert len(refused) > 0.2 * len(records)
    assert quantiles([record.total_ms for record in refused], n=5)[-1] < 1000 * SLOW_CHAT.ttft
    assert sum(record.total_ms > 29_000 for record in refused) < 0.02 * len(refused)
    assert sum(record.reason == reason for record in refused) > 0.8 * len(refused)


@pytest.mark.parametrize(
    ("settings", "reason", "longest"),
    [
        ({}, "no_slack", (30, 45)),
        ({"policy": "lmetric", "max_inflight": 32, "max_queue": 4}, "queue_full", (1.9, 2.01)),
        ({"policy": "lmetric", "max_inflight": 32}, "queue_timeout", (1.9, 2.01)),
    ],
)
def test_refused_callers_come_back_apart_and_within_a_minute(settings, reason, longest, monkeypatch):
    refused, waits, turn_away, retry = {}, [], Simulation._turn_away, Simulation._retry

    def noted(twin, call, refusal, outcome):
        refused[call.index] = refusal.reason, twin.clock.now
        turn_away(twin, call, refusal, outcome)

    def timed(twin, call, now):
        if refused[call.index][0] == reason:
            waits.append(round(now - refused[call.index][1], 3))
        retry(twin, call, now)

    monkeypatch.setattr(Simulation, "_turn_away", noted)
    monkeypatch.setattr(Simulation, "_retry", timed)
    run(Workload(traffic(12, 50).requests, 50, retries=1), SLOW, slo=SLOW_CHAT, **settings)
    assert len(set(waits)) > 0.7 * len(waits) > 50
    assert min(waits) >= 1 and longest[0] < max(waits) < longest[1]


def test_demand_counts_a_retried_request_once():
    def demand(retries):
        workload, seen = Workload(traffic(12, 25).requests, 25, retries=retries), []
        twin = simulation(workload, SLOW, slo=SLOW_CHAT, max_inflight=16, max_queue=0)
        (dispatcher,) = twin.dispatchers
        twin.clock.at(25, lambda now: seen.extend(dispatcher.predictor.demand(dispatcher.settings, now).values()))
        return seen, sum(record.client_attempts or 1 for record in twin.run())

    (once, requests), (retried, attempts) = demand(0), demand(2)
    assert attempts > 2 * requests
    assert retried == pytest.approx(once, rel=0.15)


def test_with_no_shedding_an_overload_is_served_whole_and_still_gains():
    ours, theirs = (run(traffic(40, 10), shedding="none", policy=policy) for policy in ("slack", "lmetric"))
    assert served(ours)
    assert attainment(ours) > attainment(theirs) + 0.3


def waits_under_pressure(dispatcher, requests):
    """Every second another stream begins, which no long prefill would spare, and more requests are lost."""
    running = list(dispatcher.replicas["a"].requests)
    for now in map(float, range(1, 601)):
        ending, running = running, [job(now, max_tokens=9, placement=Placement(slo=CHAT))]
        dispatcher._send(running[0], dispatcher.replicas["a"], now)
        pressure = pressed(dispatcher, now)
        pressure.offered(2.0, 0.0)
        pressure.sent(1.0)
        running += stream(dispatcher, running[0], now)
        for request in ending:
            running += dispatcher.end(request, now)
        running += dispatcher.tick(now + 0.02)
        if not dispatcher.queued:
            break
    assert [request.placement.replica for request in requests] == ["a"] * len(requests)
    return [request.placement.queued for request in requests]


def test_with_no_shedding_nothing_starves_however_long_the_overload_lasts():
    dispatcher = priced(shedding="none")
    decoding(dispatcher)
    waits = waits_under_pressure(dispatcher, [arrive(dispatcher, tokens=12_000) for _ in range(40)])
    assert waits == sorted(waits) and 30 < waits[-1] < 330


def late_in_turn(arrivals, **settings):
    """Requests too long for their limit, which a new stream holds back; in the order in which they are served."""
    dispatcher = priced(shedding="none", **settings)
    running = decoding(dispatcher, service_class="top")
    waiting = [arrive(dispatcher, tokens=12_000, **fields) for fields in arrivals]
    assert all(request.placement.hold.late for request in waiting)
    order = dispatcher.end(running, 0.1)
    for number in range(len(waiting)):
        order += dispatcher.end(order[number], number + 1.0)
    return order


def test_late_requests_are_served_by_priority():
    classes = {"top": ServiceClass(priority=-1), "low": ServiceClass(priority=1)}
    order = late_in_turn([{"service_class": name} for name in ("low", None, "top") * 2], classes=classes)
    assert [request.service_class for request in order] == ["top", "top", None, None, "low", "low"]


def test_late_requests_are_served_by_their_tenants_shares():
    order = late_in_turn([{"tenant": name} for name in "f" * 8 + "g" * 8], shares={"g": 3})
    assert sorted(request.tenant for request in order[:8]) == list("ffgggggg")


@pytest.mark.parametrize("slo", [Slo(), None], ids=["no SLO", "the gateway's"])
def test_a_lower_class_that_never_fits_into_its_60_percent_is_served_in_the_end(slo):
    dispatcher = priced(slo=Slo(ttft=1.0), classes={"batch": ServiceClass(slo, priority=1)})
    decoding(dispatcher)
    batch = arrive(dispatcher, tokens=7000, service_class="batch")
    assert [now for now in range(1, 31) if dispatcher.tick(now)] == [27]
    assert batch.placement.replica == "a"


def test_one_tenants_flood_does_not_get_a_quiet_tenants_late_request_refused():
    dispatcher = priced()
    decoding(dispatcher)
    pressed(dispatcher)
    flood = [arrive(dispatcher, tokens=12_000, tenant="flood") for _ in range(40)]
    quiet = arrive(dispatcher, tokens=12_000, tenant="quiet")
    assert flood[-1].placement.refusal.reason == "slo_unreachable"
    assert (quiet.placement.refusal, quiet.placement.hold.late) == (None, True)


def test_a_crowd_of_tenants_is_refused_as_one_tenant_would_be():
    def refused(tenants):
        dispatcher = priced()
        decoding(dispatcher)
        return [bool(arrive(dispatcher, tokens=12_000, tenant=str(n % tenants)).placement.refusal) for n in range(40)]

    assert refused(40) == refused(1) == [False] * 26 + [True] * 14  # 30 s hold 25 prefills of 1.2 s


def test_a_late_request_whose_wait_runs_out_is_told_to_stay_away_for_as_long():
    dispatcher = priced(queue_timeout=5.0)
    decoding(dispatcher)
    late = arrive(dispatcher, tokens=12_000)
    dispatcher.configure(replace(dispatcher.settings, max_inflight=1))
    assert dispatcher.tick(5.0) == [late]
    assert (late.placement.refusal.reason, late.placement.refusal.retry_after) == ("slo_unreachable", 5.0)
