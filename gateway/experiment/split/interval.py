"""An interval for the difference in attainment between two pools, whose requests are not independent.

Requests are alike within a session and within a burst, which multiplies the binomial variance by a design effect.
Both pools share one, since a small pool may not yet have met the bursts that a large one shows. The interval holds the
differences that a score test with that variance does not reject, at a boundary that allows for every look.
"""

from collections.abc import Sequence
from math import ceil, log, sqrt
from operator import mul

from gateway.experiment.switchback.interval import CONFIDENCE, MIN_PAIRS, Estimate
from gateway.experiment.switchback.ledger import SliceTally

MIN_SLICES = 20  # in fewer, one burst passes for a lasting difference
MOST_BATCHES = 200  # more slices are merged, which bounds the work
PLANNED_REQUESTS, PLANNED_SLICES = 27_000, 90  # the boundary is tightest once a test has both
PLANNED_SHARE = 0.9  # of the error rate; the rest keeps the interval shrinking ever after
COMMON_MARGIN = 4.0  # bursts that both pools share cancel, but few bursts can seem shared by chance
SKEW = 0.5  # of a burst's weight: one burst moves a small pool further than a normal tail allows

Tallies = Sequence[SliceTally]


def estimate_difference(slices: Sequence[Tallies], sessions: Sequence[Tallies]) -> Estimate:
    """The second arm minus the first, from each one's tallies by slice and by group of sessions."""
    first, second = totals = [_total(arm) for arm in slices]
    if not first.offered or not second.offered:
        return Estimate()
    difference = second.good / second.offered - first.good / first.offered
    if len(slices[0]) < MIN_SLICES or min(map(_effective_count, sessions)) < MIN_PAIRS:
        return Estimate(difference)

    residuals = [_batched(_residuals(arm)) for arm in slices]
    together, batches = _long_run([b / second.offered - a / first.offered for a, b in zip(*residuals, strict=True)])
    if batches < MIN_PAIRS:
        return Estimate(difference)
    each = [_long_run(arm)[0] for arm in residuals]
    by_time = _design_effect(sum(each), totals)
    if COMMON_MARGIN * together < each[0] / first.offered**2 + each[1] / second.offered**2:
        by_time = min(by_time, max(COMMON_MARGIN * together / _binomial(first, second), 1.0))
    by_session = _design_effect(sum(_variance(_residuals(arm)) for arm in sessions), list(map(_total, sessions)))
    effect = by_time + by_session - 1

    progress = min((first.offered + second.offered) / PLANNED_REQUESTS, len(slices[0]) / PLANNED_SLICES)
    low, high = _score_bounds(difference, first, second, boundary(progress) ** 2 * effect)
    skew = SKEW * effect * abs(1 / first.offered - 1 / second.offered)
    return Estimate(difference, max(low - skew, -1.0), min(high + skew, 1.0))


def boundary(progress: float) -> float:
    """The standard errors that a Brownian motion ever strays by with probability 1 - CONFIDENCE at most.

    It is the lower of a line, which is tightest at a `progress` of 1, and Robbins's normal mixture. Each has a share of
    that probability, by Ville's inequality (Howard, Ramdas, McAuliffe and Sekhon, 2021).
    """
    planned, rest = (share * (1 - CONFIDENCE) for share in (PLANNED_SHARE, 1 - PLANNED_SHARE))
    line = sqrt(log(2 / planned) / (2 * progress)) * (1 + progress)
    return min(line, sqrt((1 + 1 / progress) * log((1 + progress) / rest**2)))


def _score_bounds(difference: float, first: SliceTally, second: SliceTally, scale: float) -> tuple[float, float]:
    """The two d for which (difference - d)^2 is `scale` times the binomial variance of arms that are d apart."""
    m, n = first.offered, second.offered
    a = 1 + scale * (n**2 / m + m**2 / n) / (m + n) ** 2
    b = difference + scale * (0.5 - _average(first, second)) * (1 / n - 1 / m)
    c = difference**2 - scale * _binomial(first, second)
    root = sqrt(max(b * b - a * c, 0.0))
    return min((b - root) / a, difference), max((b + root) / a, difference)


def _average(first: SliceTally, second: SliceTally) -> float:
    return (first.good + second.good + 1) / (first.offered + second.offered + 2)


def _binomial(first: SliceTally, second: SliceTally) -> float:
    """The variance of the difference between equal arms of independent requests."""
    average = _average(first, second)
    return average * (1 - average) * (1 / first.offered + 1 / second.offered)


def _design_effect(variance: float, totals: Tallies) -> float:
    """How many times that of independent requests is this variance of the number that are good."""
    independent = sum(total.good * (1 - total.good / total.offered) for total in totals)
    return max(variance / independent, 1.0) if independent else 1.0


def _total(tallies: Tallies) -> SliceTally:
    return SliceTally(sum(tally.offered for tally in tallies), sum(tally.good for tally in tallies))


def _residuals(tallies: Tallies) -> list[float]:
    """The good requests of each, beyond what they all average."""
    total = _total(tallies)
    attainment = total.good / total.offered
    return [tally.good - tally.offered * attainment for tally in tallies]


def _batched(values: list[float]) -> list[float]:
    size = ceil(len(values) / MOST_BATCHES)
    return values if size == 1 else [sum(values[start : start + size]) for start in range(0, len(values), size)]


def _variance(residuals: list[float]) -> float:
    return _dot(residuals, residuals)


def _long_run(residuals: list[float]) -> tuple[float, float]:
    """The variance of a series' sum, by Geyer's initial positive sequence, and how many independent values it is."""
    plain = total = _variance(residuals)
    for lag in range(1, len(residuals) - 1, 2):
        pair = _dot(residuals, residuals[lag:]) + _dot(residuals, residuals[lag + 1 :])
        if pair <= 0:
            break
        total += 2 * pair
    return total, len(residuals) * (plain / total if total else 1.0)


def _effective_count(groups: Tallies) -> float:
    """Kish's: an arm that a few sessions fill has few observations."""
    sizes = [tally.offered for tally in groups]
    return sum(sizes) ** 2 / _dot(sizes, sizes)


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(map(mul, first, second), 0.0)
