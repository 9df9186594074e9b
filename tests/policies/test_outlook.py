"""What one more request would meet on a replica, and do to those already there."""

from math import inf

import pytest
from pytest import approx

from gateway.core.gauges import Load
from gateway.core.request import Placement, Usage
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.track import Track
from tests.core.fleet import job
from tests.policies.engines import CHAT, PACE, decoding, first_guess, priced, starting

NOW = 5.0


def track(slo=CHAT, **fields):
    return Track(job(NOW, placement=Placement(slo=slo), **fields), first_guess())


def look(dispatcher, now=NOW):
    outlook = dispatcher.predictor.outlook(dispatcher.replicas["a"])
    outlook.look(now)
    return outlook


def damage_of(dispatcher, stall, slower, enough=inf, strain=1.0, contended=0.0):
    pressure = Pressure()
    pressure.strain, pressure.contended = strain, contended
    return look(dispatcher).damage(track(), 100, stall, slower, enough, pressure)


def ends_by(tokens, made=1):
    """The first guess at the chance that an answer with `made` tokens has no more than `tokens`."""
    return 1 - (64 + made) / (64 + tokens)


def in_debt(debt, made=1, step=0.01, repay=0.6):
    """The chance that it ends before it has caught up."""
    return ends_by(made + 1 + debt / (repay * (PACE - step)), made)


@pytest.mark.parametrize(
    ("slo", "streamed", "first_limit", "pace", "paced_from"),
    [
        (CHAT, True, 1, PACE, inf),
        (CHAT, False, inf, PACE, NOW + 0.975),
        (Slo(2, 0.05, 9), True, 2, PACE, inf),
        (Slo(2, 0.05, 9), False, 9, inf, inf),
        (Slo(e2e=9), True, 9, inf, inf),
        (Slo(ttft=2, tpot=1), False, inf, 0.99, NOW + 1.95),
        (Slo(ttft=2), False, inf, inf, inf),
        (Slo(tpot=0.05), False, inf, inf, inf),
    ],
)
def test_limits_become_times_to_aim_for(slo, streamed, first_limit, pace, paced_from):
    aims = track(slo, stream=streamed)
    assert (aims.first_limit, aims.pace, aims.paced_from) == approx((first_limit, pace, paced_from))


@pytest.mark.parametrize(
    ("fields", "new", "expected"),
    [
        ({"tokens": 1000}, 400, (0.06, 0.06 + 2 * 0.01, 0.012)),
        ({"tokens": 1000, "choices": 3}, 1000, (0.12, 0.14, 0.014)),
        ({"tokens": 1000, "generates": False}, 1000, (0.12, 0.14, 0.01)),
        ({"tokens": 9000}, 9000, (0.92, 0.92 + 3 * 0.01, 0.02)),  # two steps of prefill
    ],
)
def test_the_stall_the_wait_and_the_step_after(fields, new, expected):
    outlook = look(priced(costs={"context": 1e-6, "decoded": 1e-3, "launch": 0.02}))
    assert outlook.forecast(track(**fields), new, others_held=5) == approx(expected)


@pytest.mark.parametrize(("new", "held", "stall"), [(100, 0, 0.03), (100, 1, 0.04), (100, 9, 0.05), (1000, 2, 0.2)])
def test_one_that_opens_a_prefill_step_asks_room_for_two_more_up_to_four_launches(new, held, stall):
    dispatcher = priced(costs={"launch": 0.02})
    decoding(dispatcher, now=NOW)
    assert look(dispatcher).forecast(track(tokens=new), new, held)[0] == approx(stall)
    starting(dispatcher, now=NOW)
    assert look(dispatcher).forecast(track(tokens=new), new, held)[0] == approx(new * 1e-4)
    assert look(dispatcher, NOW + 0.006).forecast(track(tokens=new), new, held)[0] == approx(stall)


@pytest.mark.parametrize(
    ("usual", "intake", "wait", "least"), [(0.1, 0, 0.1, 0.1), (0.1, 0.2, 0.2, 0.1), (3, 0, 1, 1), (0, 0, 0.01, 0)]
)
def test_delays_count_for_at_most_half_of_the_limit(usual, intake, wait, least):
    dispatcher, request = priced(costs={"launch": 0.02}), track(Slo(ttft=2.0), tokens=1000)
    delays = look(dispatcher, 0.0).timeline.delays
    delays.usual = usual
    delays.add_intake(intake, NOW)
    assert look(dispatcher).forecast(request, 1000, 0)[1] == approx(0.13 + wait)
    assert look(dispatcher).least_wait(request, 1000) == approx(0.13 + least)


def test_a_cost_in_doubt_counts_for_less():
    outlook = look(priced())
    outlook.timeline.cost.sure_prefill, outlook.timeline.cost.sure_step = 0.2, 0.5
    assert outlook.least_wait(track(tokens=1000), 1000) == approx(0.02 + 0.005)


