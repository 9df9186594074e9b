from itertools import accumulate, product
from random import Random

import pytest

from gateway.config.experiment import ExperimentSpec
from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.experiment.switchback.interval import MIN_PAIRS, estimate_mean
from gateway.experiment.switchback.ledger import Ledger, SliceTally
from gateway.experiment.switchback.results import Results
from gateway.experiment.switchback.tally import Figures, Tally


def make_plan(**spec):
    return ExperimentSpec(**{"arms": "round-robin,slack", "slice": "10s", **spec}).plan()


def results(plan, slices, counts, unfinished=None):
    """`counts(arm, number)` gives a slice's offered and good requests."""
    now = slices * plan.slice_s
    tallies = {number: SliceTally(*counts(plan.arm_of(number), number)) for number in range(slices)}
    return Results(plan, [Ledger(0.0, now, tallies, unfinished or {})], 0.0, now, now)


def excludes_zero(values):
    interval = estimate_mean(values)
    return interval.low is not None and not interval.low <= 0 <= interval.high


def test_each_pair_has_both_arms_in_random_order():
    plan = make_plan()
    pairs = [(plan.arm_of(number), plan.arm_of(number + 1)) for number in range(0, 2000, 2)]
    assert set(pairs) == {(0, 1), (1, 0)}
    assert 440 < pairs.count((0, 1)) < 560
    assert [make_plan(seed=1).arm_of(number) for number in range(0, 2000, 2)] != [first for first, _ in pairs]


def test_the_edges_of_a_slice_are_left_out():
    plan = make_plan(washout="3s", cooldown="1s")
    assert [plan.measured_slice(time) for time in (10, 12.9, 13, 18.9, 19, 20)] == [None, None, 1, 1, None, None]
    assert (plan.window(1), plan.measured_s) == ((13, 19), 6)


def test_an_arm_changes_only_what_it_names():
    arm = make_plan(arms="lmetric:max-inflight=8:max_queue=0,slack").arms[0]
    assert arm.over(Settings(queue_timeout=3.0)) == Settings("lmetric", max_inflight=8, max_queue=0, queue_timeout=3.0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.gauss(0, 1),
        lambda random: random.choice((-1, 1)),
        lambda random: random.choice((-1, 0, 0, 0, 1)) * random.paretovariate(1.5),
    ],
    ids=["normal", "coin", "rare and heavy"],
)
def test_looking_after_every_pair_seldom_finds_a_difference_that_is_not_there(draw):
    random = Random(1)
    runs = [[draw(random) for _ in range(30)] for _ in range(2000)]
    fooled = sum(any(excludes_zero(run[:seen]) for seen in range(len(run) + 1)) for run in runs)
    assert fooled <= 0.06 * len(runs)


def test_no_order_of_the_first_pairs_is_likely_to_fool_it():
    for pairs in range(1, MIN_PAIRS + 3):
        orders = list(product((-1, 1), repeat=pairs))
        fooled = [order for order in orders if any(map(excludes_zero, accumulate([sign] for sign in order)))]
        assert len(fooled) <= 0.05 * len(orders)


def test_a_clear_difference_is_found_within_ten_pairs_and_covered():
    random = Random(2)
    intervals = [estimate_mean([random.gauss(2, 1) for _ in range(10)]) for _ in range(500)]
    assert sum(interval.low > 0 for interval in intervals) > 450
    assert sum(interval.low <= 2 <= interval.high for interval in intervals) > 475


def test_more_requests_in_a_slice_do_not_narrow_the_interval():
    def width(size):
        gain = results(make_plan(), 20, lambda arm, number: (10 * size, (number * 7 % 4) * size)).compare().attainment
        return gain.high - gain.low

    assert width(1) == pytest.approx(width(1000))


def test_the_estimate_is_the_difference_over_all_requests():
    def counts(arm, number):
        return 100 + 7 * number, 40 + 50 * arm + 3 * number

    plan = make_plan()
    totals = [[counts(arm, n) for n in range(16) if plan.arm_of(n) == arm] for arm in (0, 1)]
    first, second = (sum(good for _, good in arm) / sum(offered for offered, _ in arm) for arm in totals)
    comparison = results(plan, 16, counts).compare()
    assert (comparison.attainment.estimate, comparison.winner) == (pytest.approx(second - first), 1)


def test_goodput_can_decide_where_attainment_cannot():
    def closed_loop(arm, number):
        return 2 * (120 - 30 * arm + number % 3,)

    assert results(make_plan(), 16, closed_loop).compare().winner is None
    comparison = results(make_plan(metric="goodput"), 16, closed_loop).compare()
    assert (comparison.winner, comparison.goodput_rps.estimate) == (0, pytest.approx(-5, abs=0.3))


def test_a_pair_waits_for_its_requests_but_not_for_one_endless_stream():
    assert results(make_plan(), 8, lambda *_: (100, 90), unfinished={0: 1, 7: 30}).compare().pairs == 3
    assert results(make_plan(), 8, lambda *_: (0, 0)).compare().attainment.estimate is None


@pytest.mark.parametrize(
    ("counts", "breached"),
    [
        (lambda arm, number: (100, 100 - 50 * arm), 1),
        (lambda arm, number: (100, 30 if arm == 0 and number >= 38 else 100), 0),
        (lambda arm, number: (100, 75 if arm == 0 else 100), 0),
        (lambda arm, number: (10, 6 if number == 39 else 9), None),
    ],
    ids=["always bad", "bad of late", "a little low for long", "chance"],
)
def test_the_guardrail(counts, breached):
    assert results(make_plan(guardrail=0.8), 40, counts).breach() == breached


def test_the_guardrail_does_not_judge_by_the_quick_refusals_alone():
    plan = make_plan(guardrail=0.8)
    assert results(plan, 1, lambda *_: (30, 0), unfinished={0: 300}).breach() is None
    assert results(plan, 1, lambda *_: (30, 0)).breach() == plan.arm_of(0)


def test_percentiles_merge_to_within_one_percent():
    tallies = [Tally(), Tally()]
    for number in range(1, 1001):
        tallies[number % 2].add(Record(arrival_s=0.0, ttft_ms=float(number)), good=number <= 900)
    figures = Figures.of(tallies, 10.0)
    assert (figures.ttft_ms.p50, figures.ttft_ms.p99) == pytest.approx((500, 990), rel=0.01)
    assert (figures.attainment, figures.goodput_rps, figures.tpot_ms.p50) == (0.9, 90, None)
