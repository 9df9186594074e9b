"""Replicas whose costs are round numbers that stay put, so that what `slack` should do can be worked by hand.

Unless a test says otherwise a step takes 10 ms, and 1,000 prompt tokens take 100 ms.
"""

from dataclasses import replace

from gateway.core.slo import Slo
from gateway.policies.slack.cost import SETTLED
from gateway.policies.slack.lengths import Lengths
from tests.core.fleet import arrive, fleet, stream, timeline_of

CHAT = Slo(ttft=1.0, tpot=0.05)
PACE = 0.0495  # what slack aims for under that TPOT limit


def price(cost, step=0.01, context=0.0, decoded=0.0, token=1e-4, pairs=0.0, launch=0.0):
    """Its `lessons` become the work and the seconds that it is asked to learn from."""
    cost.weights, cost.launch, cost.observations = [step, context, decoded, token, pairs, launch], launch, SETTLED
    cost.sure_prefill = cost.sure_step = 1.0
    cost.lessons = []
    cost.learn = lambda work, seconds: cost.lessons.append([*work, seconds])
    return cost


def priced(replicas=1, costs=None, **settings):
    dispatcher = fleet(replicas, **{"slo": CHAT, **settings})
    for name in dispatcher.replicas:
        timeline = timeline_of(dispatcher, name)
        timeline.cost = timeline.common = price(timeline.own, **costs or {})
    dispatcher.predictor._lengths["m"] = first_guess()
    return dispatcher


def first_guess():
    """An answer has more than n tokens with a chance of 64 / (64 + n), with no benefit of the doubt."""
    lengths = Lengths()
    lengths._hope = 0.0
    return lengths


def pressure_of(dispatcher, now=0.0):
    pressure = dispatcher._picker(dispatcher.pools[-1])._pressures[0]
    pressure.advance(now, len(dispatcher.replicas))
    return pressure


def pressed(dispatcher, now=0.0):
    """Many requests that could have been good have just been lost."""
    pressure = pressure_of(dispatcher, now)
    for _ in range(50):
        pressure.went_late(lost=True)
    return pressure


def starting(dispatcher, name="a", now=0.0, **fields):
    """Put a request on a replica without asking `slack`."""
    settings = dispatcher.settings
    dispatcher.configure(replace(settings, policy="round-robin"))
    request = arrive(dispatcher, now, name, **fields)
    dispatcher.configure(settings)
    return request


def decoding(dispatcher, name="a", now=0.0, **fields):
    """And give it its first token at once, so it has banked nothing."""
    request = starting(dispatcher, name, now, **fields)
    stream(dispatcher, request, now)
    return request


def has_made(request, events, now):
    request.progress.events, request.progress.last_event = events, now
