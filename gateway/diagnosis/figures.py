"""Sums and quantiles over a weighted sample, and how evidence spells them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import TypeVar

from gateway.diagnosis.symptoms import Sampled

Key = TypeVar("Key")


def total(cases: Iterable[Sampled], amount: Callable[[Sampled], float] | None = None) -> float:
    return sum(case.weight * (amount(case) if amount else 1) for case in cases)


def share(cases: list[Sampled], holds: Callable[[Sampled], object]) -> float:
    return total(filter(holds, cases)) / total(cases) if cases else 0.0


def quantile(cases: Iterable[Sampled], value: Callable[[Sampled], float | None], part: float = 0.5) -> float:
    """Over those that have a value; 0 if none has."""
    known = sorted((each, case.weight) for case in cases if (each := value(case)) is not None)
    below = list(accumulate(weight for _, weight in known))
    return known[min(bisect_left(below, part * below[-1]), len(known) - 1)][0] if known else 0.0


def grouped(cases: Iterable[Sampled], key: Callable[[Sampled], Key]) -> dict[Key, list[Sampled]]:
    """The largest group first."""
    groups: dict[Key, list[Sampled]] = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return dict(sorted(groups.items(), key=lambda group: -total(group[1])))


class RunningSum:
    """Of amounts that each fall at a moment."""

    def __init__(self, amounts: Iterable[tuple[float, float]]) -> None:
        ordered = sorted(amounts)
        self._moments = [moment for moment, _ in ordered]
        self._sums = [0.0, *accumulate(amount for _, amount in ordered)]

    def until(self, moment: float) -> float:
        return self._sums[bisect_right(self._moments, moment)]


def span(seconds: float) -> str:
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def part(fraction: float) -> str:
    """Never rounds to all or none."""
    return f"{fraction:.0%}" if fraction in (0, 1) or 0.01 <= fraction <= 0.99 else f"{min(fraction, 0.999):.1%}"
