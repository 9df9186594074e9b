"""`slack` against modelled replicas, in virtual time."""

from dataclasses import replace
from statistics import mean

import msgspec
import pytest

from gateway.core.gauges import Load
from gateway.core.request import Usage
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from gateway.policies.slack.cost import PRIOR, SETTLED
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.model import Arrival, Workload
from tests.core.fleet import arrive, fleet, stream, timeline_of
from tests.policies.twin import CHAT, attainment, run, simulation, together, traffic

pytestmark = pytest.mark.long

OVERLOAD = 28  # requests a second; one replica carries about 20
SHORT = pytest.mark.xfail(strict=True, reason="slack sends while it is unsure, which costs it in this overload")


def kept_promises(records, slo=CHAT):
    """Of the requests that were sent before their TTFT limit had passed."""
    return attainment([r for r in records if r.outcome == "ok" and r.queue_ms < 1000 * slo.ttft], slo)


@pytest.mark.parametrize(("speed", "seeds"), [(0.2, 1), (1, 1), (5, 3)], ids=["70B", "8B", "1B"])
def test_from_cold_it_holds_up_in_overload_whatever_the_models_size(speed, seeds):
    slo = Slo(ttft=1 / speed, tpot=0.05 / speed)
    workloads, replicas = [traffic(OVERLOAD, seed=n).faster(speed) for n in range(seeds)], f"llama-8b-h100@{speed}"
    records = [record for workload in workloads for record in run(workload, replicas, slo=slo)]
    assert attainment(records, slo) > 0.8
    assert kept_promises(records, slo) > 0.95
    assert attainment(run(workloads[0], replicas, slo=slo, policy="lmetric"), slo) < 0.3


def test_light_load_is_neither_refused_nor_held():
    records = run(traffic(6), "llama-8b-h100:2")
    assert attainment(records) == 1
    assert sum(record.queue_ms > 0 for record in records) < 0.05 * len(records)


@pytest.mark.parametrize(("before", "after", "seeds"), [(1, 0.5, 3), (0.25, 1, 1)])
def test_it_relearns_when_a_replica_changes_speed(before, after, seeds):
    def cost(seed):
        workload = traffic(OVERLOAD, 50, seed)
        changing = simulation(workload, f"llama-8b-h100@{before}")
        changing.clock.at(20, lambda now: changing.replicas["sim-0"].set_speed(after))
        changed, steady = (
            attainment([record for record in records if record.arrival_s > 28])
            for records in (changing.run(), run(workload, f"llama-8b-h100@{after}"))
        )
        return steady - changed

    assert mean(map(cost, range(seeds))) < 0.04


@pytest.mark.parametrize("slo", [CHAT, Slo(ttft=0.001), Slo(tpot=0.001), Slo(e2e=0.01)], ids=str)
def test_an_idle_fleet_refuses_nothing(slo):
    requests = [Arrival(30.0 * n, tokens, 20) for n, tokens in enumerate([100_000, 10, 500] * 5)]
    records = run(Workload(requests, 450), slo=slo)
    assert {(record.outcome, record.queue_ms) for record in records} == {("ok", 0)}


@pytest.mark.parametrize("slo", [Slo(ttft=0.005), Slo(tpot=0.002)], ids=str)
def test_a_limit_that_nothing_can_meet_does_not_stop_service(slo):
    records = run(traffic(8), slo=slo)
    assert sum(record.outcome == "ok" for record in records) > 0.97 * len(records)


def test_a_hopeless_prompt_is_served_where_it_harms_least():
    giant = Workload([Arrival(20.0, 60_000, 10)], 30)
    streams = Workload([Arrival(n / 2, 200 + 50 * n, 400) for n in range(60)], 30)
    busy = run(together(streams, giant))
    assert {record.outcome for record in busy} == {"ok"}
    assert attainment(busy) >= attainment(run(together(streams, giant), policy="least-inflight"))
    one_stream = Workload([*streams.requests[:20], Arrival(19.9, 200, 400)], 30)
    roomy = run(together(one_stream, giant), "llama-8b-h100:2")
    assert [(r.input_tokens, CHAT.miss(r)) for r in roomy if CHAT.miss(r)] == [(60_000, "ttft")]


@pytest.mark.parametrize(
    ("workload", "conditions", "slo"),
    [
        (traffic(OVERLOAD, stream=False), None, CHAT),
        (together(traffic(OVERLOAD / 2), traffic(OVERLOAD / 2, seed=1, stream=False)), None, CHAT),
        (traffic(OVERLOAD), Conditions(chunk_tokens=4), CHAT),
        pytest.param(traffic(OVERLOAD), None, Slo(e2e=8.0), marks=SHORT),
        pytest.param(traffic(OVERLOAD, stream=False), None, Slo(e2e=8.0), marks=SHORT),
        (traffic(OVERLOAD - 8), Conditions(bypass=traffic(8, seed=1)), CHAT),
        (traffic(OVERLOAD), Conditions(gateways=2), CHAT),
        (traffic(OVERLOAD), Conditions(gateways=2, message_delay=None), CHAT),
        (traffic(OVERLOAD), Conditions(scrape_s=None), CHAT),
    ],
    ids=["whole", "half whole", "chunks", "e2e", "whole e2e", "bypass", "peers", "strangers", "no metrics"],
)
def test_it_copes_with(workload, conditions, slo):
    ours, theirs = (run(workload, conditions=conditions, slo=slo, policy=policy) for policy in ("slack", "lmetric"))
    assert attainment(ours, slo) > max(0.65, attainment(theirs, slo) + 0.25)


