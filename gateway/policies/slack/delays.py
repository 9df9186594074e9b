"""How much later first tokens come than the engine's work explains."""

from bisect import bisect_left, insort
from collections import deque

MEMORY, SAMPLE = 5.0, 256  # seconds and requests: a spell that is over should be forgotten soon
QUANTILE = 0.95  # the share of requests that the allowance covers
STRIDE_S, STRIDE_SHARE = 0.001, 0.05  # the median moves by this much toward each delay, so an outlier moves it little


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
        stride = STRIDE_S + STRIDE_SHARE * self.usual
        self.usual = max(self.usual + (1 if delay > self.usual else -1) * stride, 0.0)

    def add_intake(self, intake: float, now: float) -> None:
        self._recent.append((now, intake))
        insort(self._sorted, intake)
        self.expire(now)

    def allowance(self, now: float) -> float:
        """The larger of the two, as of now."""
        if self._recent:
            self.expire(now)
        return self.intake if self.intake > self.usual else self.usual

    def expire(self, now: float) -> None:
        recent, ranked = self._recent, self._sorted
        while recent and (len(recent) > SAMPLE or now - recent[0][0] > MEMORY):
            del ranked[bisect_left(ranked, recent.popleft()[1])]
        self.intake = ranked[int(QUANTILE * len(ranked))] if ranked else 0.0
