from random import Random

import numpy as np
import pytest

from gateway.core.record import Record
from gateway.experiment.split.interval import boundary
from gateway.experiment.split.results import SplitResults, count, count_unfinished
from gateway.experiment.switchback.ledger import Ledger
from gateway.experiment.switchback.plan import Arm, Plan, Split

PLAN = Plan("test", (Arm("stable"), Arm("canary")), 10.0, 0.0, 0.0, guardrail=0.8, split=Split("m", (90, 10)))


def serve(ledger, arm, number, good, session=None):
    count(ledger, PLAN, arm, 10.0 * number, Record(arrival_s=0.0, session=session), good)


def results(ledgers, slices, unfinished=()):
    now = 10.0 * slices
    for ledger in ledgers:
        count_unfinished(ledger, PLAN, unfinished, now)
    return SplitResults(PLAN, ledgers, 0.0, now, now)


def looks(outcome, slices=40):
    """`outcome(arm, slice)` gives whether a request is good, and its session."""
    ledger = Ledger(since=0.0)
    for number in range(slices):
        for arm in [0] * 90 + [1] * 10:
            serve(ledger, arm, number, *outcome(arm, number))
        yield results([ledger], number + 1).compare()


def test_it_finds_a_worse_canary_and_the_size_of_the_gap():
    rng = Random(1)
    *_, last = looks(lambda arm, _: (rng.random() < (0.95, 0.75)[arm], None))
    assert last.winner == 0
    assert last.attainment.low < -0.2 < last.attainment.high
    assert last.attainment.estimate == pytest.approx(-0.2, abs=0.04)


def by_session(rng):
    sessions = [[(rng.random() < 0.7, f"{arm}-{n}") for n in range(size)] for arm, size in enumerate((270, 30))]
    return lambda arm, _: rng.choice(sessions[arm])


def in_bursts(rng):
    """Ten like replicas, nine of them stable, each failing for five slices at a time."""
    failing = [[rng.random() < 0.15 for _ in range(8)] for _ in range(10)]
    return lambda arm, number: (not failing[9 if arm else rng.randrange(9)][number // 5], None)


@pytest.mark.parametrize("alike", [by_session, in_bursts])
def test_requests_that_are_alike_seldom_make_a_winner(alike):
    runs = [list(looks(alike(Random(seed)))) for seed in range(20)]
    assert sum(any(look.winner is not None for look in run) for run in runs) <= 2
    assert sum(run[-1].attainment.low is not None for run in runs) >= 15


def test_a_small_canary_is_found_though_its_misses_come_in_bursts():
    *_, last = looks(lambda arm, number: (not arm or number % 10 > 1, None), slices=60)
    assert last.winner == 0
    assert last.attainment.low < -0.2 < last.attainment.high


def test_an_outage_of_both_pools_does_not_hide_a_gap():
    rng = Random(3)
    *_, last = looks(lambda arm, number: (not 10 <= number < 15 and rng.random() < (0.98, 0.8)[arm], None), slices=80)
    assert last.winner == 0


def test_a_random_walk_seldom_crosses_the_boundary_but_not_never():
    steps = np.arange(1, 1001)
    walks = np.random.default_rng(0).standard_normal((4000, len(steps))).cumsum(axis=1)
    limits = np.array([boundary(step / 90) for step in steps]) * np.sqrt(steps)
    assert 0.03 < (abs(walks) > limits).any(axis=1).mean() <= 0.05


def test_a_few_sessions_give_no_interval_however_many_requests():
    *_, last = looks(lambda arm, number: (not arm, f"{arm}-{number % 3}"))
    assert (last.attainment.estimate, last.attainment.low) == (-1.0, None)


def test_quick_refusals_are_not_judged_before_slow_answers_end():
    ledger = Ledger(since=0.0)
    for number in range(30):
        for request in range(100):
            serve(ledger, 0, number, request >= 10)
            if request < 10 or number < 20:
                serve(ledger, 1, number, request >= 10)
    waiting = results([ledger], 30, [(1, 10.0 * number) for number in range(20, 30)] * 90)
    assert (waiting.compare().pairs, waiting.compare().attainment.estimate, waiting.breach()) == (20, 0.0, None)
    endless = results([ledger], 20, [(1, 0.0)]).compare()
    assert endless.pairs == 20
    assert endless.attainment.high == pytest.approx(results([ledger], 20).compare().attainment.high + 1 / 2001)


def test_gateways_add_up_to_one():
    rng, whole, parts = Random(2), Ledger(since=0.0), [Ledger(since=0.0), Ledger(since=0.0)]
    for request in range(3000):
        served = rng.randrange(2), request // 100, rng.random() < 0.9, str(rng.randrange(200))
        serve(whole, *served)
        serve(rng.choice(parts), *served)
    assert results(parts, 30).compare() == results([whole], 30).compare()
    assert results(parts, 30).compare().attainment.low < 0


@pytest.mark.parametrize(("failing", "stopped"), [(0, None), (1, 1)])
def test_the_guardrail_stops_only_the_canary(failing, stopped):
    ledger = Ledger(since=0.0)
    for arm in [0, 1] * 30:
        serve(ledger, arm, 0, arm != failing)
    assert results([ledger], 0.5).breach() == stopped
