"""An interval for the difference in attainment between two pools, whose requests are not independent.

Requests are alike within a session and within a burst, so the variance is clustered both ways (Cameron, Gelbach and
Miller, 2011). It goes into the sequential t-test with as many observations as the data are worth.
"""

from collections.abc import Sequence
from math import ceil
from operator import mul

from gateway.experiment.switchback.interval import MIN_PAIRS, Estimate, standard_errors
from gateway.experiment.switchback.ledger import SliceTally

MIN_SLICES = 20  # in fewer, one burst passes for a lasting difference
MOST_BATCHES = 200  # more slices are merged, which bounds the work

Tallies = Sequence[SliceTally]


def estimate_difference(slices: Sequence[Tallies], sessions: Sequence[Tallies]) -> Estimate:
    """The second arm minus the first, from each one's tallies by slice and by group of sessions."""
    first, second = sizes = [sum(tally.offered for tally in arm) for arm in slices]
    if not first or not second:
        return Estimate()
    good = [sum(tally.good for tally in arm) for arm in slices]
    difference, average = good[1] / second - good[0] / first, (sum(good) + 1) / (first + second + 2)
    independent = average * (1 - average) * (1 / first + 1 / second)

    shares = [_batched(_residuals(arm)) for arm in slices]
    by_time, batches = _long_run([b - a for a, b in zip(*shares, strict=True)])
    by_time += _unseen([_long_run(arm)[0] for arm in shares], sizes)
    each = [_variance(_residuals(arm)) for arm in sessions]
    by_session = sum(each) + _unseen(each, sizes)

    observations = min(batches, *map(_effective_count, sessions))
    if observations < MIN_PAIRS or len(slices[0]) < MIN_SLICES:
        return Estimate(difference)
    variance = max(by_time, independent) + max(by_session - independent, 0.0)
    radius = standard_errors(observations) * variance**0.5
    return Estimate(difference, max(difference - radius, -1.0), min(difference + radius, 1.0))


def _residuals(tallies: Tallies) -> list[float]:
    """What each adds to the error of their attainment."""
    offered, good = sum(tally.offered for tally in tallies), sum(tally.good for tally in tallies)
    return [(tally.good - tally.offered * good / offered) / offered for tally in tallies]


def _batched(values: list[float]) -> list[float]:
    size = ceil(len(values) / MOST_BATCHES)
    return [sum(values[start : start + size]) for start in range(0, len(values), size)]


def _variance(residuals: list[float]) -> float:
    return _dot(residuals, residuals)


def _long_run(residuals: list[float]) -> tuple[float, float]:
    """The variance of a series' sum, by Geyer's initial positive sequence, and how many independent values it is."""
    plain = total = _variance(residuals)
    for lag in range(1, len(residuals) - 1, 2):
        pair = sum(_dot(residuals[:-each], residuals[each:]) for each in (lag, lag + 1))
        if pair <= 0:
            break
        total += 2 * pair
    return total, len(residuals) * (plain / total if total else 1.0)


def _unseen(variances: Sequence[float], sizes: Sequence[int]) -> float:
    """A small arm may not yet have met the bursts that the large one shows, so it is taken to be as prone to them."""
    small = int(sizes[1] < sizes[0])
    return max(variances[1 - small] * (sizes[1 - small] / sizes[small] - 1) - variances[small], 0.0)


def _effective_count(groups: Tallies) -> float:
    """Kish's: an arm that a few sessions fill has few observations."""
    sizes = [tally.offered for tally in groups]
    return sum(sizes) ** 2 / _dot(sizes, sizes)


def _dot(first: Sequence[float], second: Sequence[float]) -> float:
    return sum(map(mul, first, second), 0.0)