@pytest.mark.parametrize(("running", "usage", "backlog"), [(3, 0.06, 0.4), (0, 0.01, 0.2), (3, 0.0, 0.0512)])
def test_bypassing_requests_that_wait_are_as_long_as_those_that_run(running, usage, backlog):
    dispatcher = priced()
    for _ in range(2):
        dispatcher.scraped(dispatcher.replicas["a"], Load(running, 2, usage), NOW)
    assert look(dispatcher).backlog == approx(backlog)


def test_bypassing_load_stretches_the_forecast():
    outlook = look(priced(costs={"decoded": 1e-3}))
    outlook.timeline.stretch = 2.0
    stall, _, step = outlook.forecast(track(tokens=1000), 1000, 0)
    assert (stall, step) == approx((0.2, 0.012))


@pytest.mark.parametrize(
    ("fields", "first", "risk"),
    [
        ({}, NOW + 0.881, 0.61),  # 100 tokens fit: 1 + 1.099 s / 11 ms
        ({"max_tokens": 100}, NOW + 0.8, 0),
        ({"max_tokens": 200}, NOW + 0.881, 0.61),
        ({}, NOW + 2.0, 1),
        ({"generates": False}, NOW + 2.0, 0),
    ],
)
def test_the_chance_of_missing_an_e2e_limit_is_that_of_a_longer_answer(fields, first, risk):
    expected = 64 / (64 + 1 + (NOW + 1.98 - first) / 0.011) if 0 < risk < 1 else risk
    assert look(priced()).end_risk(track(Slo(e2e=2.0), **fields), first, 0.01) == approx(expected)


@pytest.mark.parametrize(
    ("fields", "made", "stall", "slower", "damage"),
    [
        ({}, 1, 0.039, 0.01, 0),
        ({}, 1, 0.5, 0.01, in_debt(0.51 - PACE)),
        ({}, 1, 0.5, 0.03, in_debt(0.51 - PACE, step=0.03)),
        ({}, 1, 0.5, 0.05, 1),  # it never catches up
        ({"max_tokens": 21}, 1, 0.5, 0.01, 1),  # it needs 21.4
        ({"max_tokens": 22}, 1, 0.5, 0.01, in_debt(0.51 - PACE)),
        ({"max_tokens": 1}, 1, 0.5, 0.01, 0),
        ({}, 11, 0.4, 0.01, 0),
        ({}, 11, 0.5, 0.01, in_debt(0.61 - 11 * PACE, 11)),
        ({}, 2, 0.5, 0.01, in_debt(0.61 - 2 * PACE, 2) - in_debt(0.11 - 2 * PACE, 2, repay=1)),  # behind already
    ],
)
def test_damage_to_a_stream_is_the_chance_that_it_ends_in_debt(fields, made, stall, slower, damage):
    dispatcher = priced()
    decoding(dispatcher, now=NOW - 0.1 * (made > 1), **fields).progress.events = made
    assert damage_of(dispatcher, stall, slower) == approx(damage)


def test_damage_adds_up_over_streams_that_can_still_be_good_until_it_is_enough():
    dispatcher, each = priced(), in_debt(0.51 - PACE)
    streams = [decoding(dispatcher, now=NOW) for _ in range(4)]
    dispatcher.predictor.track(streams[0]).late = True
    dispatcher.predictor.track(streams[3]).paced_from += 9
    assert damage_of(dispatcher, 0.5, 0.01) == approx(2 * each)
    assert damage_of(dispatcher, 0.5, 0.01, each / 2) == approx(each)


def test_streams_repay_less_when_others_wait_for_their_time():
    dispatcher = priced()
    decoding(dispatcher, now=NOW)
    assert damage_of(dispatcher, 0.5, 0.01, contended=1.0) == approx(in_debt(0.51 - PACE, repay=0.15))


def test_recent_answers_tell_how_soon_streams_end():
    dispatcher = priced()
    for _ in range(90):
        dispatcher.end(decoding(dispatcher, choices=2), 0.0, Usage(100, 2 * 15))
    dispatcher.end(starting(dispatcher, generates=False), 0.0, Usage(100, 5))
    decoding(dispatcher, now=NOW)
    longer = 640 / 65 * (1 - in_debt(0.51 - PACE))
    assert damage_of(dispatcher, 0.5, 0.01) == approx(1 - longer / (90 + 640 / 65))


def past_e2e(next_token, step):
    return 65 / (66 + (NOW + 1.98 - next_token) / (1.1 * step))


@pytest.mark.parametrize("streams", [1, 11, 12, 24])
def test_harm_under_an_e2e_limit_counts_less_and_is_sampled(streams):
    dispatcher = priced(slo=Slo(e2e=2.0))
    for _ in range(streams):
        decoding(dispatcher, now=NOW)
    rise = past_e2e(NOW + 0.51, 0.02) - past_e2e(NOW + 0.01, 0.01)
    assert damage_of(dispatcher, 0.5, 0.02) == approx(0.4 * streams * rise)


