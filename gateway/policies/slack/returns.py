"""How long an idle session is worth its room in the cache, from when others like it came back."""

from bisect import bisect_right
from collections import OrderedDict
from math import inf

SAMPLE = 256  # departures
SPACING = 0.25  # seconds between those sampled in busy traffic, so that they span a minute or more
FEW = 32  # until there are this many, every one is taken
LIKELY = 0.6  # the chance of a return, before its room could have been filled anew, that is worth waiting for
STICKY = 1.3  # times as long once sessions are kept, so that the rule does not come and go
DOUBT = 1  # sessions' worth of never returning, so that two quick returns prove nothing
OWN = 8  # returns
REFRESH = 1.0  # seconds
GAIN = 0.1  # the time to fill a cache follows the last ten departures or so


class Returns:
    def __init__(self) -> None:
        self.ttl = 0.0  # seconds of idleness for which a session stays resident
        self._left: OrderedDict[str, float] = OrderedDict()  # when those left that are still away
        self._gaps: OrderedDict[float, float] = OrderedDict()  # by when they left, how long the others stayed away
        self._refill = self._borrowed = 0.0
        self._sampled = self._fitted = -inf

    def left(self, session: str, refill: float, sure: bool, now: float) -> None:
        """`refill` is the seconds that it takes to compute a cache full of such sessions.

        While every turn hits, little shows what a prefill costs, so a figure that is not `sure` changes nothing.
        """
        self._refill += (refill - self._refill) * (GAIN * sure if self._refill else 1.0)
        if now - self._sampled >= SPACING or len(self._left) + len(self._gaps) < FEW:
            self._left.pop(session, None)
            self._left[session] = self._sampled = now
            if len(self._left) + len(self._gaps) > SAMPLE:
                oldest_gap = next(iter(self._gaps), inf)
                (self._gaps if oldest_gap < next(iter(self._left.values())) else self._left).popitem(last=False)
        self._fit(now)

    def begin_from(self, other: "Returns") -> None:
        """Later turns are taken to come back as first ones did, until a few of their own have."""
        if len(self._gaps) < OWN:
            self._borrowed = other.ttl
            self.ttl = max(self.ttl, other.ttl)

    def back(self, session: str, now: float) -> None:
        if (since := self._left.pop(session, None)) is not None:
            while since in self._gaps:
                since += 1e-6
            self._gaps[since] = now - since
            self._fit(now)

    def _fit(self, now: float) -> None:
        """By Kaplan and Meier's estimate, in which one that is still away counts for as long as it has been."""
        if (now - self._fitted < REFRESH and len(self._left) + len(self._gaps) > FEW) or not self._gaps:
            self.ttl *= bool(self._gaps) or len(self._left) < FEW
            return
        self._fitted = now
        seen = sorted([(gap, True) for gap in self._gaps.values()] + [(now - at, False) for at in self._left.values()])
        ages, away = [0.0], [1.0]
        for place, (age, returned) in enumerate(seen):
            if returned:
                ages.append(age)
                away.append(away[-1] * (1 - 1 / (len(seen) - place + DOUBT)))
        horizon = self._refill * (STICKY if self.ttl else 1.0)
        for age, share in zip(ages, away, strict=True):
            self.ttl = max(age, self._borrowed if len(self._gaps) < OWN and len(self._left) < FEW else 0.0)
            if away[bisect_right(ages, age + horizon) - 1] > (1 - LIKELY) * share:
                return
