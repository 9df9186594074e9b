"""The rule of docs/policies.md, seen through the dispatcher. Each bound is tried from both sides."""

from collections import Counter

import pytest

from gateway.core.gauges import Load
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from tests.core.fleet import arrive, stream, timeline_of
from tests.policies.engines import CHAT, PACE, decoding, price, priced, starting

TTFT_ONLY = Slo(ttft=1.0)


def fate(request):
    placement = request.placement
    return placement.replica or (placement.refusal.reason if placement.refusal else "held")


def goes_to(dispatcher, now=0.0, **fields):
    return fate(arrive(dispatcher, now, **fields))


def run(dispatcher, request, streams=(), tpot=PACE, until=2.0):
    """Tick, with streams that began at 0 gaining a token every `tpot`, until `request` is decided. Returns when."""
    for tick in range(round(request.arrived / 0.02) + 1, round(until / 0.02) + 1):
        for each in streams:
            each.progress.events = 1 + int(tick * 0.02 / tpot)
        if request in dispatcher.tick(tick * 0.02):
            return round(tick * 0.02, 2)
    return None


# A new stream has 39.5 ms in hand, and repays 0.7 x 39.5 ms a token. Stalled for s, it is bad if it ends by token
# n = 2 + (s - 0.0395) / 0.02765, which the first guess at lengths gives a chance of 1 - 65 / (64 + n).
@pytest.mark.parametrize(
    ("streams", "tokens", "expected"), [(1, 2100, "a"), (1, 2130, "held"), (2, 1050, "a"), (2, 1080, "held")]
)
def test_a_prefill_may_do_a_tenth_of_a_request_of_damage(streams, tokens, expected):
    dispatcher = priced()
    for _ in range(streams):
        decoding(dispatcher)
    assert goes_to(dispatcher, tokens=tokens) == expected


def test_a_held_request_goes_once_the_stream_has_banked_enough():
    """At 80 ms it has 9 tokens and 356 ms in hand, so n = 15.2 and the chance is 0.078. At 60 ms it was 0.108."""
    dispatcher = priced()
    running = decoding(dispatcher)
    held = arrive(dispatcher, tokens=5000)
    assert run(dispatcher, held, [running], tpot=0.00999) == 0.08
    assert (fate(held), held.placement.queued) == ("a", 0.08)


def test_a_smaller_request_overtakes_a_held_one():
    dispatcher = priced()
    decoding(dispatcher)
    assert [goes_to(dispatcher, tokens=tokens) for tokens in (2400, 2100)] == ["held", "a"]


def test_only_the_uncached_part_of_a_prompt_stalls_anyone():
    dispatcher = priced()
    decoding(dispatcher, tokens=3000, blocks=range(30))
    assert goes_to(dispatcher, tokens=5000, blocks=range(50)) == "a"


def test_a_held_request_notices_that_its_prefix_has_come():
    dispatcher = priced()
    running = decoding(dispatcher)
    held = arrive(dispatcher, tokens=5000, blocks=range(50))
    dispatcher.replicas["a"].prefixes.add(range(49), 100)
    assert run(dispatcher, held, [running]) == 0.26


@pytest.mark.parametrize(("tokens", "expected"), [(4250, "a"), (4350, "held")])
def test_the_first_token_must_come_within_95_percent_of_the_limit(tokens, expected):
    """Behind 500 ms of prefill, and two steps."""
    dispatcher = priced(slo=TTFT_ONLY)
    starting(dispatcher, now=5.0, tokens=5000)
    assert goes_to(dispatcher, 5.0, tokens=tokens) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(900, "a"), (1000, "held"), (3900, "held"), (4000, "a")])
def test_it_must_keep_pace_there_unless_it_could_not_even_alone(tokens, expected):
    """A step takes 10 ms, and 10 ms more for each 1,000 tokens of context, of which the replica has 3,001."""
    dispatcher = priced(costs={"context": 1e-5}, classes={"lax": ServiceClass(Slo(ttft=9.0))})
    decoding(dispatcher, tokens=3000, service_class="lax")
    assert goes_to(dispatcher, tokens=tokens) == expected


@pytest.mark.parametrize(("backlog", "expected"), [(15_000, "a"), (17_000, "held")])
def test_waiting_may_add_30_points_to_the_chance_of_missing_an_e2e_limit(backlog, expected):
    """An answer of over (2.97 s - first token) / 11 ms misses: a chance of 0.19 at best, and 0.49 after 2.23 s."""
    dispatcher = priced(slo=Slo(e2e=3.0), classes={"free": ServiceClass(Slo())})
    starting(dispatcher, tokens=backlog + 6000, service_class="free")
    assert goes_to(dispatcher) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(499, "a"), (500, "held")])
