from collections import Counter

import pytest

from gateway.core.errors import InputError
from gateway.core.gauges import Load
from gateway.core.slo import Slo
from gateway.policies.loading import BUILT_IN
from tests.core.fleet import arrive, fleet, stream


def occupy(dispatcher, name, count=1, started=True, **fields):
    for _ in range(count):
        request = arrive(dispatcher, pinned=name, **fields)
        if started:
            stream(dispatcher, request, 0.0)


def goes_to(dispatcher, **fields):
    return arrive(dispatcher, **fields).placement.replica


def test_an_unknown_policy_is_named():
    with pytest.raises(InputError, match=r"'fastest'.*round-robin"):
        fleet(policy="fastest")


@pytest.mark.parametrize("policy", BUILT_IN)
def test_ties_do_not_all_go_one_way(policy):
    dispatcher, seen = fleet(3, policy=policy), set()
    for _ in range(40):
        request = arrive(dispatcher)
        seen.add(request.placement.replica)
        dispatcher.end(request, 0.0)
    assert seen == {"a", "b", "c"}


def test_round_robin_takes_turns_for_each_model():
    dispatcher = fleet(2, policy="round-robin")
    for name in "xy":
        dispatcher.add_replica(name, ["other"])
    assert [goes_to(dispatcher, model=model) for model in ["m", "other"] * 3] == list("axbyax")


def test_least_inflight():
    dispatcher = fleet(policy="least-inflight")
    occupy(dispatcher, "a", 3)
    assert [goes_to(dispatcher) for _ in range(3)] == ["b"] * 3


def test_queue_depth_corrects_the_gauges_between_scrapes():
    dispatcher = fleet(policy="queue-depth")
    dispatcher.scraped(dispatcher.replicas["a"], Load(running=5, waiting=4), 0.0)
    dispatcher.scraped(dispatcher.replicas["b"], Load(running=50, waiting=1), 0.0)
    assert [goes_to(dispatcher) for _ in range(4)] == list("bbba")


def test_cache_aware_follows_a_prefix_until_loads_are_uneven():
    dispatcher = fleet(policy="cache-aware")
    occupy(dispatcher, "a", 64, tokens=200, blocks=[1, 2])
    assert [goes_to(dispatcher, tokens=300, blocks=[1, 2, n]) for n in (3, 4)] == ["a", "b"]


def test_cache_aware_ignores_a_small_match():
    dispatcher = fleet(policy="cache-aware")
    occupy(dispatcher, "a", tokens=200, blocks=[1, 2])
    assert goes_to(dispatcher, tokens=1000, blocks=range(1, 11)) == "b"


@pytest.mark.parametrize("policy", ["lmetric", "slack"])
@pytest.mark.parametrize(("streams", "expected"), [(8, "a"), (10, "b")])
def test_lmetric_weighs_new_tokens_by_load(policy, streams, expected):
    dispatcher = fleet(policy=policy)
    occupy(dispatcher, "a", streams, tokens=900, blocks=range(9))
    assert goes_to(dispatcher, tokens=1000, blocks=range(10)) == expected


def test_slack_without_an_slo_spreads_a_burst_that_shares_a_system_prompt():
    dispatcher = fleet(4)
    spread = Counter(goes_to(dispatcher, tokens=4100, blocks=[*range(40), 100 + n]) for n in range(40))
    assert min(spread[name] for name in "abcd") >= 8


@pytest.mark.parametrize(("pending", "expected"), [(20_000, "a"), (2_000_000, "b")])
def test_affinity_load_leaves_a_prefix_only_when_far_behind(pending, expected):
    dispatcher = fleet(policy="affinity-load")
    occupy(dispatcher, "a", tokens=900, blocks=range(9))
    occupy(dispatcher, "a", started=False, tokens=pending)
    assert goes_to(dispatcher, tokens=1000, blocks=range(10)) == expected


def test_kv_cost_counts_tokens_not_requests():
    dispatcher = fleet(policy="kv-cost")
    occupy(dispatcher, "a", 1, tokens=9000)
    occupy(dispatcher, "b", 10, tokens=100)
    assert goes_to(dispatcher) == "b"


def test_a_shared_prefix_takes_kv_room_once():
    dispatcher = fleet(1)
    for n in range(50):
        occupy(dispatcher, "a", tokens=10_100, blocks=[*range(100), 1000 + n])
    assert dispatcher.predictor.kv_used(dispatcher.replicas["a"], 0.0) < 30_000


@pytest.mark.parametrize(("warm", "cold", "expected"), [(210, 140, "a"), (211, 140, "b"), (74, 10, "a"), (75, 10, "b")])
def test_cache_aware_needs_both_a_gap_and_a_ratio_to_leave_a_prefix(warm, cold, expected):
    dispatcher = fleet(policy="cache-aware")
    occupy(dispatcher, "a", warm, blocks=[1])
    occupy(dispatcher, "b", cold)
    assert goes_to(dispatcher, blocks=[1]) == expected


@pytest.mark.parametrize(
    ("policy", "blocks", "expected"),
    [("cache-aware", 29, "b"), ("cache-aware", 31, "a"), ("affinity-load", 79, "b"), ("affinity-load", 81, "a")],
)
def test_the_share_of_a_prompt_that_makes_a_replica_warm(policy, blocks, expected):
    dispatcher = fleet(policy=policy)
    occupy(dispatcher, "a", started=False, tokens=20_000, blocks=range(blocks))
    assert goes_to(dispatcher, tokens=10_000, blocks=range(100)) == expected


@pytest.mark.parametrize(
    ("policy", "pending", "expected"),
    [
        *[("affinity-load", 400, "a"), ("affinity-load", 600, "b")],  # 500 + pending against 1,000
        *[("kv-cost", 240, "a"), ("kv-cost", 260, "b")],  # where what is pending is in the KV cache too
        *[("lmetric", 1, "b")],  # (1 + 500) x 2 against 1,000
    ],
)
def test_pending_prefill_is_set_against_what_the_cache_saves(policy, pending, expected):
    dispatcher = fleet(policy=policy)
    dispatcher.replicas["a"].prefixes.add(range(5), 100)
    occupy(dispatcher, "a", started=False, tokens=pending)
    assert goes_to(dispatcher, tokens=1000, blocks=range(10)) == expected


def test_smetric_stays_with_most_of_a_prompt_and_else_balances():
    dispatcher = fleet(policy="smetric")
    occupy(dispatcher, "a", 50, tokens=200, blocks=[1, 2])
    assert goes_to(dispatcher, tokens=300, blocks=[1, 2, 3]) == "a"
    assert goes_to(dispatcher, tokens=400, blocks=[1, 2, 4, 5]) == "b"


@pytest.mark.parametrize(("samples", "limit", "replica"), [(8, 1.0, "b"), (7, 1.0, "a"), (8, 3.0, "a")])
def test_smetric_leaves_a_history_once_its_learned_rate_says_late(samples, limit, replica):
    dispatcher = fleet(policy="smetric", slo=Slo(ttft=limit))
    for _ in range(samples):  # about 2,000 tokens a second
        stream(dispatcher, arrive(dispatcher, pinned="a", tokens=200), 0.1)
    occupy(dispatcher, "a", started=False, tokens=4000, blocks=[1, 2])
    assert goes_to(dispatcher, tokens=300, blocks=[1, 2, 3]) == replica
