import random

import pytest
from scipy import stats

from loadtest.studies.compare import TWIN_LOOKS
from loadtest.studies.results import Result
from loadtest.studies.verdict import judge_arms, settled


def arm(name, goodputs, offered=200.0, gpus=None):
    return [Result(name=name, goodput_rps=g, attainment=g / offered, window_s=60.0, gpus=gpus) for g in goodputs]


def test_two_arms_get_the_paired_t_interval():
    ours, theirs = [100, 120, 90, 110], [92, 109, 84, 99]
    comparison = judge_arms([arm("b", theirs), arm("a", ours)])
    [difference] = comparison.differences
    assert (comparison.verdict, comparison.leader, difference.against) == ("winner", "a", "b")
    assert (difference.low, difference.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval())


@pytest.mark.parametrize(
    ("verdict", "arms"),
    [
        ("no_winner", [arm("a", [100, 104, 98]), arm("b", [101, 99, 97])]),
        ("no_winner", [arm("a", [100.5] * 3), arm("b", [100] * 3)]),
        ("no_winner", [arm("a", [100, 104, 98]), arm("b", [101, 99, 97]), arm("c", [10, 11, 10])]),
        ("no_winner", [arm("a", [11 / 60] * 3, 0.3), arm("b", [10 / 60] * 3, 0.3)]),
        ("too_light", [arm("a", [200] * 3), arm("b", [199, 200, 198])]),
        ("too_light", [arm("a", [200] * 3), arm("b", [200] * 3), arm("c", [50] * 3)]),
        ("too_light", [arm("a", [150] * 3, gpus=1), arm("b", [200] * 3, gpus=2)]),
        ("too_heavy", [arm("a", [1] * 3), arm("b", [0] * 3)]),
        ("one_run", [arm("a", [150]), arm("b", [50])]),
        ("winner", [arm("a", [100] * 3, gpus=1), arm("b", [170] * 3, gpus=2)]),
    ],
)
def test_verdicts(verdict, arms):
    comparison = judge_arms(arms)
    assert (comparison.verdict, comparison.leader) == (verdict, "a")


def test_a_closed_loop_is_never_too_light():
    assert judge_arms([arm("a", [200] * 3), arm("b", [200] * 3)], closed_loop=True).verdict == "no_winner"


@pytest.mark.parametrize("count", [2, 4])
def test_intervals_stay_honest_over_many_arms_and_looks(count):
    rng, trials, wrong = random.Random(1), 300, 0
    for _ in range(trials):
        arms = [arm(str(index), [rng.gauss(100, 8) for _ in range(TWIN_LOOKS[-1])]) for index in range(count)]
        for look in TWIN_LOOKS:
            comparison = judge_arms([each[:look] for each in arms], len(TWIN_LOOKS))
            if any(difference.low > 0 for difference in comparison.differences):
                wrong += 1
                break
            if settled(comparison):
                break
    assert wrong / trials <= 0.08
