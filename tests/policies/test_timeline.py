"""An engine followed from the dispatcher's events. Work is listed as the cost model takes it, with its seconds:
steps, context tokens read, tokens decoded, tokens prefilled, attention pairs, prefill steps."""

import pytest
from pytest import approx

from gateway.core.gauges import Load
from gateway.core.request import Usage
from gateway.policies.slack.cost import PRIOR, SETTLED
from tests.core.fleet import fleet, stream, timeline_of
from tests.policies.engines import decoding, has_made, priced, starting


def engine(**costs):
    dispatcher = priced(costs=costs, kv_tokens=None)
    return dispatcher, timeline_of(dispatcher)


def made(dispatcher, request):
    return dispatcher.predictor.decoding(request)[1]


def test_prefills_queue_up_and_those_sent_together_share_a_launch():
    dispatcher, timeline = engine(launch=0.02)
    requests = [starting(dispatcher, now=now, tokens=1000) for now in (5.0, 5.004, 5.010)]
    assert [request.placement.predicted_ttft for request in requests] == approx([0.12, 0.216, 0.33])
    assert timeline.backlog(5.1) == approx(0.24)
    dispatcher.end(requests[1], 5.1)
    assert timeline.backlog(5.1) == approx(0.14)
    stream(dispatcher, requests[0], 5.15)
    assert timeline.backlog(5.2) == approx(0.07)


def test_a_busy_engine_first_ends_the_step_under_way_and_the_one_queued():
    dispatcher, timeline = engine()
    decoding(dispatcher)
    timeline.delays.usual = 0.003
    assert starting(dispatcher, tokens=1000).placement.predicted_ttft == approx(0.1 + 2 * 0.01 + 0.003)


@pytest.mark.parametrize(("now", "left"), [(0.4, 0.6), (0.95, 0.1), (1.1, 0.1), (3.0, 1.0)])
def test_a_prefill_that_is_not_seen_to_end_is_never_taken_for_done(now, left):
    dispatcher, timeline = engine()
    assert timeline.backlog(now) == 0
    starting(dispatcher, tokens=10_000)
    assert timeline.backlog(now) == approx(left)


def test_an_engine_that_fell_idle_starts_afresh():
    dispatcher, timeline = engine()
    dispatcher.end(decoding(dispatcher), 1.0)
    assert (timeline.idle_since, timeline.context, timeline.requests, timeline.sequences) == (1.0, 0, 0, 0)
    assert starting(dispatcher, now=9.0, tokens=1000).placement.predicted_ttft == approx(0.1)
    assert timeline.context == 1000


def test_time_spent_decoding_did_not_go_into_a_prefill():
    dispatcher, timeline = engine()
    running = decoding(dispatcher)
    starting(dispatcher, tokens=10_000)
    running.progress.events += 20
    timeline.advance(0.5)
    assert timeline.backlog(0.5) == approx(1.0 - (0.5 - 0.01 - 0.2))
    running.progress.events += 90
    timeline.advance(0.6)
    assert timeline.backlog(0.6) == approx(1.0)


def test_every_stream_gains_what_the_faster_of_two_witnesses_shows():
    dispatcher, timeline = engine(context=1e-6, decoded=1e-3)
    old = decoding(dispatcher, choices=2)
    old.progress.events = 2 * 11
    middle, new = decoding(dispatcher, now=0.1), decoding(dispatcher, now=0.1, choices=3)
    new.progress.events = 3 * 6
    timeline.advance(0.2)
    assert [made(dispatcher, each) for each in (old, middle, new)] == [16, 6, 6]
    assert timeline.context == 300 + 2 * 16 + 6 + 3 * 6
    assert timeline.step == approx(0.01 + 356e-6 + 6e-3)
    dispatcher.end(old, 0.2)
    assert (timeline.context, timeline.sequences) == (200 + 6 + 3 * 6, 4)


def test_a_first_token_closes_a_window_while_the_costs_are_a_guess():
    dispatcher, timeline = engine()
    timeline.cost.observations = SETTLED - 1
    dispatcher.replicas["a"].prefixes.add(range(4), 100)
    stream(dispatcher, starting(dispatcher, now=5.0, tokens=1000, blocks=range(10)), 5.1)
    assert timeline.cost.lessons == [approx([0, 0, 0, 600, 600 * 700, 1, 0.1])]
    assert timeline.delays.usual == 0


def test_a_window_holds_all_work_of_at_least_300_ms():
    dispatcher, timeline = engine()
    requests = [starting(dispatcher, now=5.0) for _ in range(3)]
    for request, now in zip(requests, (5.1, 5.104, 5.11), strict=True):  # two steps
        stream(dispatcher, request, now)
    for now, events, lessons in ((5.25, 11, 0), (5.35, 21, 1), (5.6, 41, 1), (5.7, 51, 2)):
        for request in requests:
            has_made(request, events, now)
        timeline.advance(now)
        assert len(timeline.cost.lessons) == lessons
    assert timeline.cost.lessons == [
        approx([20, 20 * (300 + 3 * 11), 60, 300, 3 * 100 * 50, 2, 0.35]),
        approx([30, 30 * (300 + 3 * 36), 90, 0, 0, 0, 0.35]),
    ]


