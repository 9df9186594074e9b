import pytest
from pytest import approx

from gateway.core.gauges import Load
from tests.policies.engines import decoding, priced, starting


def engine(streams, unstarted=0, **settings):
    """Each stream holds 100 tokens of KV."""
    dispatcher = priced(**settings)
    for _ in range(streams):
        decoding(dispatcher, tokens=99)
    for _ in range(unstarted):
        starting(dispatcher)
    replica = dispatcher.replicas["a"]

    def scrape(*loads, now=0.0):
        for load in loads:
            dispatcher.scraped(replica, Load(*load), now)

    return dispatcher.predictor.outlook(replica), scrape


def test_a_shared_prefix_is_counted_once_for_as_long_as_it_is_shared():
    dispatcher = priced()
    dispatcher.replicas["a"].prefixes.add(range(9), 100)
    requests = [decoding(dispatcher, tokens=1000, blocks=[*range(9), own]) for own in (10, 11, 12)]
    used = []
    for request in requests:
        used.append(dispatcher.predictor.kv_used(dispatcher.replicas["a"], 0.0))
        dispatcher.end(request, 0.0)
    assert used == [900 + 3 * 101, 900 + 2 * 101, 900 + 101]


def test_kv_beyond_the_tokens_is_put_down_to_each_sequence():
    outlook, scrape = engine(8)
    scrape((8, 0, 0.016))  # 100 more for each, of which 30% is believed at a time
    assert outlook.room.kv_used == approx(800 + 8 * 30)
    scrape((8, 0, 0.016))
    assert outlook.room.kv_used == approx(800 + 8 * 51)
    scrape((8, 0, 0.0))
    outlook.look(0.0)
    assert outlook.kv_used == approx(800 + 9 * 35.7)  # the next request's too


@pytest.mark.parametrize(
    ("streams", "unstarted", "load", "settings"),
    [
        (7, 0, (7, 0, 0.5), {}),
        (8, 1, (9, 0, 0.5), {}),
        (8, 0, (9, 0, 0.5), {}),
        (8, 0, (8, 0), {}),
        (8, 0, (8, 0, 0.5), {"kv_tokens": None}),
    ],
)
def test_but_not_where_something_else_may_explain_it(streams, unstarted, load, settings):
    outlook, scrape = engine(streams, unstarted, **settings)
    scrape(load)
    assert outlook.room.kv_used == 100 * (streams + unstarted)


def test_bypassing_requests_hold_the_kv_that_is_unaccounted_for():
    outlook, scrape = engine(8, unstarted=1)
    outlook.room.state_tokens = 10.0
    scrape((12, 3, 0.5), (12, 3, 0.5))
    assert (outlook.room.kv_used, outlook.room.bypass_waiting) == (approx(50_000), 2)
    scrape((12, 0, 0.0))
    assert (outlook.room.kv_used, outlook.room.bypass_waiting) == (990, 0)


@pytest.mark.parametrize(
    ("unstarted", "loads", "limited"),
    [
        (1, [(4, 1), (4, 1)], True),
        (1, [(1, 1), (1, 1)], True),
        (0, [(4, 1), (4, 1)], False),  # none of its own is seen to wait
        (2, [(4, 2), (4, 2)], True),
        (1, [(4, 1)], False),
        (1, [(4, 1), (4, 0), (4, 1)], False),
        (1, [(0, 1), (0, 1)], False),
        (2, [(4, 1), (4, 1)], False),
    ],
)
def test_an_engine_that_twice_leaves_every_new_request_waiting_is_full(unstarted, loads, limited):
    outlook, scrape = engine(5, unstarted)
    scrape(*loads)
    assert outlook.room.has_slots(1, 0.0) != limited


def test_a_limit_on_sequences_is_doubted_with_time_and_raised_when_it_is_passed():
    outlook, scrape = engine(1, unstarted=1)

    def free(now):
        return sum(outlook.room.has_slots(more, now) for more in range(1, 50))

    scrape((4, 1), (4, 1), now=10.0)  # so three bypass the gateway
    assert [free(now) for now in (10.0, 25.0, 40.0, 70.0)] == [0, 0, 3, 15]
    scrape((9, 0), (2, 0), now=10.0)
    assert free(10.0) == 7


def test_a_shared_prefix_is_counted_once_against_the_gauge_too():
    dispatcher = priced()
    for _ in range(2):
        decoding(dispatcher, tokens=1000, blocks=range(10))
        decoding(dispatcher, tokens=1000, blocks=range(10))
        dispatcher.scraped(dispatcher.replicas["a"], Load(9, 0, 0.5), 0.0)
    assert dispatcher.predictor.kv_used(dispatcher.replicas["a"], 0.0) == 50_000
