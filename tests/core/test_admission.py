from collections import Counter

import pytest

from gateway.core.gauges import Load
from gateway.core.request import Usage
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from tests.core.fleet import arrive, fleet


def one_slot(**settings):
    dispatcher = fleet(1, policy="least-inflight", max_inflight=1, **settings)
    return dispatcher, arrive(dispatcher)


def served_in_turn(dispatcher, running):
    order = []
    while decided := dispatcher.end(running, 0.0):
        (running,) = decided
        order.append(running)
    return order


def test_requests_wait_for_a_slot_in_order_of_arrival():
    dispatcher, running = one_slot()
    waiting = [arrive(dispatcher) for _ in range(3)]
    assert not any(request.placement.replica for request in waiting)
    assert served_in_turn(dispatcher, running) == waiting


def test_a_full_queue_refuses_at_once():
    dispatcher, _ = one_slot(max_queue=1)
    assert arrive(dispatcher).placement.refusal is None
    assert arrive(dispatcher).placement.refusal.reason == "queue_full"


def test_queued_bytes_are_bounded():
    dispatcher, _ = one_slot(max_queued_bytes=1000)
    assert [bool(arrive(dispatcher, body_bytes=400).placement.refusal) for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("policy", "settings", "deadline"),
    [
        ("least-inflight", {"slo": Slo()}, 30),
        ("least-inflight", {}, 2),
        ("least-inflight", {"queue_timeout": 5}, 5),
        ("least-inflight", {"shedding": "none"}, 600),
        ("slack", {}, 30),
        ("slack", {"slo": Slo(ttft=45.0)}, 45),
        ("slack", {"queue_timeout": 5}, 5),
        ("slack", {"shedding": "none"}, 600),
        ("slack", {"shedding": "none", "queue_timeout": 5}, 5),
    ],
)
def test_the_longest_wait_goes_by_the_policy_and_the_shedding_unless_set(policy, settings, deadline):
    dispatcher = fleet(1, policy=policy, max_inflight=1, **{"slo": Slo(ttft=2.0), **settings})
    _, waiting = arrive(dispatcher), arrive(dispatcher)
    assert dispatcher.tick(deadline - 0.1) == []
    assert dispatcher.tick(deadline) == [waiting]
    assert (waiting.placement.refusal.reason, waiting.placement.queued) == ("queue_timeout", deadline)


def test_a_request_that_leaves_the_queue_is_never_sent():
    dispatcher, running = one_slot()
    gone, stays = arrive(dispatcher), arrive(dispatcher)
    dispatcher.end(gone, 0.0)
    assert served_in_turn(dispatcher, running) == [stays]


def test_a_lower_class_is_served_last_and_shed_first():
    dispatcher, running = one_slot(max_queue=2, classes={"batch": ServiceClass(priority=1)})
    early, late = (arrive(dispatcher, service_class="batch") for _ in range(2))
    urgent = arrive(dispatcher)
    assert late.placement.refusal.reason == "queue_full"
    assert served_in_turn(dispatcher, running) == [urgent, early]


def test_tenants_take_turns_by_their_shares():
    dispatcher, running = one_slot(shares={"gold": 3})
    for tenant in ("flood", "gold"):
        for _ in range(40):
            arrive(dispatcher, tenant=tenant)
    assert Counter(request.tenant for request in served_in_turn(dispatcher, running)[:40]) == {"flood": 10, "gold": 30}


def test_a_tenant_cannot_fill_the_queue_against_others():
    dispatcher, _ = one_slot(max_queue=10)
    flood = [arrive(dispatcher, tenant="flood") for _ in range(10)]
    quiet = [arrive(dispatcher, tenant="quiet") for _ in range(4)]
    assert not any(request.placement.refusal for request in quiet)
    assert sum(bool(request.placement.refusal) for request in flood) == 4


def test_a_busy_model_does_not_block_another():
    dispatcher, _ = one_slot()
    dispatcher.add_replica("x", ["other"])
    arrive(dispatcher)
    assert arrive(dispatcher, model="other").placement.replica == "x"


def test_a_retry_tries_the_others_first():
    dispatcher = fleet(3, slo=Slo(ttft=1.0))
    request, names = arrive(dispatcher), []
    for now in (5.0, 6.0, 7.0):
        names.append(request.placement.replica)
        assert dispatcher.retry(request, now) == [request]
    assert sorted(names) == ["a", "b", "c"]
    assert request.placement.attempts == 4


def test_without_a_usable_replica_the_refusal_is_prompt():
    dispatcher, _ = one_slot()
    waiting = arrive(dispatcher)
    dispatcher.replicas["a"].usable = False
    assert dispatcher.tick(0.02) == [waiting]
    assert waiting.placement.refusal.reason == arrive(dispatcher, 0.02).placement.refusal.reason == "no_replica"


def test_a_draining_replica_takes_only_what_is_pinned_to_it():
    dispatcher = fleet()
    dispatcher.replicas["a"].draining = True
    assert {arrive(dispatcher).placement.replica for _ in range(5)} == {"b"}
    assert arrive(dispatcher, pinned="a").placement.replica == "a"


def test_easing_in_lowers_preference_not_the_cap():
    dispatcher = fleet(policy="least-inflight", max_inflight=100)
    dispatcher.replicas["a"].eased = 0.0
    assert sum(arrive(dispatcher).placement.replica == "a" for _ in range(100)) < 35
    assert all(arrive(dispatcher).placement.replica for _ in range(100))


def test_a_prompt_goes_where_it_fits():
    dispatcher = fleet()
    dispatcher.replicas["a"].max_model_len = 1000
    assert {arrive(dispatcher, tokens=2000).placement.replica for _ in range(5)} == {"b"}


def test_tokenizing_passes_the_cap():
    dispatcher, _ = one_slot()
    assert arrive(dispatcher, weightless=True).placement.replica


def test_sizes_are_learned_from_usage():
    dispatcher = fleet()
    for _ in range(20):
        dispatcher.end(arrive(dispatcher, parts=[("prose", 750)]), 0.0, Usage(1500, 10))
    assert dispatcher.sizes.estimate("m", [("prose", 500)]) == 1000
    assert dispatcher.sizes.estimate("other", [("prose", 500)]) == 500


def test_load_that_no_gateway_sent_counts_until_scrapes_stop():
    dispatcher = fleet(policy="least-inflight")
    replica = dispatcher.replicas["a"]
    for now, inflight in ((0.0, 0), (0.5, 7)):
        dispatcher.scraped(replica, Load(running=7, waiting=0), now)
        assert replica.inflight == inflight
    arrive(dispatcher, 20.0, pinned="b")
    assert replica.inflight == 0
