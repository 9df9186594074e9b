"""Virtual time: a heap of things to do."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count

Action = Callable[[float], object]  # is given the time


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._agenda: list[tuple[float, int, Action]] = []
        self._order = count()  # keeps actions with one time in the order they were set

    def at(self, time: float, action: Action) -> None:
        heappush(self._agenda, (time if time > self.now else self.now, next(self._order), action))

    def advance(self) -> None:
        """Jump to the next action and do it."""
        self.now, _, action = heappop(self._agenda)
        action(self.now)