def test_the_kv_cache_is_filled_to_95_percent(tokens, expected):
    dispatcher = priced(kv_tokens=10_000)
    decoding(dispatcher, tokens=9000)  # and one of output
    assert goes_to(dispatcher, tokens=tokens) == expected


def test_a_request_goes_to_the_replica_with_kv_room_though_it_is_the_slower():
    dispatcher = priced(2, kv_tokens=10_000)
    price(timeline_of(dispatcher, "b").cost, step=0.03)
    decoding(dispatcher, "a", tokens=9000)
    assert [goes_to(dispatcher, tokens=tokens) for tokens in (600, 400)] == ["b", "a"]


def test_kv_room_that_is_freed_goes_to_a_held_request():
    dispatcher = priced(kv_tokens=10_000)
    large, _ = decoding(dispatcher, tokens=9000), decoding(dispatcher)
    held = arrive(dispatcher, tokens=600)
    assert dispatcher.end(large, 0.1) == [held]
    assert fate(held) == "a"


def test_kv_holds_nothing_back_on_an_empty_replica_or_one_of_unknown_size():
    assert goes_to(priced(kv_tokens=1000), tokens=5000) == "a"
    dispatcher = priced(kv_tokens=None)
    decoding(dispatcher, tokens=10**7)
    assert goes_to(dispatcher) == "a"


@pytest.mark.parametrize(("choices", "expected"), [(2, "a"), (3, "held")])
def test_the_engine_must_have_a_slot_for_each_choice(choices, expected):
    dispatcher = priced()
    streams = [decoding(dispatcher) for _ in range(5)]
    for _ in range(2):
        dispatcher.scraped(dispatcher.replicas["a"], Load(running=4, waiting=1), 0.0)
    for request in streams[2:]:
        dispatcher.end(request, 0.0)
    assert goes_to(dispatcher, choices=choices) == expected


@pytest.mark.parametrize(
    ("running", "tokens", "reason"),
    [(9000, 600, "kv_full"), (100, 5000, "no_slack"), (100, 9300, "no_slack"), (100, 20_000, "slo_unreachable")],
)
def test_a_refusal_names_what_stood_in_the_way(running, tokens, reason):
    dispatcher = priced(kv_tokens=10_000, queue_timeout=1.5)
    streams = [decoding(dispatcher, tokens=running)]
    request = arrive(dispatcher, tokens=tokens)
    run(dispatcher, request, streams)
    assert fate(request) == reason


def test_it_is_not_kv_full_while_one_replica_has_the_room():
    dispatcher = priced(2, kv_tokens=10_000, queue_timeout=1.5)
    streams = [decoding(dispatcher, "a", tokens=9000), decoding(dispatcher, "b")]
    request = arrive(dispatcher, tokens=5000)
    run(dispatcher, request, streams)
    assert fate(request) == "no_slack"


@pytest.mark.parametrize(
    ("settings", "after", "expected"),
    [
        ({}, 0.29, "held"),
        ({}, 0.31, "queue_slow"),
        ({"queue_timeout": 9.0}, 0.31, "queue_slow"),
        ({"queue_timeout": 0.5}, 0.14, "held"),
        ({"queue_timeout": 0.5}, 0.16, "queue_slow"),
        ({"shedding": "goodput"}, 0.31, "a"),
    ],
)
def test_size_blind_nothing_overtakes_and_a_slow_queue_refuses_arrivals(settings, after, expected):
    dispatcher = priced(kv_tokens=10_000, **{"shedding": "size-blind", **settings})
    decoding(dispatcher, now=5.0, tokens=9000).progress.events = 100
    head, second = arrive(dispatcher, 5.0, tokens=600), arrive(dispatcher, 5.0 + after, tokens=10)
    assert (fate(head), fate(second)) == ("held", expected)


def test_size_blind_one_that_is_in_the_queue_keeps_its_place():
    dispatcher = priced(kv_tokens=10_000, shedding="size-blind")
    running = decoding(dispatcher, tokens=9000)
    waiting = [arrive(dispatcher, tokens=tokens) for tokens in (600, 10)]
    assert dispatcher.tick(0.5) == []
    assert dispatcher.end(running, 0.6) == waiting
    assert list(map(fate, waiting)) == ["a", "a"]


@pytest.mark.parametrize(
    ("slo", "token", "step", "expected"),
    [
        (CHAT, 0.5e-4, 0.012, "b"),  # 50 ms of 1 s saved, for 2 ms of 49.5
        (CHAT, 0.5e-4, 0.013, "a"),
        (TTFT_ONLY, 0.5e-4, 0.014, "b"),  # of 100 ms
        (TTFT_ONLY, 0.5e-4, 0.016, "a"),
        (Slo(tpot=0.05), 0.5e-4, 0.0102, "b"),  # of 10 s
        (Slo(tpot=0.05), 0.5e-4, 0.0103, "a"),
    ],
)
def test_prefill_and_step_are_weighed_by_their_limits(slo, token, step, expected):
    dispatcher = priced(2, slo=slo)
    price(timeline_of(dispatcher, "b").cost, step=step, token=token)
    assert goes_to(dispatcher, tokens=1000) == expected


