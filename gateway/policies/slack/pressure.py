"""Whether a pool's replicas are wanted by requests that can still be good. If not, late ones may have them."""

from collections import deque
from math import inf

MEMORY = 10.0  # seconds; bursts come in runs
SAMPLE = 8  # few, so that the rate follows a burst
INSTANT = 0.001  # seconds that a burst sent all at once is taken to last


class Pressure:
    def __init__(self) -> None:
        self.lost = -inf  # when a request that could have been good last ran out of time
        self.placed: deque[float] = deque(maxlen=SAMPLE)  # when the last few were sent in time

    def high(self, now: float) -> bool:
        """Some are being lost while others are served. If none is served, the limit is beyond reach anyway."""
        return now - self.lost < MEMORY and bool(self.placed) and now - self.placed[-1] < MEMORY

    def rate(self, now: float) -> float:
        """Requests a second that are sent in time."""
        if not self.placed:
            return 0.0
        return len(self.placed) / max(now - self.placed[0], INSTANT if len(self.placed) == SAMPLE else MEMORY)