@pytest.mark.parametrize(
    ("tokens", "age", "stall", "damage"),
    [
        (5000, 0, 0.45, 0),  # it has 975 - 500 - 20 ms to spare
        (5000, 0, 0.46, 1),
        (5000, 0.1, 0.9, 0),  # it has begun, so only the launch of the next step delays it, by half of that step
        (7000, 0.1, 0.50, 0),
        (7000, 0.1, 0.52, 1),
        (9500, 0.1, 0.006, 1),  # its last part is yet to be scheduled
        (1000, 0, 9.0, 0),  # a step holds 819 ms of prefill at most
        (9600, 0, 0.5, 0),  # lost anyway
    ],
)
def test_a_prefill_that_shares_a_step_delays_a_first_token(tokens, age, stall, damage):
    dispatcher = priced(slo=Slo(ttft=1.0))
    starting(dispatcher, now=NOW - age, tokens=tokens)
    assert damage_of(dispatcher, stall, 0.01) == damage


@pytest.mark.parametrize(("stall", "damage"), [(0.25, 0), (0.26, 2)])
def test_prefills_sent_since_have_used_some_of_the_time_to_spare(stall, damage):
    dispatcher = priced(slo=Slo(ttft=1.0))
    for tokens in (5000, 2000):
        starting(dispatcher, now=NOW, tokens=tokens)
    assert damage_of(dispatcher, stall, 0.01) == damage


@pytest.mark.parametrize(("stall", "damage"), [(0.26, 0), (0.27, 1)])
def test_a_request_that_may_be_unread_has_less_to_spare(stall, damage):
    """Its first token is due in 400 + 20 ms, and 300 - 10 - 100 ms more; 875 ms are left."""
    dispatcher = priced(slo=Slo(ttft=1.0))
    starting(dispatcher, now=NOW - 0.1, tokens=5000)
    look(dispatcher, NOW - 0.1).timeline.delays.add_intake(0.3, NOW)
    assert damage_of(dispatcher, stall, 0.01) == damage


@pytest.mark.parametrize(
    ("fields", "age", "stall", "damage"),
    [
        ({}, 0.01, 0.029, 0),
        ({}, 0.01, 0.5, in_debt(0.52 - PACE, step=0.02)),
        ({}, 0.004, 0.5, 0),  # both fit into its step, which ends before its first token
        ({}, 0.004, 0.8, in_debt(0.82 - (0.8192 - 0.1) - PACE, step=0.02)),
        ({"stream": False}, 0.01, 0.8, 0),  # it has banked what is left of its TTFT limit
        ({"stream": False}, 0.01, 1.0, in_debt(0.11 + 1.02 - 0.965 - PACE, step=0.02)),
        ({"service_class": "low"}, 0.01, 0.5, 0),
        ({"service_class": "e2e"}, 0.01, 0.5, 0.4 * (past_e2e(NOW + 0.64, 0.02) - past_e2e(NOW + 0.13, 0.02))),
    ],
)
def test_a_request_that_is_about_to_decode_has_banked_nothing(fields, age, stall, damage):
    dispatcher = priced(classes={"low": ServiceClass(priority=1), "e2e": ServiceClass(Slo(e2e=2.0))})
    starting(dispatcher, now=NOW - age, tokens=1000, **fields)
    assert damage_of(dispatcher, stall, 0.02) == approx(damage)


def test_only_the_rise_in_a_starting_requests_risk_is_damage():
    dispatcher = priced(slo=Slo(tpot=0.05))
    for _ in range(2):
        starting(dispatcher, now=NOW - 0.01, tokens=1000)
    first = in_debt(0.1 + 0.52 - PACE, step=0.02) - in_debt(0.1 + 0.01 - PACE, step=0.02)
    assert damage_of(dispatcher, 0.5, 0.02) == approx(first + in_debt(0.52 - PACE, step=0.02))


def test_a_stream_banks_time_for_each_token_of_a_chunk():
    dispatcher = priced()
    look(dispatcher, 0.0).timeline.tokens_per_chunk = 2.0
    decoding(dispatcher, now=NOW - 0.1).progress.events = 6
    assert damage_of(dispatcher, 0.5, 0.01) == approx(in_debt(0.61 - 11 * PACE, 11))


def test_a_scrape_refreshes_the_outlook():
    dispatcher = priced()
    decoding(dispatcher, now=NOW)
    assert look(dispatcher).kv_used == 101
    for _ in range(2):
        dispatcher.scraped(dispatcher.replicas["a"], Load(5, 0, 0.5), NOW)
    assert look(dispatcher).kv_used == 50_000


def test_bypassing_prompts_wait_besides_ours():
    dispatcher = priced()
    starting(dispatcher, now=NOW, tokens=1000)
    for _ in range(2):
        dispatcher.scraped(dispatcher.replicas["a"], Load(0, 3), NOW)
    assert look(dispatcher).backlog == approx(0.1 + 2 * 0.0256)
