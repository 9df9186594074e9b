import pytest

from gateway.core.queue import Queue
from gateway.core.request import Placement
from tests.core.fleet import job


def push(queue, tenant=None, now=0.0, model="m", body_bytes=0, **placement):
    request = job(now, tenant=tenant, model=model, body_bytes=body_bytes, placement=Placement(entered=now, **placement))
    queue.push(request)
    return request


def lanes(backlogs, **shares):
    queue = Queue(shares)
    for now, tenant in enumerate(backlogs):
        push(queue, tenant, now)
    return queue


def order(queue):
    return "".join(request.tenant for request in queue.in_order())


def serve(queue, tenant, count=1, served=True):
    for _ in range(count):
        queue.remove(next(request for request in queue if request.tenant == tenant), served)


def test_the_order_is_priority_then_retries_then_turns_then_arrival():
    queue = lanes("aaabbbbbc", b=2)
    push(queue, "L", priority=1, tried=("x",))
    push(queue, "R", 99, tried=("x",))
    push(queue, "H", 99, priority=-1)
    assert order(queue) == "HR" + "abc" + "b" + "ab" + "b" + "ab" + "L"


def test_only_service_costs_a_turn():
    queue = lanes("aaaabb")
    serve(queue, "a", served=False)
    assert order(queue) == "ababa"
    serve(queue, "a")
    assert order(queue) == "baba"


def test_a_tenant_that_was_away_has_saved_no_turns():
    queue = lanes("aaaaa")
    push(queue, "H", priority=-1)
    push(queue, "L", priority=1)
    serve(queue, "a", 3)
    for _ in range(3):
        push(queue, "b", 9)
    assert order(queue) == "HababbL"


def test_turns_are_kept_while_others_wait_and_forgotten_once_nobody_does():
    queue = lanes("aabbb")
    serve(queue, "a", 2)
    push(queue, "a")
    assert order(queue) == "bbab"
    serve(queue, "a")
    serve(queue, "b", 3, served=False)
    for now, tenant in enumerate("ab"):
        push(queue, tenant, now)
    assert order(queue) == "ab"


@pytest.mark.parametrize(("share", "served", "yields"), [(1, 4, False), (1, 5, True), (2, 4, False), (2, 5, True)])
def test_a_tenant_may_overtake_anothers_held_request_four_times(share, served, yields):
    queue = lanes("bb" + "a" * 20, a=share)
    serve(queue, "b")
    serve(queue, "a", share + served)
    held, overtaking, *_ = queue
    assert (queue.must_yield(overtaking, held), queue.must_yield(held, overtaking)) == (yields, False)


def test_only_a_lower_priority_yields_outright():
    queue = Queue({})
    low, usual, retry = push(queue, priority=1), push(queue), push(queue, tried=("x",))
    assert [queue.must_yield(*pair) for pair in ((low, usual), (usual, low), (usual, retry))] == [True, False, False]


@pytest.mark.parametrize(("backlogs", "shares", "shed"), [("aab", {}, 1), ("aaabb", {"a": 2}, 4), ("baab", {}, 3)])
def test_the_newest_of_the_tenant_furthest_over_its_share_is_shed(backlogs, shares, shed):
    assert lanes(backlogs, **shares).most_expendable()[1].arrived == shed


def test_it_counts_bytes_and_names():
    queue = Queue({})
    first, _, other = push(queue, body_bytes=1), push(queue, body_bytes=20), push(queue, model="n", body_bytes=300)
    assert (queue.bytes, dict(queue.models)) == (321, {"m": 2, "n": 1})
    queue.remove(first)
    queue.remove(other)
    assert (queue.bytes, dict(queue.models), len(queue)) == (20, {"m": 1}, 1)


def test_a_request_expires_by_its_latest_deadline_and_only_while_it_waits():
    queue = Queue({})
    late, gone, again, early, *_ = (push(queue, deadline=deadline) for deadline in (3, 1, 1, 2, 9, 9))
    queue.remove(gone)
    queue.remove(again)
    again.placement.deadline = 5
    queue.push(again)
    assert [list(queue.expired(now)) for now in (1, 3, 5)] == [[], [early, late], [again]]


def test_requests_that_left_are_not_kept_until_their_deadline():
    queue = Queue({})
    stays = push(queue, deadline=1)
    for _ in range(50):
        queue.remove(push(queue, deadline=9))
    assert len(queue._deadlines) <= 2 and list(queue.expired(1)) == [stays]