@pytest.mark.parametrize(("step", "expected"), [(0.012, "b"), (0.013, "a")])
def test_damage_counts_in_the_score(step, expected):
    """A stall of 100 ms does 0.047 on a. That is worth 2.3 ms a step."""
    dispatcher = priced(2)
    price(timeline_of(dispatcher, "b").cost, step=step)
    decoding(dispatcher, "a")
    assert goes_to(dispatcher, tokens=1000) == expected


@pytest.mark.parametrize(("harmless", "expected"), [("c", "c"), ("d", "a")])
def test_the_damage_of_three_that_qualify_is_compared(harmless, expected):
    dispatcher = priced(4)
    for number, name in enumerate("abcd"):
        price(timeline_of(dispatcher, name).cost, step=0.01 + number * 1e-5)
        if name != harmless:
            decoding(dispatcher, name)
    assert goes_to(dispatcher, tokens=1000) == expected


def test_replicas_that_do_not_qualify_do_not_use_up_the_comparisons():
    dispatcher = priced(5)
    price(timeline_of(dispatcher, "e").cost, step=0.02)
    for name in "abcd":
        decoding(dispatcher, name)
    assert goes_to(dispatcher, tokens=3000) == "e"


def only_one_has_room(replicas, seed):
    """It has the most requests, so lmetric ranks it last."""
    dispatcher = priced(replicas, kv_tokens=10_000, seed=seed)
    *full, roomy = dispatcher.replicas
    for name in full:
        decoding(dispatcher, name, tokens=9400)
    return dispatcher, roomy, [decoding(dispatcher, roomy) for _ in range(2)]


def test_up_to_eight_replicas_are_all_looked_at():
    for seed in range(10):
        dispatcher, roomy, _ = only_one_has_room(8, seed)
        assert goes_to(dispatcher, tokens=200) == roomy


def test_beyond_the_shortlist_four_are_drawn_anew_at_each_try():
    at_once = Counter()
    for seed in range(30):
        dispatcher, roomy, streams = only_one_has_room(12, seed)
        request = arrive(dispatcher, tokens=200)
        at_once[fate(request) == roomy] += 1
        if fate(request) == "held":
            run(dispatcher, request, streams)
        assert fate(request) == roomy
    assert 8 <= at_once[True] <= 22  # 4 of the other 8


@pytest.mark.parametrize("seed", range(8))
def test_the_shortlist_holds_the_four_that_lmetric_prefers(seed):
    """(pending + new) x (requests + 1) is 500 on three that are too slow, 900 on `t`, and 1,000 or more elsewhere."""
    dispatcher = priced(20, seed=seed, kv_tokens=None)
    for name in "abc":
        price(timeline_of(dispatcher, name).cost, step=0.045)
        dispatcher.replicas[name].prefixes.add(range(5), 100)
    for name in "defg":
        starting(dispatcher, name, tokens=450)
        dispatcher.replicas[name].prefixes.add(range(9), 100)
    for name in "hijk":
        decoding(dispatcher, name, tokens=400, blocks=range(4))
    for _ in range(2):
        decoding(dispatcher, "t", tokens=700, blocks=range(7))
    price(timeline_of(dispatcher, "t").cost, step=0.001)
    assert goes_to(dispatcher, tokens=1000, blocks=range(10)) == "t"


@pytest.mark.parametrize(
    ("settings", "fields", "expected"),
    [
        ({"slo": Slo()}, {}, "a"),
        ({"slo": Slo(), "model_slos": {"m": CHAT}}, {}, "held"),
        (
            {"slo": Slo(), "model_slos": {"m": CHAT}, "classes": {"x": ServiceClass(Slo())}},
            {"service_class": "x"},
            "held",
        ),
        ({"slo": Slo(), "classes": {"chat": ServiceClass(CHAT)}}, {}, "held"),
    ],
)
def test_it_holds_requests_only_where_there_is_an_slo_to_protect(settings, fields, expected):
    dispatcher = priced(kv_tokens=10_000, **settings)
    decoding(dispatcher, tokens=9000)
    assert goes_to(dispatcher, tokens=600, **fields) == expected


BATCH = {"batch": ServiceClass(Slo(), priority=1)}


