"""Find the highest load that passes, in few measurements."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf, sqrt

MAX_POINTS = 10
TOLERANCE = 0.025


class OutOfRange(Exception):
    """Raised by a measurement to end the search: no further load in that direction would tell anything."""


@dataclass
class Limit:
    """The limit lies between `load` and `failed`."""

    load: float = 0.0  # the highest that passed; 0 if none did
    failed: float = inf  # the lowest that failed; inf if none did
    points: int = 0

    @property
    def bracketed(self) -> bool:
        return self.load > 0 and self.failed < inf


def find_limit(
    margin: Callable[[float], float],
    start: float,
    *,
    guess: float | None = None,
    ceiling: float = inf,
    whole: bool = False,
    max_points: int = MAX_POINTS,
    tolerance: float = TOLERANCE,
) -> Limit:
    """A load passes if `margin(load) >= 0`. `guess` is tried second; `whole` keeps to integers.

    Attainment is flat and then falls off a cliff, so interpolating misleads. The bracket is halved instead, in ratio.
    """
    limit, load = Limit(), min(start, ceiling)
    while limit.points < max_points:
        load = max(round(load), 1) if whole else float(f"{load:.4g}")
        if not limit.load < load < limit.failed:
            break
        try:
            passed = margin(load) >= 0
        except OutOfRange:
            break
        limit.points += 1
        if passed:
            limit.load = load
        else:
            limit.failed = load
        if limit.failed <= limit.load * (1 + tolerance):
            break
        load = min(_next_load(limit, guess or load), ceiling)
    return limit


def _next_load(limit: Limit, guess: float) -> float:
    if limit.bracketed:
        return sqrt(limit.load * limit.failed)
    step = 2 if limit.points <= 2 else 4  # gentle first, since a deep overload takes long to drain
    return max(limit.load * step, guess) if limit.load else min(limit.failed / step, guess)
