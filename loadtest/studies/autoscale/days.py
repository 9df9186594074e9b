"""Two day-shaped days from a short workload, with its time uncompressed.

The load at any moment is a number of copies of the workload, each looping from a place of its own, as if they were
that many groups of users. The number follows a cosine from a trough at midnight to a peak at noon, and wanders by a
few percent, so that no two days are alike.
"""

from collections.abc import Iterator
from math import ceil, floor, pi

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from gateway.core.errors import InputError
from loadtest.studies.autoscale.hpa import SYNC_S, Floats, syncs
from loadtest.studies.autoscale.traffic import DAY_S, Traffic, by_period, open_loop, work_of
from loadtest.twin.fleet import ReplicaSpec
from loadtest.workload.model import Arrival, Workload

SPAN_S = 2 * DAY_S
WANDER, WANDER_S = 0.04, 7200.0
MOST_COPIES = 2000
_GOLDEN = (5**0.5 - 1) / 2

Indices = NDArray[np.int64]


class Days:
    def __init__(self, workload: Workload, peak_rps: float, swing: float, seed: int) -> None:
        self._rows = open_loop(workload)
        self._times = np.array([request.arrival_s for request in self._rows])
        self._lap_s = max(workload.duration_s, float(self._times[-1]) + 1e-6)
        peak = peak_rps * self._lap_s / len(self._rows)
        if peak > MOST_COPIES:
            raise InputError(f"--day-peak is over {MOST_COPIES} times the workload's own rate; raise --rate or --speed")
        random = np.random.default_rng(seed)
        knots = np.arange(0, SPAN_S + 1, WANDER_S)
        self._grid = np.arange(0, SPAN_S + 1, 60)
        height = (1 - np.cos(2 * pi * self._grid / DAY_S)) / 2
        wander = np.interp(self._grid, knots, random.normal(1, WANDER, len(knots)))
        self._copies = peak * (1 + (swing - 1) * height) / swing * wander
        self._offsets = random.uniform(0, self._lap_s, ceil(self._copies.max()))

    def traffic(self, replica: ReplicaSpec) -> Traffic:
        periods, each = syncs(SPAN_S), work_of(self._rows, replica)
        requests, work = np.zeros(periods), np.zeros(periods)
        for _, times, positions in self._arrivals(0.0, SPAN_S):
            requests += by_period(times, None, periods)
            work += by_period(times, each[positions % len(each)], periods)
        return Traffic(requests, work / SYNC_S, self._between)

    def _between(self, start: float, end: float) -> list[Arrival]:
        requests = []
        for copy, times, positions in self._arrivals(start, end):
            for time, position in zip(times.tolist(), positions.tolist(), strict=True):
                lap, index = divmod(position, len(self._rows))
                row = self._rows[index]
                # No two laps share a prefix, and a changed first id changes every prefix after it.
                ids = (hash((copy, lap, row.hash_ids[0])), *row.hash_ids[1:]) if row.hash_ids else ()
                requests.append(replace(row, arrival_s=time, hash_ids=ids))
        return sorted(requests, key=lambda request: request.arrival_s)

    def _arrivals(self, start: float, end: float) -> Iterator[tuple[int, Floats, Indices]]:
        """For each copy, the times of its requests and their positions in its endless loop."""
        rows = len(self._rows)
        for copy, offset in enumerate(self._offsets):
            positions = np.arange(self._position(start + offset), self._position(end + offset))
            times = self._times[positions % rows] + positions // rows * self._lap_s - offset
            # The topmost copy is thinned, evenly and the same way each time that it is asked for.
            sent = np.interp(times, self._grid, self._copies) > copy + positions * _GOLDEN % 1
            yield copy, np.maximum(times[sent], start), positions[sent]

    def _position(self, time: float) -> int:
        lap = floor(time / self._lap_s)
        return lap * len(self._rows) + int(np.searchsorted(self._times, time - lap * self._lap_s))
