"""Names that share a replica share a queue, and the queue's cost does not grow with its tenants."""

import sys
from collections import Counter
from dataclasses import replace

import pytest

from gateway.core.request import Usage
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from tests.core.fleet import arrive, fleet, stream
from tests.core.test_admission import one_slot, served_in_turn

BATCH = {"batch": ServiceClass(priority=1)}


def test_priority_holds_across_the_names_of_a_replica():
    dispatcher, running = one_slot(classes=BATCH)
    dispatcher.replicas["a"].update(["m", "lora"], None, None)
    batch = [arrive(dispatcher, service_class="batch") for _ in range(2)]
    urgent = [arrive(dispatcher, model="lora") for _ in range(2)]
    assert served_in_turn(dispatcher, running) == urgent + batch


def test_a_name_whose_replicas_are_full_does_not_block_one_with_room():
    dispatcher = fleet(2, policy="least-inflight", max_inflight=1, classes=BATCH)
    dispatcher.replicas["a"].update(["m", "lora"], None, None)
    arrive(dispatcher, model="lora")
    assert not any(arrive(dispatcher, model="lora").placement.replica for _ in range(600))
    first, second = (arrive(dispatcher, service_class="batch") for _ in range(2))
    assert first.placement.replica == "b"
    assert dispatcher.end(first, 0.0) == [second]


def test_waiting_requests_follow_their_name_as_pools_join_and_part():
    dispatcher, _ = one_slot()
    dispatcher.add_replica("x", ["other"])
    arrive(dispatcher, model="other")
    waiting = [arrive(dispatcher, model="other"), arrive(dispatcher)]
    assert dispatcher.waiting[waiting[0]] is not dispatcher.waiting[waiting[1]]
    dispatcher.add_replica("both", ["m", "other"]).usable = False
    assert dispatcher.waiting[waiting[0]] is dispatcher.waiting[waiting[1]]
    dispatcher.remove_replica("both")
    dispatcher.remove_replica("x")
    assert dispatcher.tick(0.1) == waiting[:1]
    assert waiting[0].placement.refusal.reason == "no_replica"
    assert dispatcher.queued == 1


def test_a_new_share_applies_to_a_backlog():
    dispatcher, running = one_slot()
    for tenant in ("one", "other") * 40:
        arrive(dispatcher, tenant=tenant)
    dispatcher.configure(replace(dispatcher.settings, shares={"other": 3}))
    assert Counter(request.tenant for request in served_in_turn(dispatcher, running)[:40]) == {"one": 10, "other": 30}


def test_tenants_that_come_back_at_once_do_not_starve_one_with_a_backlog():
    dispatcher, running = one_slot()
    for tenant in ["backlog"] * 50 + ["x", "y", "z"]:
        arrive(dispatcher, tenant=tenant)
    served = Counter()
    for _ in range(40):
        (running,) = dispatcher.end(running, 0.0)
        served[running.tenant] += 1
        if running.tenant != "backlog":
            arrive(dispatcher, tenant=running.tenant)
    assert set(served.values()) == {10}


@pytest.mark.parametrize("settings", [{"policy": "least-inflight"}, {"slo": Slo(ttft=60.0)}], ids=["cap", "slack"])
def test_a_dispatch_takes_as_many_steps_with_5000_tenants_waiting_as_with_one(settings):
    def steps(tenants):
        dispatcher = fleet(1, max_inflight=1, max_queue=5000, **settings)
        running = arrive(dispatcher)
        for number in range(5000):
            arrive(dispatcher, tenant=str(number % tenants))
        events, before = Counter(), sys.getprofile()
        sys.setprofile(lambda frame, event, argument: events.update([event]))
        try:
            for turn in range(1, 21):
                arrive(dispatcher, turn / 10, tenant="0")  # one too many
                (running,) = dispatcher.end(running, turn / 10)
                dispatcher.tick(turn / 10)
                arrive(dispatcher, turn / 10, tenant="1")
        finally:
            sys.setprofile(before)
        return events["call"]

    assert steps(5000) < 1.5 * steps(2)


def test_a_prompt_cancelled_before_its_prefill_is_not_taken_for_cached():
    dispatcher = fleet(1)
    dispatcher.end(arrive(dispatcher, tokens=200, blocks=[1, 2]), 0.1, Usage(200, 1))
    dispatcher.end(arrive(dispatcher, 0.2, tokens=500, blocks=[1, 2, 3, 4, 5]), 0.2)
    again = arrive(dispatcher, 0.3, tokens=500, blocks=[1, 2, 3, 4, 5])
    assert again.placement.new_tokens == 300
    stream(dispatcher, again, 0.4)
    dispatcher.end(again, 0.5)
    assert dispatcher.replicas["a"].cached_tokens(again) == 500


def test_blocks_that_another_prompt_will_fill_outlive_a_cancelled_one():
    dispatcher = fleet(1)
    first, second = (arrive(dispatcher, tokens=400, blocks=blocks) for blocks in ([1, 2, 3, 4], [1, 2, 7, 8]))
    replica = dispatcher.replicas["a"]
    dispatcher.end(first, 0.0)
    assert (replica.cached_tokens(first), replica.cached_tokens(second)) == (200, 400)
    dispatcher.retry(second, 0.0)
    assert second.placement.new_tokens == 400
