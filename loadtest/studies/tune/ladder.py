"""Loads as the rungs of a ladder, so that searches share their runs, and the search for the top one that passes."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import log
from typing import NamedTuple

STEP = 1.01
EVERY_COUNT_TO = 100  # of clients or agents; beyond it one more is less than a step
REACH = 64  # loads are tried up to this many times above and below the first guess


class Bracket(NamedTuple):
    passed: int | None  # the highest rung so far
    failed: int | None
    tried: list[int]
    wanted: int | None  # the next to try; None at the end


@dataclass(frozen=True)
class Ladder:
    counted: bool
    guess: float

    def load(self, rung: int) -> float:
        if not self.counted:
            return float(f"{STEP**rung:.4g}")
        return rung if rung <= EVERY_COUNT_TO else round(EVERY_COUNT_TO * STEP ** (rung - EVERY_COUNT_TO))

    def rung(self, load: float) -> int:
        """The nearest."""
        if not self.counted:
            return round(log(load, STEP))
        if load <= EVERY_COUNT_TO:
            return max(round(load), 1)
        return EVERY_COUNT_TO + round(log(load / EVERY_COUNT_TO, STEP))

    def reaching(self, load: float) -> int:
        """The lowest rung with at least this load."""
        return (rung := self.rung(load)) + (self.load(rung) < load)

    @property
    def lowest(self) -> int:
        return self.rung(self.guess / REACH)

    def bracket(self, passes: Mapping[int, bool], start: int, spread: float) -> Bracket:
        """Ever longer strides from `start`, the first being `spread` of its load, and then halving.

        It reads only the rungs on its own way, so runs that were made ahead of need cannot change the answer.
        """
        lowest, highest = self.lowest, self.rung(self.guess * REACH)
        passed, failed, tried, rung = lowest - 1, highest + 1, [], min(max(start, lowest), highest)
        stride = max(self.rung(self.load(rung) * (1 + spread)) - rung, 1)
        while failed - passed > 1 and rung in passes:
            tried.append(rung)
            passed, failed = (rung, failed) if passes[rung] else (passed, rung)
            if passed < lowest:
                rung = max(failed - stride, lowest)
            else:
                rung = min(passed + stride, highest) if failed > highest else (passed + failed) // 2
            stride *= 2
        wanted = rung if failed - passed > 1 else None
        return Bracket(passed if passed >= lowest else None, failed if failed <= highest else None, tried, wanted)