@pytest.mark.parametrize(
    ("costs", "running", "fits", "too_large"),
    [
        ({}, 100, 5750, 5850),  # its first token, after 20 ms more, within 600 ms
        ({"context": 1e-5}, 1000, 950, 1050),  # a step within 30 ms
        ({}, 59_000, 999, 1000),  # 60,000 tokens of KV
    ],
    ids=["ttft", "tpot", "kv"],
)
@pytest.mark.parametrize("higher", [{}, {"slo": Slo(), "model_slos": {"m": CHAT}}, {"slo": Slo(), "top": CHAT}])
def test_a_lower_class_fills_60_percent_of_what_a_higher_one_needs(higher, costs, running, fits, too_large):
    settings = dict(higher)
    classes = BATCH | {"top": ServiceClass(settings.pop("top", Slo()), priority=-1)}
    for tokens, service_class, expected in ((fits, "batch", "a"), (too_large, "batch", "held"), (too_large, None, "a")):
        if service_class or "top" not in higher:
            dispatcher = priced(costs=costs, classes=classes, **settings)
            decoding(dispatcher, tokens=running, service_class="batch")
            assert goes_to(dispatcher, tokens=tokens, service_class=service_class) == expected


@pytest.mark.parametrize(("victim", "expected"), [("low", "a"), (None, "held"), ("high", "held")])
def test_damage_to_a_lower_class_does_not_count(victim, expected):
    dispatcher = priced(classes={"low": ServiceClass(priority=1), "high": ServiceClass(priority=-1)})
    decoding(dispatcher, service_class=victim)
    assert goes_to(dispatcher, tokens=3000) == expected


def test_a_lower_class_never_overtakes_a_held_request():
    dispatcher = priced(classes=BATCH)
    decoding(dispatcher)
    held, batch = arrive(dispatcher, tokens=3000), arrive(dispatcher, tokens=10, service_class="batch")
    assert dispatcher.tick(0.02) == []
    assert (fate(held), fate(batch)) == ("held", "held")


def test_an_idle_fleet_serves_a_late_request_at_once():
    assert goes_to(priced(), tokens=20_000) == "a"


@pytest.mark.parametrize(("made", "sent"), [(100, True), (25, False)])
def test_a_busy_fleet_serves_a_late_request_where_it_does_no_damage(made, sent):
    dispatcher = priced()
    decoding(dispatcher).progress.events = made
    assert (goes_to(dispatcher, 1.0, tokens=20_000) == "a") == sent


def test_nothing_waits_behind_a_late_request():
    dispatcher = priced(shedding="size-blind")
    decoding(dispatcher)
    late = arrive(dispatcher, tokens=20_000)
    assert (late.placement.replica, goes_to(dispatcher)) == (None, "a")


@pytest.mark.parametrize(("replicas", "tokens", "sent"), [(1, 12_000, True), (1, 13_000, False), (2, 13_000, True)])
def test_a_late_request_may_not_block_the_last_free_replica_against_arrivals(replicas, tokens, sent):
    """At two arrivals a second, half a victim is 250 ms of prefill beyond the TTFT limit."""
    dispatcher = priced(replicas, slo=TTFT_ONLY)
    for number in range(8):
        stream(dispatcher, arrive(dispatcher, number / 2), number / 2 + 0.01)
    assert bool(arrive(dispatcher, 4.0, tokens=tokens).placement.replica) == sent


@pytest.mark.parametrize(("at", "sent"), [(10.0, False), (11.5, True)])
def test_late_requests_get_no_busy_replica_for_ten_seconds_after_a_good_one_was_lost(at, sent):
    dispatcher = priced(kv_tokens=100_000, slo=TTFT_ONLY, queue_timeout=1.0)
    large = decoding(dispatcher, tokens=94_500)
    run(dispatcher, arrive(dispatcher, tokens=600))
    dispatcher.end(large, 2.0)
    stream(dispatcher, arrive(dispatcher, 3.0), 3.01)
    assert bool(arrive(dispatcher, at, tokens=11_000).placement.replica) == sent


@pytest.mark.parametrize(("at", "sent"), [(2.9, False), (3.1, True)])
def test_under_pressure_a_replica_that_has_been_idle_for_a_second_takes_a_late_request(at, sent):
    dispatcher = priced(2, slo=TTFT_ONLY, queue_timeout=1.0)
    large = [decoding(dispatcher, name, tokens=94_500) for name in "ab"]
    run(dispatcher, arrive(dispatcher, tokens=600))
    stream(dispatcher, arrive(dispatcher, 1.5, "a"), 1.51)
    dispatcher.end(large[1], 2.0)
    assert arrive(dispatcher, at, tokens=11_000).placement.replica == ("b" if sent else None)


def test_a_retry_that_is_late_is_served_whatever_the_damage():
    dispatcher = priced(2)
    request = arrive(dispatcher, tokens=5000)
    other = "a" if fate(request) == "b" else "b"
    decoding(dispatcher, other, now=0.9)
    dispatcher.retry(request, 0.9)
    assert fate(request) == other
