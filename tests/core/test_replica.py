import pytest

from gateway.core.gauges import Load
from gateway.core.request import Usage
from tests.core.fleet import arrive, fleet, job, stream


@pytest.fixture
def dispatcher():
    return fleet(1, policy="round-robin")


@pytest.fixture
def replica(dispatcher):
    return dispatcher.replicas["a"]


def test_it_counts_sequences_and_tokens_still_to_prefill(dispatcher, replica):
    first, second = arrive(dispatcher, tokens=250, blocks=[1, 2, 3], choices=2), arrive(dispatcher, tokens=40)
    same = arrive(dispatcher, tokens=250, blocks=[1, 2, 3])
    assert (replica.sequences, replica.pending, replica.cached_tokens(same)) == (4, 250 + 40 + 1, 250)
    stream(dispatcher, first, 0.0)
    assert replica.pending == 41
    dispatcher.end(first, 0.0)
    dispatcher.end(second, 0.0)
    assert (replica.sequences, replica.pending, replica.inflight) == (1, 1, 1)


def test_gauges_are_corrected_between_scrapes(dispatcher, replica):
    dispatcher.scraped(replica, Load(3, 1, 0.25), 0.0)
    requests, seen = [arrive(dispatcher) for _ in range(2)], []
    assert (replica.waiting, replica.kv_usage) == (3, 0.25)
    dispatcher.scraped(replica, Load(2, 1), 0.0)
    for request in requests:
        dispatcher.end(request, 0.0)
        seen.append((replica.gauges.running, replica.waiting))
    arrive(dispatcher)
    assert [*seen, (replica.gauges.running, replica.waiting)] == [(2, 0), (1, 0), (2, 0)]
    dispatcher.scraped(replica, Load(0, 0), 0.0)
    dispatcher.end(*replica.requests, 0.0)
    assert (replica.gauges.running, replica.kv_usage) == (0, 0)


def test_a_surplus_counts_as_far_as_two_scrapes_agree_and_no_request_of_ours_explains_it(dispatcher, replica):
    def bypassing(running, waiting):
        dispatcher.scraped(replica, Load(running, waiting), 0.0)
        return replica.gauges.bypassing

    assert [bypassing(3, 2), bypassing(9, 0)] == [0, 5]
    dispatcher.end(arrive(dispatcher, choices=4), 0.0)
    assert [bypassing(6, 0), bypassing(6, 0), bypassing(6, 0), bypassing(0, 0)] == [2, 2, 6, 0]


def test_a_scrape_says_nothing_after_ten_seconds(dispatcher, replica):
    arrive(dispatcher)
    dispatcher.scraped(replica, Load(5, 2, 0.5), 1.0)
    dispatcher.tick(11.0)
    assert replica.waiting == 2
    dispatcher.tick(11.3)
    assert (replica.gauges.running, replica.waiting, replica.kv_usage) == (1, 0, 0)


def test_a_restart_empties_its_cache(dispatcher, replica):
    request = arrive(dispatcher, blocks=[1])
    dispatcher.scraped(replica, Load(5, 2), 0.0)
    replica.forget()
    assert (replica.cached_tokens(request), replica.gauges.running, replica.waiting) == (0, 1, 0)
    assert replica.cached_tokens(arrive(dispatcher, blocks=[2])) == 100


@pytest.mark.parametrize(("kv_tokens", "caching", "held"), [(1000, True, 900), (None, True, 450_000), (1000, False, 0)])
def test_prompts_may_fill_90_percent_of_its_cache(dispatcher, replica, kv_tokens, caching, held):
    replica.update(["m"], kv_tokens, None, *([] if caching else [False]))
    assert replica.cached_tokens(arrive(dispatcher, tokens=500_000, blocks=range(5000))) == held


def test_a_whole_response_has_filled_its_blocks_though_no_first_token_was_seen(dispatcher, replica):
    dispatcher.end(arrive(dispatcher, tokens=200, blocks=[1, 2], stream=False), 0.0, Usage(200, 1))
    assert replica.cached_tokens(job(tokens=200, blocks=[1, 2])) == 200


def test_a_cancelled_prompt_keeps_the_longest_part_that_another_shares(dispatcher, replica):
    prompts = ([1, 2, 3, 4, 5], [1, 2, 3, 7], [1, 8], [9, 10, 11, 12, 13], [])
    cancelled, *_ = [arrive(dispatcher, tokens=500, blocks=blocks) for blocks in prompts]
    dispatcher.end(cancelled, 0.0)
    assert [replica.prefixes.match(blocks) for blocks in prompts] == [3, 4, 2, 5, 0]
