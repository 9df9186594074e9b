"""How much later first tokens come than the engine's work explains."""

from bisect import bisect_left, insort
from collections import deque

MEMORY = 5.0  # seconds
SAMPLE = 256
QUANTILE = 0.95


class Delays:
    """`usual` is the median delay: the network, tokenizing. `intake` is what nearly all recent requests stayed under
    while the engine went on decoding without them.

    vLLM's API server reads requests and writes tokens on one event loop. Behind with some hundreds of streams, it
    leaves a request unread for many steps, in spells that a median would miss.
    """

    def __init__(self) -> None:
        self.usual = self.intake = 0.0
        self._recent: deque[tuple[float, float]] = deque()
        self._sorted: list[float] = []

    def add_delay(self, delay: float) -> None:
        self.usual = max(self.usual + (1 if delay > self.usual else -1) * (0.001 + 0.05 * self.usual), 0.0)

    def add_intake(self, intake: float, now: float) -> None:
        self._recent.append((now, intake))
        insort(self._sorted, intake)
        self.expire(now)

    def expire(self, now: float) -> None:
        recent, ranked = self._recent, self._sorted
        while recent and (len(recent) > SAMPLE or now - recent[0][0] > MEMORY):
            del ranked[bisect_left(ranked, recent.popleft()[1])]
        self.intake = ranked[int(QUANTILE * len(ranked))] if ranked else 0.0
