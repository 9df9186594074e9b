"""Where a value falls on a chart, and which values get a tick."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import ceil, floor, log10

from loadtest.report.units import compact, percent

MOST_TICKS = 8


@dataclass(frozen=True)
class Axis:
    label: str
    show: Callable[[float], str] = compact
    log: bool = False
    top: float | None = None  # a linear axis runs from zero to this, or to a round figure above the data
    whole: bool = False  # it has no tick between two whole numbers


def share_axis(label: str, top: float | None = 1.0) -> Axis:
    return Axis(
        label, lambda share: percent(share).replace(".0%", "%") if share >= 0.1 else f"{share * 100:.2g}%", top=top
    )


def millis_axis(label: str) -> Axis:
    return Axis(label, lambda ms: f"{ms:.3g} ms" if ms < 1000 else f"{ms / 1000:.4g} s", log=True)


class Scale:
    """Maps an axis's values onto the pixels from `start` to `end`."""

    def __init__(self, axis: Axis, values: Iterable[float], start: float, end: float) -> None:
        positive = [value for value in values if value > 0] or [1.0]
        self.axis, self.start, self.end = axis, start, end
        if axis.log:
            self.low, self.high, self.ticks = _log_range(min(positive), max(positive))
        else:
            self.ticks = _linear_ticks(axis.top or max(positive))
            self.low, self.high = 0.0, self.ticks[-1]
            self.ticks = [tick for tick in self.ticks if not axis.whole or round(tick, 6) % 1 == 0]

    def __call__(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        share = log10(value / self.low) / log10(self.high / self.low) if self.axis.log else value / self.high
        return round(self.start + share * (self.end - self.start), 1)


def _linear_ticks(top: float) -> list[float]:
    power = 10.0 ** floor(log10(top / (MOST_TICKS - 1)))
    step = next(power * digit for digit in (1, 2, 5, 10) if top / (power * digit) <= MOST_TICKS - 1 + 1e-9)
    return [step * index for index in range(ceil(top / step - 1e-9) + 1)]


def _log_range(least: float, most: float) -> tuple[float, float, list[float]]:
    decades = [10.0**power for power in range(floor(log10(least)) - 1, ceil(log10(most)) + 2)]
    rounds = [decade * digit for decade in decades for digit in (1, 2, 5)]
    low = max(value for value in rounds if value <= least)
    high = min(value for value in rounds if value > most)
    ticks = [value for value in rounds if low <= value <= high]
    if len(ticks) > MOST_TICKS:
        ticks = [value for value in decades if low <= value <= high]
    return low, high, ticks
