from collections import Counter

import pytest

from gateway.core.names import ModelSpec, PoolSpec
from gateway.core.prefix import PrefixHasher
from gateway.core.request import Usage
from gateway.core.slo import Slo
from gateway.live_settings import LiveSettings
from tests.core.fleet import arrive, fleet

SPLIT = {"a": 90, "b": 10}


def pools(weights=SPLIT, overflow=(), provider_cap=None, policy="round-robin", **settings):
    provider = PoolSpec(external=True, apis=frozenset(["chat"]), max_inflight=provider_cap, providers=("p",))
    specs, models = {"a": PoolSpec(), "b": PoolSpec(), "out": provider}, {"m": ModelSpec((), weights, overflow)}
    dispatcher = fleet(2, policy=policy, pools=specs, models=models, **settings)
    for name, replica in dispatcher.replicas.items():
        replica.join(name)
    return dispatcher


def pool_of(dispatcher, **fields):
    request = arrive(dispatcher, **fields)
    dispatcher.end(request, 0.0)
    return request.placement.pool


def say(dispatcher, text):
    turn = dispatcher.sessions.identify(None, PrefixHasher().chain(b"m", text), text, anew=True)
    return pool_of(dispatcher, **turn._asdict())


@pytest.mark.parametrize("prompt", [b"question %d.", b"always the same%.0a"])
def test_a_canary_gets_its_tenth_of_unrelated_requests(prompt):
    dispatcher = pools()
    assert 400 <= Counter(say(dispatcher, prompt % number) for number in range(5000))["b"] <= 600


def test_no_conversation_is_split():
    dispatcher, seen = pools(), [set() for _ in range(300)]
    for turn in range(1, 5):
        for number, places in enumerate(seen):
            places.add(say(dispatcher, b"conversation %d." % number + b" and so on" * 40 * turn))
    assert set(map(frozenset, seen)) == {frozenset("a"), frozenset("b")}


def test_gateways_agree_and_subagents_follow_their_session():
    one, other = pools({"a": 1, "b": 1}), pools({"b": 1, "a": 1}, seed=1)
    for main in map(str, range(50)):
        child, grandchild = {"session": f"{main}/1", "parent": main}, {"session": f"{main}/2", "parent": f"{main}/1"}
        assert pool_of(one, session=main) == pool_of(other, **child) == pool_of(other, **grandchild)


def test_pools_share_no_queue_and_one_that_goes_down_hands_over_those_that_wait():
    dispatcher = pools({"a": 1, "b": 1e-9}, max_inflight=1)
    _, waiting = arrive(dispatcher), arrive(dispatcher)
    assert waiting in dispatcher.waiting
    dispatcher.replicas["a"].usable = False
    assert dispatcher.tick(0.1) == [waiting] and waiting.placement.replica == "b"


def test_weights_laid_over_reach_only_listed_pools():
    settings = LiveSettings(dispatcher := pools({"a": 1, "b": 0}))
    settings.override(None, {"m": {"b": 1, "out": 1e9}}, "a test")
    assert pool_of(dispatcher, api="chat") == "b"
    settings.override(None, {}, "as configured")
    assert pool_of(dispatcher) == "a"


@pytest.mark.parametrize("policy", ["slack", "round-robin"])
def test_overflow_takes_its_pools_in_order_and_each_only_to_its_cap(policy):
    dispatcher = pools({"a": 1}, ("b", "out"), provider_cap=2, max_inflight=1, policy=policy)
    requests = [arrive(dispatcher, api="chat") for _ in range(5)]
    assert [request.placement.replica for request in requests] == ["a", "b", "p", "p", None]
    dispatcher.end(requests[2], 0.1, Usage(1, 1))
    assert dispatcher.tick(0.1) == [requests[4]] and requests[4].placement.replica == "p"


@pytest.mark.parametrize("api", [None, "embeddings"])
def test_what_may_not_leave_does_not_even_when_the_fleet_is_down(api):
    dispatcher = pools({"a": 1, "out": 1e9}, ("out",))
    request = arrive(dispatcher, api=api)
    dispatcher.replicas["a"].usable = False
    assert request.placement.replica == "a" and dispatcher.retry(request, 0.1) == [request]
    assert request.placement.refusal.reason == arrive(dispatcher, api=api).placement.refusal.reason == "no_replica"


def test_a_resumed_stream_stays_in_its_pool():
    dispatcher = pools({"a": 1, "b": 1e-9}, ("out",))
    request = arrive(dispatcher, api="chat")
    dispatcher.replicas["a"].usable = False
    dispatcher.retry(request, 0.1, resumes=True)
    assert request.placement.refusal.reason == "no_replica"


def test_a_request_that_is_sent_back_waits_at_home_until_the_provider_opens():
    dispatcher = pools({"a": 1}, ("out",), max_inflight=1)
    _, request = arrive(dispatcher), arrive(dispatcher, api="chat")
    dispatcher.steering.providers.by_name["p"].failed(0.0, retry_after=5.0)
    assert dispatcher.bounce(request, 0.0) == [] == dispatcher.tick(4.9)
    assert dispatcher.tick(5.0) == [request] and request.placement.replica == "p"


def test_a_reload_that_drops_the_provider_also_keeps_those_that_wait():
    dispatcher = pools({"a": 1}, ("out",), provider_cap=1, max_inflight=1)
    _, outside, waiting = (arrive(dispatcher, api="chat") for _ in range(3))
    dispatcher.configure(pools({"a": 1}, max_inflight=1).settings)
    dispatcher.end(outside, 0.1)
    assert dispatcher.tick(0.1) == [] and waiting in dispatcher.waiting


def test_a_held_request_leaves_in_time_for_the_providers_ttft():
    dispatcher = pools({"a": 1}, ("out",), max_inflight=1, slo=Slo(ttft=1.0))
    arrive(dispatcher)
    for _ in range(60):
        request = arrive(dispatcher, api="chat")
        dispatcher.first_token(request, 0.3)
        dispatcher.end(request, 0.3)
    dispatcher.steering.watch(request)
    assert 0.6 < dispatcher.steering.leaving[request] < 0.7


def test_overflowed_work_is_still_its_homes_demand():
    demands = []
    for overflow in (), ("out",):
        dispatcher = pools({"a": 1}, overflow, max_inflight=1)
        for _ in range(20):
            arrive(dispatcher, api="chat")
        demands.append(dispatcher.predictor.demand(dispatcher.settings, 0.0, "a")["m"])
    assert demands[0] == demands[1] > 0 and dispatcher.queued == 0
