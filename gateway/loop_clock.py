"""Time for which the event loop was listening, and how late it runs.

After a stall of the gateway's own (a stopped process, a throttled container, a long callback) the loop runs its
timers before it reads a socket. So every limit that blames a replica, a peer or a caller is measured on this clock.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from math import inf
from operator import attrgetter
from time import monotonic
from typing import NamedTuple

BEAT = 0.05
STALL = 0.15  # between two beats. A busy loop's turns each count for this much, so that its limits still run out
LONG_STALL = 1.0  # others may give up on the gateway in such a one; what they did is read within as long again
LAG_WINDOW = 60.0  # no shorter than the gap between two scrapes
REMEMBERED = 4096  # stalls


class LoopStall(NamedTuple):
    began: float
    ended: float
    lost: float  # seconds, in this one and all before


_ENDED = attrgetter("ended")


class LoopClock:
    """Until it is started it is an ordinary clock."""

    def __init__(self) -> None:
        self.on_stall: list[Callable[[float, float], None]] = []  # given when it began and ended
        self._woke = -inf  # when the last long stall ended
        self._turned = inf
        self._stalls = deque([LoopStall(-inf, -inf, 0.0)], REMEMBERED)
        self._lags: deque[tuple[float, float]] = deque()  # when and how long, each shorter than the one before
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._beat()

    def stop(self) -> None:
        self._turned = inf
        if self._timer:
            self._timer.cancel()

    def now(self) -> float:
        """`monotonic()`, once all have been told of a stall that has just ended."""
        now = monotonic()
        if now - self._turned > STALL:
            self._note_stall(now)
        return now

    def since(self, then: float) -> float:
        """Seconds of listening since that time."""
        now, stalls = self.now(), self._stalls
        if then >= stalls[-1].ended:
            return now - then
        first = stalls[bisect_right(stalls, then, key=_ENDED)]
        return now - then - (stalls[-1].lost - first.lost) - (first.ended - max(first.began, then))

    def timeout(self, seconds: float) -> "LoopTimeout":
        return LoopTimeout(self, seconds)

    def woke_since(self, then: float) -> bool:
        self.now()
        return self._woke > then

    @property
    def waking(self) -> bool:
        """Whether a connection found closed now may have been closed because the gateway did not use it."""
        return self.now() - self._woke < LONG_STALL

    @property
    def lag(self) -> float:
        """The longest that the loop was late in the last minute."""
        now = self.now()
        return next((lag for when, lag in self._lags if now - when < LAG_WINDOW), 0.0)

    def _beat(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(BEAT, self._beat)
        self._note_turn(self.now())

    def _note_turn(self, now: float) -> None:
        lag, lags, self._turned = max(now - self._turned - BEAT, 0.0), self._lags, now
        while lags and lags[-1][1] <= lag:
            lags.pop()
        lags.append((now, lag))
        while now - lags[0][0] > LAG_WINDOW:
            lags.popleft()

    def _note_stall(self, now: float) -> None:
        last = self._stalls[-1]
        began = max(self._turned, last.ended + STALL)
        self._stalls.append(LoopStall(began, now, last.lost + now - began))
        self._note_turn(now)
        if now - began > LONG_STALL:
            self._woke = now
        for listener in self.on_stall:
            listener(began, now)


class LoopTimeout:
    """`asyncio.timeout`, in seconds of listening."""

    def __init__(self, clock: LoopClock, seconds: float) -> None:
        self._clock, self._seconds, self._limit = clock, seconds, asyncio.timeout(None)

    async def __aenter__(self) -> None:
        await self._limit.__aenter__()
        self._began = monotonic()
        self._timer = asyncio.get_running_loop().call_later(self._seconds, self._check)

    async def __aexit__(self, *error: object) -> None:
        self._timer.cancel()
        del self._timer  # it refers back to this
        await self._limit.__aexit__(*error)  # type: ignore[arg-type]

    def _check(self) -> None:
        left = self._seconds - self._clock.since(self._began)
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(max(left, BEAT), self._check)
        else:
            self._limit.reschedule(-inf)
