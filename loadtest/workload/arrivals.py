"""Arrival processes, and sessions laid out on them."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from msgspec.structs import replace

from loadtest.workload.model import Arrival, subset

PROCESSES = ("poisson", "gamma", "constant", "ramp")


@dataclass(frozen=True)
class Arrivals:
    process: str = "poisson"
    gap_cv: float = 2.0  # gamma: the gaps' deviation over their mean
    ramp_from: float = 0.0  # ramp: the first rate as a share of the last

    @property
    def mean_share(self) -> float:
        """The mean rate as a share of the last."""
        return (1 + self.ramp_from) / 2 if self.process == "ramp" else 1.0

    def times(self, count: int, duration_s: float, rng: random.Random) -> list[float]:
        """The gaps are scaled to fill the window, so every seed offers exactly the rate that was asked for."""
        edges = [0.0, *accumulate(self._gap(rng) for _ in range(count))]
        total = edges.pop() or 1.0
        return [self._when(edge / total) * duration_s for edge in edges]

    def _gap(self, rng: random.Random) -> float:
        if self.process == "constant":
            return 1.0
        return rng.gammavariate(self.gap_cv**-2 if self.process == "gamma" else 1.0, 1.0)

    def _when(self, share: float) -> float:
        """The part of the window by which this share of the requests has arrived."""
        first = self.ramp_from
        if self.process != "ramp" or first == 1:
            return share
        return (math.sqrt(first**2 + (1 - first**2) * share) - first) / (1 - first)


def lay_out(sessions: Sequence[Sequence[Arrival]], starts: Sequence[float], think_s: float) -> list[Arrival]:
    """A later turn's `arrival_s` is only the earliest it can be due: it waits for the answer before it."""
    requests: list[Arrival] = []
    for session, start in zip(sessions, starts, strict=True):
        requests.append(replace(session[0], arrival_s=start, follows=None))
        for turn, request in enumerate(session[1:], 1):
            arrival_s = start + turn * think_s
            requests.append(replace(request, arrival_s=arrival_s, follows=len(requests) - 1, think_s=think_s))
    return subset(requests, sorted(range(len(requests)), key=lambda index: requests[index].arrival_s))
