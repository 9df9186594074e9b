"""How long a model's answers run, from the most recent ones."""

from bisect import bisect_left, bisect_right, insort
from collections import deque

KEPT = 1000  # enough to show the longest 1%
PRIOR_WEIGHT = 10  # answers' worth of a long-tailed guess, so that no length is ever impossible
HOPE, KNOWN = 300, 60  # until that many answers have ended, the short ones first, up to this many more count as long
PRIOR_MEDIAN, PRIOR_MEAN = 64, 128  # tokens; short, since short answers are the ones that a stall harms


class Lengths:
    def __init__(self) -> None:
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []
        self._total = 0
        self._hope = float(HOPE)

    def add(self, tokens: int) -> None:
        if len(self._recent) == KEPT:
            oldest = self._recent.popleft()
            del self._sorted[bisect_left(self._sorted, oldest)]
            self._total -= oldest
        self._recent.append(tokens)
        insort(self._sorted, tokens)
        self._total += tokens
        if self._hope:
            self._hope = HOPE * max(1 - len(self._recent) / KNOWN, 0.0) ** 2

    def longer(self, tokens: float) -> float:
        """Proportional to the chance that an answer has more than `tokens`. Use it in ratios."""
        seen = len(self._sorted) - bisect_right(self._sorted, tokens)
        return seen + self._hope + PRIOR_WEIGHT / (1 + tokens / PRIOR_MEDIAN)

    @property
    def mean(self) -> float:
        return (self._total + PRIOR_MEAN) / (len(self._recent) + 1)