def test_it_finds_an_engines_limit_on_sequences():
    (spec,) = parse_fleet(["llama-8b-h100"])
    small = [replace(spec, profile=msgspec.structs.replace(spec.profile, max_num_seqs=16))]
    records = [r for seed in range(3) for r in run(traffic(OVERLOAD, seed=seed), small)]
    assert kept_promises(records) > 0.85
    assert attainment(records) > 0.35


def test_size_blind_shedding_treats_long_prompts_like_short_ones():
    def long_over_short(shedding):
        records = run(traffic(42, 20), shedding=shedding)
        long, short = ([r for r in records if (r.input_tokens > 1500) == side] for side in (True, False))
        return attainment(long) / attainment(short)

    assert long_over_short("size-blind") > 0.85
    assert long_over_short("goodput") < 0.5


def test_batch_work_fills_spare_room_and_is_shed_first():
    def outcome(rate, seed=0):
        workload = together(traffic(rate, seed=seed), traffic(15, seed=seed + 1, service_class="batch"))
        records = run(workload, classes={"batch": ServiceClass(Slo(), priority=1, queue_timeout=2)})
        batch = [r for r in records if r.service_class and r.outcome == "ok"]
        return attainment([r for r in records if not r.service_class]), len(batch)

    (quiet, much), (busy, little) = outcome(5), outcome(35)
    assert quiet > 0.98
    costs = [attainment(run(traffic(35, seed=seed))) - (outcome(35, seed)[0] if seed else busy) for seed in (0, 2, 4)]
    assert mean(costs) < 0.04
    assert much > 300 > 3 * little


def test_a_flooding_tenant_does_not_starve_a_quiet_one():
    pairs = [(traffic(100, 15, seed, tenant="flood"), traffic(4, 15, seed + 1, tenant="quiet")) for seed in (0, 2, 4)]
    records = [r for pair in pairs for r in run(together(*pair))]
    assert attainment([r for r in records if r.tenant == "quiet"]) > 0.85


def test_first_tokens_come_about_when_predicted():
    ratios, twin = [], simulation(traffic(15))
    twin.on_record.append(
        lambda r, job, now: r.ttft_ms and ratios.append(r.ttft_ms / 1000 / job.placement.predicted_ttft)
    )
    twin.run()
    assert 0.8 < sorted(ratios)[len(ratios) // 2] < 1.25


@SHORT
def test_it_holds_up_when_the_api_server_is_too_busy_to_read_requests():
    [spec] = parse_fleet(["llama-8b-h100"])
    costs = msgspec.structs.replace(spec.profile.costs, output_us=140)
    records = run(
        traffic(OVERLOAD, 40, answer=5.3), [replace(spec, profile=msgspec.structs.replace(spec.profile, costs=costs))]
    )
    assert attainment(records) > 0.8
    assert kept_promises(records) > 0.95


def test_a_gateway_that_starts_under_overload_sees_unread_requests_before_its_costs_settle():
    dispatcher = fleet(1, slo=CHAT)
    decoding, unread = arrive(dispatcher, 0.0), arrive(dispatcher, 0.0)
    stream(dispatcher, decoding, 0.05)
    decoding.progress.events += 40
    stream(dispatcher, unread, 0.6)
    timeline = timeline_of(dispatcher)
    assert timeline.cost.observations < SETTLED
    assert 0.2 < timeline.delays.intake < 0.6


def test_a_spell_of_late_first_tokens_does_not_shut_a_replica_out():
    dispatcher, now = fleet(1, slo=CHAT), 0.0
    for delay in [0.02] * 20 + [3.0] * 150:
        request = arrive(dispatcher, now)
        dispatcher.scraped(dispatcher.replicas["a"], Load(running=0, waiting=1), now)  # so no parser holds it back
        stream(dispatcher, request, now := now + delay)
        timeline_of(dispatcher).cost.weights[:] = PRIOR  # so that the delay is not taken for work
        dispatcher.end(request, now, Usage(100, 1))
    assert timeline_of(dispatcher).delays.usual > CHAT.ttft
    assert not any(dispatcher.predictor.track(arrive(dispatcher, now + 0.001 * n)).late for n in range(3))


def test_embeddings_teach_the_prefill_cost_and_are_shed_by_it():
    dispatcher, now = fleet(1, kv_tokens=None, slo=Slo(ttft=1.0)), 0.0
    for tokens in [500, 2000, 1000] * 10:
        request = arrive(dispatcher, now, tokens=tokens, stream=False, generates=False)
        now += tokens * 1e-4
        dispatcher.end(request, now, Usage(tokens, 0))
    burst = [arrive(dispatcher, now, tokens=2000, stream=False, generates=False) for _ in range(10)]
    assert sum(bool(request.placement.replica) for request in burst) == 4


def test_choices_count_as_sequences_not_as_progress():
    dispatcher = fleet(1, slo=CHAT)
    request = arrive(dispatcher, choices=4)
    timeline = timeline_of(dispatcher)
    for step in range(1, 21):
        for _ in range(4):
            stream(dispatcher, request, step * 0.01)
    timeline.advance(0.2)
    assert timeline.sequences == 4
    assert dispatcher.predictor.decoding(request)[1] == pytest.approx(20, abs=1)
