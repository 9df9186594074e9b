"""What the dispatcher and `slack` make of a stall of the gateway's own."""

from pytest import approx

from gateway.core.request import Usage
from tests.core.fleet import arrive, fleet, stream, timeline_of
from tests.policies.engines import decoding, has_made, priced, starting


def test_nothing_is_learned_from_it_and_learning_goes_on_after_it():
    dispatcher = priced(kv_tokens=None)
    timeline, witness = timeline_of(dispatcher), decoding(dispatcher)
    ending, waiting = decoding(dispatcher), starting(dispatcher, tokens=5000)
    dispatcher.stalled(0.0, 12.0)
    stream(dispatcher, waiting, 12.0)
    dispatcher.end(ending, 12.001, Usage(100, 5))
    for tenths in range(1, 21):
        for request in witness, waiting:
            has_made(request, 1200 + 10 * tenths, 12 + tenths / 10)
        timeline.advance(12 + tenths / 10)
    assert (timeline.delays.usual, timeline.delays.intake, timeline.tokens_per_chunk) == (0, 0, 1)
    assert dispatcher.predictor.outlook(timeline.replica).missed == 0
    assert timeline.cost.lessons and all(
        seconds / steps == approx(0.01) for steps, *_, seconds in timeline.cost.lessons
    )


def test_a_whole_response_that_was_read_late_teaches_nothing():
    dispatcher = priced(kv_tokens=None)
    request = starting(dispatcher, stream=False)
    dispatcher.stalled(0.1, 12.0)
    dispatcher.end(request, 12.0, Usage(100, 50))
    assert timeline_of(dispatcher).cost.lessons == []


def test_a_peer_is_not_taken_for_dead():
    one, other = fleet(1, seed=1), fleet(1, seed=2)
    arrive(one)
    other.peers.hear(one.report(0.0), 0.0)
    other.stalled(0.5, 12.0)
    other.tick(12.0)
    assert other.replicas["a"].inflight == 1
    other.tick(15.0)
    assert other.replicas["a"].inflight == 0