def test_a_prompt_that_is_not_prefilled_is_not_read_by_the_steps():
    dispatcher, timeline = engine()
    running, waiting = decoding(dispatcher), starting(dispatcher, tokens=1000)
    running.progress.events = 11
    stream(dispatcher, waiting, 0.4)
    assert timeline.cost.lessons == [approx([10, 10 * 106, 10, 1100, 100 * 50 + 1000 * 500, 2, 0.4])]


@pytest.mark.parametrize(
    ("seen", "now", "lessons"), [(6, 2.9, 0), (6, 3.0, 1), (2, 0.67, 0), (2, 0.68, 1), (0, 0.29, 0), (0, 0.3, 1)]
)
def test_with_another_prefill_under_way_a_window_stays_open_longer(seen, now, lessons):
    dispatcher, timeline = engine()
    timeline.cost.observations = seen
    first, second = starting(dispatcher), starting(dispatcher)
    stream(dispatcher, first, now)
    dispatcher.end(first, 9.0)
    assert len(timeline.cost.lessons) == lessons and second.placement.replica


def test_a_window_with_a_cancelled_prefill_teaches_nothing_but_the_next_does():
    dispatcher, timeline = engine()
    running = decoding(dispatcher)
    dispatcher.end(starting(dispatcher, tokens=5000), 0.4)
    has_made(running, 11, 0.8)
    timeline.advance(0.8)
    assert timeline.cost.lessons == [approx([10, 1060, 10, 0, 0, 0, 0.4])]


def test_a_lesson_reprices_the_prefills_under_way():
    dispatcher, timeline = engine()
    timeline.cost.learn = lambda work, seconds: timeline.cost.weights.__setitem__(3, 2e-4)
    first, _ = starting(dispatcher, tokens=15_000), starting(dispatcher, tokens=1000)
    stream(dispatcher, first, 3.0)
    timeline.advance(3.01)  # once any other first tokens of that step have come
    assert timeline.backlog(3.0) == approx(0.2)


def test_a_response_that_is_not_streamed_is_followed_by_the_cost_model():
    dispatcher, timeline = engine()
    whole = starting(dispatcher, tokens=1000, stream=False)
    timeline.advance(0.09)
    assert (dispatcher.predictor.decoding(whole), dispatcher.replicas["a"].pending) == (None, 1000)
    timeline.advance(0.11)
    assert (dispatcher.predictor.decoding(whole), dispatcher.replicas["a"].pending) == (approx((0.1, 1)), 0)
    starting(dispatcher, now=0.11, tokens=1900, generates=False, stream=False)
    timeline.advance(0.61)  # 200 ms of it stalled
    assert made(dispatcher, whole) == approx(31)
    assert (dispatcher.replicas["a"].pending, whole.placement.predicted_ttft) == (1900, None)


def test_whole_responses_that_the_engine_shows_waiting_are_not_yet_prefilled():
    dispatcher, timeline = engine()
    whole = [starting(dispatcher, tokens=1000, stream=False) for _ in range(3)]
    dispatcher.scraped(dispatcher.replicas["a"], Load(running=1, waiting=2), 0.5)
    assert [dispatcher.predictor.decoding(each) is None for each in whole] == [False, True, True]
    assert (dispatcher.replicas["a"].pending, timeline.backlog(0.5)) == (2000, approx(0.2))


def test_replicas_that_show_no_stream_learn_their_costs_together():
    dispatcher = fleet(2, policy="round-robin")
    dispatcher.end(starting(dispatcher, "a", stream=False), 1.0, Usage(100, 11))
    assert timeline_of(dispatcher, "b").cost.weights == timeline_of(dispatcher, "a").own.weights != list(PRIOR)


def test_a_first_token_shows_that_earlier_whole_responses_are_prefilled():
    dispatcher, _ = engine()
    whole = [starting(dispatcher, tokens=9000, stream=False) for _ in range(2)]
    passed_over, streamed = starting(dispatcher), starting(dispatcher)
    stream(dispatcher, streamed, 0.1)
    assert [dispatcher.predictor.decoding(each) for each in (*whole, passed_over)] == [(0.1, 1), (0.1, 1), None]


def test_with_no_stream_to_watch_a_whole_response_is_the_observation():
    dispatcher, timeline = engine()
    dispatcher.end(starting(dispatcher), 0.0)
    whole = starting(dispatcher, now=5.0, tokens=1000, stream=False, choices=2)
    timeline.advance(5.1001)
    dispatcher.end(whole, 5.6001, Usage(1000, 2 * 21))
    # 50 steps were guessed, with a mean context of 1,000 + 2 x 26; the answer's length says that there were 20.
    assert timeline.cost.lessons == [approx([20, 20 * 1052, 40, 1000, 1000 * 500, 1, 0.6001])]


