"""A burst that one replica cannot start in time: 1,000 tokens take 100 ms, and the limit is 1 s."""

from gateway.core.gauges import Load
from gateway.core.slo import Slo
from tests.core.fleet import arrive
from tests.policies.engines import priced, starting


def fed():
    dispatcher = priced(slo=Slo(ttft=1.0), kv_tokens=None)
    dispatcher.predictor.outlook(dispatcher.replicas["a"]).timeline.budget.tokens = 512
    starting(dispatcher, tokens=3000)
    return dispatcher


def late(dispatcher, requests):
    return [dispatcher.predictor.track(request).late for request in requests]


def test_a_replica_with_enough_prefill_queued_gets_no_more_yet():
    dispatcher = fed()
    request = arrive(dispatcher, tokens=500)
    assert (request.placement.replica, late(dispatcher, [request])) == (None, [False])


def test_it_gets_more_at_once_where_requests_that_bypass_the_gateway_would_go_first():
    dispatcher = fed()
    for running in (3, 3, 1):
        dispatcher.scraped(dispatcher.replicas["a"], Load(running, 0), 0.0)
    assert arrive(dispatcher, tokens=500).placement.replica == "a"


def test_a_whole_response_does_not_overtake_those_that_wait_for_that():
    dispatcher = fed()
    first, _, second = (arrive(dispatcher, tokens=500, stream=stream) for stream in (False, True, False))
    assert (first.placement.replica, second.placement.replica) == ("a", None)


def test_the_largest_gives_way_when_not_all_can_start_in_time():
    dispatcher = fed()
    requests = [arrive(dispatcher, tokens=tokens) for tokens in (1000, 4000, 1000)]
    assert late(dispatcher, requests) == [False] * 3
    requests.append(arrive(dispatcher, tokens=1500))
    assert late(dispatcher, requests) == [False, True, False, False]


def test_a_request_gives_way_only_to_its_own_tenants():
    dispatcher = fed()
    large = arrive(dispatcher, tokens=4000, tenant="quiet")
    flood = [arrive(dispatcher, tokens=1000, tenant="flood") for _ in range(12)]
    assert late(dispatcher, [large]) == [False]
    assert any(late(dispatcher, flood))


def test_a_response_that_no_limit_binds_never_gives_way():
    dispatcher = fed()
    whole = arrive(dispatcher, tokens=4000, stream=False)
    streams = [arrive(dispatcher, tokens=1000) for _ in range(12)]
    assert late(dispatcher, [whole]) == [False]
    assert any(late(dispatcher, streams))
