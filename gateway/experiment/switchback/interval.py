"""An interval for a mean that holds at every sample size at once, so looking often does not invalidate it."""

from collections.abc import Sequence
from math import fsum, inf, sqrt

import msgspec

CONFIDENCE = 0.95
# The interval is exact for normal values. Far from normal, a short run of equal values passes for certainty.
MIN_PAIRS = 7


class Estimate(msgspec.Struct):
    estimate: float | None = None
    low: float | None = None  # the bounds are None until MIN_PAIRS
    high: float | None = None


def estimate_mean(values: Sequence[float], bound: float = inf) -> Estimate:
    """The confidence sequence of a sequential t-test, whose effect size is mixed over a standard normal.

    With n values of sum S and sum of squares V, (1 - S^2 / ((n + 1) V))^(-n/2) / sqrt(n + 1) is a martingale when
    the mean is zero, whatever the variance. By Ville's inequality it ever reaches 1/alpha with probability at most
    alpha. The interval holds the means for which it is below that now, and that are within `bound` of zero.
    """
    n = len(values)
    if not n:
        return Estimate()
    mean = fsum(values) / n
    if n < MIN_PAIRS:
        return Estimate(mean)
    variance = fsum((value - mean) ** 2 for value in values) / n
    radius = _standard_errors(n) * sqrt(variance / n)
    return Estimate(mean, max(mean - radius, -bound), min(mean + radius, bound))


def _standard_errors(n: float) -> float:
    """The radius of that interval after `n` observations."""
    edge = ((1 - CONFIDENCE) ** 2 / (n + 1)) ** (1 / n)
    return sqrt(n * (n + 1) * (1 - edge) / (edge * (n + 1) - 1))