@pytest.mark.parametrize(("seen", "gap", "lessons"), [(SETTLED, 0.2, 1), (SETTLED, 0.4, 2), (SETTLED - 1, 0.2, 2)])
def test_whole_responses_that_end_together_are_one_observation(seen, gap, lessons):
    dispatcher, timeline = engine()
    timeline.cost.observations = seen
    first, second = (starting(dispatcher, stream=False) for _ in range(2))
    dispatcher.end(first, 1.0, Usage(100, 11))
    dispatcher.end(second, 1.0 + gap, Usage(100, 11))
    assert len(timeline.cost.lessons) == lessons
    assert timeline.cost.lessons[0] == approx([10, 10 * 202, 10 * 2, 200, 2 * 100 * 50, 2, 1.0])


def test_a_chunk_may_hold_several_tokens():
    dispatcher, timeline = engine()
    for now, chunks, tokens, ratio in ((0.0, 11, 31, 30.9 / 10.9), (1.0, 2, 2, 28.81 / 10.81), (2.0, 99, 2, 1)):
        request = decoding(dispatcher, now=now)
        request.progress.events = chunks
        dispatcher.end(request, now + 0.1, Usage(100, tokens))
        assert timeline.tokens_per_chunk == approx(ratio)


def test_tokens_a_chunk_scale_progress_and_work():
    dispatcher, timeline = engine()
    timeline.tokens_per_chunk = 2.0
    running, unread = decoding(dispatcher), starting(dispatcher)
    running.progress.events = 11
    stream(dispatcher, unread, 0.4)
    assert (made(dispatcher, running), timeline.context) == (21, 200 + 22 + 2)
    assert timeline.cost.lessons[0][:3] == [20, 20 * 112, 20]
    assert timeline.delays.intake == approx((10 - 2) * 2 * 0.01)


@pytest.mark.parametrize(("first", "usual"), [(5.09, 0), (5.11, 0.001)])
def test_a_first_token_later_than_predicted_is_a_delay(first, usual):
    dispatcher, timeline = engine()
    stream(dispatcher, starting(dispatcher, now=5.0, tokens=1000), first)
    assert (timeline.delays.usual, timeline.delays.intake) == (usual, 0)


@pytest.mark.parametrize(("first", "late"), [(6.0, False), (6.01, True)])
def test_a_stream_that_missed_its_ttft_is_beyond_harm(first, late):
    dispatcher, _ = engine()
    request = starting(dispatcher, now=5.0)
    stream(dispatcher, request, first)
    assert dispatcher.predictor.track(request).late is late


@pytest.mark.parametrize(
    ("seen", "steps", "seconds", "stretch"),
    [(SETTLED, 19, 0.6, 1.4), (SETTLED, 59, 0.3, 1), (0, 59, 0.3, 0.9), (0, 999, 0.3, 0.82), (SETTLED, 1, 2.0, 4.8)],
)
def test_bypassing_load_stretches_predictions_and_teaches_no_costs(seen, steps, seconds, stretch):
    """A fifth of the way to observed over predicted, which is kept between 1 (0.1 while guessing) and 20."""
    dispatcher, timeline = engine()
    running, replica = decoding(dispatcher), dispatcher.replicas["a"]
    timeline.cost.observations = seen
    for _ in range(2):
        dispatcher.scraped(replica, Load(5, 0), 0.0)
    running.progress.events += steps
    timeline.advance(seconds)
    assert (timeline.step, timeline.cost.lessons) == (approx(0.01 * stretch), [])
    assert starting(dispatcher, now=seconds, tokens=1000).placement.predicted_ttft == approx(0.12 * stretch)
    dispatcher.scraped(replica, Load(1, 0), seconds + 0.1)
    assert timeline.step == 0.01


def test_intake_is_the_steps_past_two_that_ended_since_a_request_was_sent():
    dispatcher, timeline = engine()
    running = decoding(dispatcher)
    has_made(running, 50, 0.5)
    unread = starting(dispatcher, now=0.5)
    running.progress.events = 57
    stream(dispatcher, unread, 0.6)
    assert timeline.delays.intake == approx(0.05)


def test_a_stream_that_has_ended_is_no_witness():
    dispatcher, timeline = engine()
    whole = starting(dispatcher, stream=False)
    dispatcher.end(decoding(dispatcher), 0.0)
    timeline.advance(0.5)
    assert made(dispatcher, whole) == approx(51)


def test_an_idle_replica_stops_seeming_slow_once_the_bypassing_load_has_gone():
    dispatcher = fleet(1)
    timeline = timeline_of(dispatcher)
    timeline.stretch = 12.0
    dispatcher.scraped(dispatcher.replicas["a"], Load(running=0, waiting=0), 1.0)
    assert timeline.stretch == 1
