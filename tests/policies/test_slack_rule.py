"""The rule of docs/policies.md, seen through the dispatcher. Each bound is tried from both sides."""

from collections import Counter

import pytest

from gateway.core.gauges import Load
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from tests.core.fleet import arrive, timeline_of
from tests.policies.engines import CHAT, PACE, decoding, has_made, pressed, pressure_of, price, priced, starting

TTFT_ONLY = Slo(ttft=1.0)
LOW = {"low": ServiceClass(priority=1)}  # whose streams no prefill is charged for


def fate(request):
    placement = request.placement
    return placement.replica or (placement.refusal.reason if placement.refusal else "held")


def why_late(dispatcher, request):
    track = dispatcher.predictor.track(request)
    return track.late and track.hold.why.reason


def goes_to(dispatcher, now=0.0, **fields):
    return fate(arrive(dispatcher, now, **fields))


def run(dispatcher, request, streams=(), tpot=PACE, until=2.0):
    """Tick, with streams that began at 0 gaining a token every `tpot`, until `request` is decided. Returns when."""
    for tick in range(round(request.arrived / 0.02) + 1, round(until / 0.02) + 1):
        for each in streams:
            has_made(each, 1 + int(tick * 0.02 / tpot), tick * 0.02)
        if request in dispatcher.tick(tick * 0.02):
            return round(tick * 0.02, 2)
    return None


# A new stream has 39.5 ms in hand, and repays 0.6 x 39.5 ms a token. Stalled for s, it is bad if it ends by token
# n = 2 + (s - 0.0395) / 0.0237, which the first guess at lengths gives a chance of 1 - 65 / (64 + n).
# The damage allowed is 0.03 + 0.57 u^3, where u = (s + 0.04) / 0.95 is how much of its time the request needs.
@pytest.mark.parametrize(
    ("streams", "tokens", "expected"),
    [(1, 630, "a"), (1, 660, "held"), (2, 390, "a"), (2, 400, "held"), (1, 7000, "held"), (1, 7200, "a")],
)
def test_a_prefill_may_do_little_damage_and_more_as_its_time_runs_out(streams, tokens, expected):
    dispatcher = priced()
    for _ in range(streams):
        decoding(dispatcher)
    assert goes_to(dispatcher, tokens=tokens) == expected


def test_it_settles_for_a_tenth_at_most_while_others_are_being_lost():
    dispatcher = priced()
    pressed(dispatcher)
    decoding(dispatcher)
    assert goes_to(dispatcher, tokens=7200) == "held"


def test_a_held_request_goes_once_the_streams_have_banked_enough():
    """At 40 ms each has 5 tokens and 197 ms in hand, so n = 6.1 and the damage is 0.06. At 20 ms it was 0.25."""
    dispatcher = priced()
    streams = [decoding(dispatcher) for _ in range(4)]
    held = arrive(dispatcher, tokens=2000)
    assert run(dispatcher, held, streams, tpot=0.00999) == 0.04
    assert (fate(held), held.placement.queued) == ("a", 0.04)


def test_a_smaller_request_overtakes_a_held_one():
    dispatcher = priced()
    decoding(dispatcher)
    assert [goes_to(dispatcher, tokens=tokens) for tokens in (2400, 600)] == ["held", "a"]


def test_only_the_uncached_part_of_a_prompt_stalls_anyone():
    dispatcher = priced()
    decoding(dispatcher, tokens=3000, blocks=range(30))
    assert goes_to(dispatcher, tokens=3500, blocks=range(35)) == "a"


def test_a_held_request_notices_that_its_prefix_has_come():
    dispatcher = priced()
    streams = [decoding(dispatcher) for _ in range(4)]
    held = arrive(dispatcher, tokens=5000, blocks=range(50))
    dispatcher.replicas["a"].prefixes.add(range(49), 100)
    assert run(dispatcher, held, streams) == 0.26


@pytest.mark.parametrize(
    ("losing", "tokens", "expected"),
    [(True, 4150, "a"), (True, 4250, "held"), (False, 6150, "a"), (False, 6250, "held")],
)
def test_the_first_token_is_due_within_115_percent_of_the_limit_or_95_while_others_are_lost(losing, tokens, expected):
    """Behind 500 ms of prefill, and three steps."""
    dispatcher = priced(slo=TTFT_ONLY, classes=LOW)
    if losing:
        pressed(dispatcher, 5.0)
    starting(dispatcher, now=5.0, tokens=5000, service_class="low")
    assert goes_to(dispatcher, 5.0, tokens=tokens) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(900, "a"), (1000, "held"), (3900, "held"), (4000, "a")])
