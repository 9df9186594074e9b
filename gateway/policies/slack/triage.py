"""When the requests that wait cannot all start in time, the fewest are lost if the largest gives way.

This is Moore and Hodgson's rule for the number of late jobs. A tenant's requests give way only to its own.
"""

from collections import defaultdict
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.track import Track

REACH = 0.4  # of its time left, the share that the work before a request may fill in lasting overload; else all
STALE = 16  # requests that no longer wait, kept before they are swept out


class Triage:
    """One priority's."""

    def __init__(self, pressure: Pressure) -> None:
        self._pressure, self._order = pressure, count()
        self._largest: defaultdict[str | None, list[tuple[float, int, Track]]] = defaultdict(list)  # heaps, by tenant

    def join(self, track: Track, backlog: float) -> Track | None:
        """It has to wait, behind `backlog` seconds of prefill on a mean replica. Returns who has to give way."""
        held, tenant = self._pressure.held, track.request.tenant
        if not held.requests:
            self._largest.clear()
        track.wait_in(held)
        if track.first_limit == inf:  # it can wait for all the others
            return None
        heap = self._largest[tenant]
        if len(heap) > 2 * held.requests + STALE:
            heap[:] = [entry for entry in heap if entry[2].backlog is held]
            heapify(heap)
        heappush(heap, (-track.work, next(self._order), track))
        before = held.before(track.work, tenant, waits=True) / self._pressure.replicas
        # Until requests are being lost, only prefills are sure to stand in its way.
        # One that overflows is not counted as lost, and has to leave early, so there contention stands for loss.
        scarcity = self._pressure.contended if track.request.placement.overflow else self._pressure.scarcity
        before *= max(scarcity, track.least_prefill / (track.work or inf))
        reach = 1 + (REACH - 1) * self._pressure.contended * scarcity
        if held.requests == 1 or before <= reach * (track.first_limit - backlog - track.least_prefill):
            return None
        while (largest := heappop(heap)[2]).backlog is not held:
            pass
        return largest
