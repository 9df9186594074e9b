"""Who won a comparison, if anyone did.

The unit is the repeat, never the request: requests in one run share its luck. The intervals are Student's, on the
differences within a repeat. Their 5% of error is split over every pair of arms, since the leader is picked after the
fact, and over every look that could have ended the comparison, so all of them hold together 95% of the time.
"""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import fmean, stdev

from loadtest.studies.results import Comparison, Difference, Measure, Result, Verdict

ERROR = 0.05
LEAST_GAIN = 0.01  # the twin can be exact enough to prove a gain that is of no use to anyone
SAME_WITHIN = 0.05  # arms known to be this close are not worth more repeats
LIGHT, HEAVY = 0.98, 0.02  # attainment


def judge_arms(arms: Sequence[Sequence[Result]], looks: int = 1, closed_loop: bool = False) -> Comparison:
    """`arms` holds each arm's result in every repeat. Arms with unequal GPU counts are compared per GPU."""
    per_gpu = len({arm[0].gpus for arm in arms}) > 1
    leader, *others = sorted(arms, key=lambda arm: -fmean(_scores(arm, per_gpu)))
    error = ERROR / comb(len(arms), 2) / looks
    differences = [_difference(leader, other, per_gpu, error) for other in others]
    verdict = _verdict(leader, others, differences, closed_loop)
    return Comparison(
        verdict=verdict,
        leader=leader[0].name,
        repeats=len(leader),
        per_gpu=per_gpu,
        measure=measure_of(leader[0]),
        differences=differences,
    )


def measure_of(result: Result) -> Measure:
    """Agents are ranked by their output, since turns can be won by favouring the short ones."""
    return "output_tokens_per_s" if result.agents else "goodput_rps"


def settled(comparison: Comparison) -> bool:
    """Whether more repeats would leave the answer as it is."""
    return comparison.verdict != "no_winner" or all(_clear(each) or _same(each) for each in comparison.differences)


def _verdict(
    leader: Sequence[Result], others: Sequence[Sequence[Result]], differences: Sequence[Difference], closed_loop: bool
) -> Verdict:
    if _attainment(leader) < HEAVY and not leader[0].agents:
        return "too_heavy"
    # An open loop caps goodput at the load offered, so an arm that met all of it has not shown what it can do.
    capped = [other for other in others if _attainment(other) >= LIGHT and not closed_loop]
    if any((other[0].gpus or 0) > (leader[0].gpus or 0) for other in capped):
        return "too_light"
    if all(map(_clear, differences)):
        return "winner"
    if capped:
        return "too_light"
    return "no_winner" if len(leader) > 1 else "one_run"


def _difference(leader: Sequence[Result], other: Sequence[Result], per_gpu: bool, error: float) -> Difference:
    from scipy.special import stdtrit

    theirs = _scores(other, per_gpu)
    gaps = [ours - each for ours, each in zip(_scores(leader, per_gpu), theirs, strict=True)]
    difference = Difference(against=other[0].name, mean=fmean(gaps), base=fmean(theirs))
    if len(gaps) > 1:
        # Counts are whole numbers, so a few repeats can agree exactly by chance. They are never surer than one request.
        one_request = 1 / max(other[0].window_s, 1e-3) / _divisor(other[0], per_gpu)
        if other[0].agents and other[0].turns_per_min:
            one_request *= other[0].output_tokens_per_s / other[0].turns_per_min * 60
        spread = max(stdev(gaps), one_request)
        reach = float(stdtrit(len(gaps) - 1, 1 - error / 2)) * spread / sqrt(len(gaps))
        difference.low, difference.high = difference.mean - reach, difference.mean + reach
    return difference


def _clear(difference: Difference) -> bool:
    return (difference.low or 0.0) > 0 and difference.mean >= LEAST_GAIN * difference.base


def _same(difference: Difference) -> bool:
    return difference.high is not None and difference.high <= SAME_WITHIN * difference.base


def _scores(arm: Sequence[Result], per_gpu: bool) -> list[float]:
    return [getattr(result, measure_of(result)) / _divisor(result, per_gpu) for result in arm]


def _divisor(result: Result, per_gpu: bool) -> float:
    return result.gpus if per_gpu and result.gpus else 1.0


def _attainment(arm: Sequence[Result]) -> float:
    return fmean(result.attainment for result in arm)