def test_it_must_keep_pace_there_unless_it_could_not_even_alone(tokens, expected):
    """A step takes 10 ms, and 10 ms more for each 1,000 tokens of context, of which the replica has 3,001."""
    dispatcher = priced(costs={"context": 1e-5}, classes={"lax": ServiceClass(Slo(ttft=9.0))})
    decoding(dispatcher, tokens=3000, service_class="lax")
    assert goes_to(dispatcher, tokens=tokens) == expected


@pytest.mark.parametrize(
    ("offered", "missed", "backlog", "expected"),
    [(99, 1, 23_000, "a"), (99, 1, 24_000, "held"), (0, 1, 24_000, "a"), (99, 0, 24_000, "a")],
)
def test_an_e2e_limit_holds_a_request_back_only_in_proven_overload(offered, missed, backlog, expected):
    """An answer of over (2.97 s - first token) / 11 ms misses: a chance of 0.19 at best, and 0.36 more after 2.41 s."""
    dispatcher = priced(slo=Slo(e2e=3.0), classes={"free": ServiceClass(Slo())})
    pressure_of(dispatcher).offered(offered, 3.0)
    dispatcher.predictor.outlook(dispatcher.replicas["a"]).missed = missed
    starting(dispatcher, tokens=backlog, service_class="free")
    assert goes_to(dispatcher) == expected


@pytest.mark.parametrize(("tokens", "expected"), [(499, "a"), (500, "held")])
def test_the_kv_cache_is_filled_to_95_percent(tokens, expected):
    dispatcher = priced(kv_tokens=10_000)
    decoding(dispatcher, tokens=9000)  # and one of output
    assert goes_to(dispatcher, tokens=tokens) == expected


def test_that_margin_gives_way_at_the_last_moment_unless_others_are_being_lost():
    dispatcher = priced(kv_tokens=10_000, slo=TTFT_ONLY)
    streams = [decoding(dispatcher, tokens=9000)]
    request = arrive(dispatcher, tokens=500)
    assert run(dispatcher, request, streams) == pytest.approx(0.82, abs=0.03)  # it needs 140 ms of its 950
    assert (fate(request), request.placement.hold.late) == ("a", False)


def test_a_request_goes_to_the_replica_with_kv_room_though_it_is_the_busier():
    dispatcher = priced(2, kv_tokens=10_000)
    for _ in range(3):
        decoding(dispatcher, "b", now=-1.0, max_tokens=1)
    decoding(dispatcher, "a", tokens=9000)
    assert [goes_to(dispatcher, tokens=tokens) for tokens in (600, 400)] == ["b", "a"]


def test_kv_room_that_is_freed_goes_to_a_held_request():
    dispatcher = priced(kv_tokens=10_000)
    large, small = decoding(dispatcher, tokens=9000), decoding(dispatcher)
    held = arrive(dispatcher, tokens=600)
    has_made(small, 11, 0.1)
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
    streams = [*(decoding(dispatcher) for _ in range(4)), starting(dispatcher)]
    for _ in range(2):
        dispatcher.scraped(dispatcher.replicas["a"], Load(running=4, waiting=1), 0.0)
    for request in streams[2:]:
        dispatcher.end(request, 0.0)
    assert goes_to(dispatcher, choices=choices) == expected


@pytest.mark.parametrize(
    ("running", "tokens", "reason"),
    [(9000, 600, "kv_full"), (100, 5000, "no_slack"), (100, 9300, "no_slack"), (100, 20_000, "slo_unreachable")],
)
def test_a_late_request_knows_what_stood_in_its_way(running, tokens, reason):
    dispatcher = priced(kv_tokens=10_000)
    pressed(dispatcher)
    streams = [decoding(dispatcher, tokens=running)]
    request = arrive(dispatcher, tokens=tokens)
    assert run(dispatcher, request, streams, until=1.2) is None
    assert why_late(dispatcher, request) == reason


def test_it_is_not_kv_full_while_one_replica_has_the_room():
    dispatcher = priced(2, kv_tokens=10_000)
    pressed(dispatcher)
    streams = [decoding(dispatcher, "a", tokens=9000), decoding(dispatcher, "b")]
    request = arrive(dispatcher, tokens=5000)
    assert run(dispatcher, request, streams, until=1.2) is None
    assert why_late(dispatcher, request) == "no_slack"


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
def test_size_blind_nothing_overtakes_and_a_slow_queue_makes_arrivals_late(settings, after, expected):
    dispatcher = priced(kv_tokens=10_000, **{"shedding": "size-blind", **settings})
    has_made(decoding(dispatcher, now=5.0, tokens=9000), 100, 5.0 + after)
    head, second = arrive(dispatcher, 5.0, tokens=600), arrive(dispatcher, 5.0 + after, tokens=10)
    assert (fate(head), why_late(dispatcher, second) or fate(second)) == ("held", expected)


def test_size_blind_one_that_is_in_the_queue_keeps_its_place():
    dispatcher = priced(kv_tokens=10_000, shedding="size-blind")
    running = decoding(dispatcher, tokens=9000)
    waiting = [arrive(dispatcher, tokens=tokens) for tokens in (600, 10)]
    assert dispatcher.tick(0.5) == []
    assert dispatcher.end(running, 0.6) == waiting
    assert list(map(fate, waiting)) == ["a", "a"]


@pytest.mark.parametrize(
    ("slo", "context", "expected"),
    [
        (CHAT, 2000, "b"),  # 50 ms of 1 s saved, for 2 ms of 49.5
        (CHAT, 3000, "a"),
        (TTFT_ONLY, 4000, "b"),  # of 100 ms
        (TTFT_ONLY, 6000, "a"),
        (Slo(tpot=0.05), 200, "b"),  # of 10 s
        (Slo(tpot=0.05), 300, "a"),
    ],
)
def test_prefill_and_step_are_weighed_by_their_limits(slo, context, expected):
    dispatcher = priced(2, {"context": 1e-6}, slo=slo, classes=LOW)
    decoding(dispatcher, "a", tokens=500, service_class="low")
    decoding(dispatcher, "b", tokens=500 + context, blocks=range(5), service_class="low")
    assert goes_to(dispatcher, tokens=1000, blocks=range(10)) == expected


@pytest.mark.parametrize(("context", "expected"), [(1200, "b"), (1600, "a")])
def test_damage_counts_in_the_score(context, expected):
    """A stall of 60 ms does 0.028 on a. That is worth 1.4 ms a step."""
    dispatcher = priced(2, {"context": 1e-6}, classes=LOW)
    decoding(dispatcher, "a")
    decoding(dispatcher, "b", tokens=100 + context, service_class="low")
    assert goes_to(dispatcher, tokens=600) == expected


@pytest.mark.parametrize(("harmless", "expected"), [("c", "c"), ("d", "a")])
def test_the_damage_of_three_that_qualify_is_compared(harmless, expected):
    dispatcher = priced(4, {"context": 1e-6}, classes=LOW)
    for number, name in enumerate("abcd"):
        decoding(dispatcher, name, tokens=100 + 10 * number, service_class="low" if name == harmless else None)
    assert goes_to(dispatcher, tokens=500) == expected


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
    for _ in range(4):
        decoding(dispatcher)
    held, batch = arrive(dispatcher, tokens=3000), arrive(dispatcher, tokens=10, service_class="batch")
    assert dispatcher.tick(0.02) == []
    assert (fate(held), fate(batch)) == ("held", "held")


def test_an_idle_fleet_serves_a_late_request_at_once():
    assert goes_to(priced(), tokens=20_000) == "a"


@pytest.mark.parametrize(("made", "sent"), [(100, True), (25, False)])
def test_a_busy_fleet_serves_a_late_request_where_it_does_no_damage(made, sent):
    dispatcher = priced()
    has_made(decoding(dispatcher), made, 1.0)
    assert (goes_to(dispatcher, 1.0, tokens=20_000) == "a") == sent


def test_nothing_waits_behind_a_late_request():
    dispatcher = priced(shedding="size-blind")
    decoding(dispatcher)
    late = arrive(dispatcher, tokens=20_000)
    assert (late.placement.replica, goes_to(dispatcher)) == (None, "a")


@pytest.mark.parametrize(("arrivals", "expected"), [(0, "b"), (8, "held")])
def test_a_late_request_does_not_block_the_last_free_replica_against_arrivals(arrivals, expected):
    dispatcher = priced(2, slo=TTFT_ONLY)
    for number in range(arrivals):
        dispatcher.end(arrive(dispatcher, number / 2), number / 2)
    starting(dispatcher, "a", 4.0, tokens=30_000)
    assert goes_to(dispatcher, 4.0, tokens=30_000) == expected


@pytest.mark.parametrize(("at", "expected"), [(2.9, "held"), (3.1, "b")])
def test_under_pressure_only_a_replica_that_has_been_idle_for_a_second_takes_a_late_request(at, expected):
    dispatcher = priced(2, slo=TTFT_ONLY)
    decoding(dispatcher, "a")
    dispatcher.end(decoding(dispatcher, "b"), 2.0)
    pressure = pressed(dispatcher, 2.0)
    pressure.offered(99.0, 0.0)
    pressure.sent(0.1)
    assert goes_to(dispatcher, at, tokens=12_000) == expected


def test_a_retry_that_is_late_is_served_whatever_the_damage():
    dispatcher = priced(2)
    request = arrive(dispatcher, tokens=5000)
    other = "a" if fate(request) == "b" else "b"
    decoding(dispatcher, other, now=0.9)
    dispatcher.retry(request, 0.9)
    assert fate(request) == other
