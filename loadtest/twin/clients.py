"""When a workload's requests are sent, in virtual time: open loop, closed loop and sessions."""

from collections.abc import Callable
from functools import partial
from math import inf

from loadtest.twin.clock import Clock
from loadtest.workload.agenda import Agenda
from loadtest.workload.model import Arrival, Workload

ROUND_TRIP_S = 0.001  # without it, refused clients of a closed loop would use up the workload in no time at all


class Clients:
    """Calls `send(index, now)` for each request as it falls due, and must be told when each has ended."""

    def __init__(self, workload: Workload, clock: Clock, send: Callable[[int, float], None]) -> None:
        self._workload = workload
        self._clock = clock
        self._send = send
        self._openers = (index for index, request in enumerate(workload.requests) if request.follows is None)
        self._agenda = Agenda(workload)
        self._answers_matter = workload.concurrency or any(request.follows is not None for request in workload.requests)
        self._sent = bytearray(len(workload.requests))
        self.due: dict[int, float] = {}  # requests that are scheduled and not yet sent

    def start(self) -> None:
        for _ in range(min(self._workload.concurrency or 1, len(self._workload.requests))):
            self._open_session(0.0)

    def ended(self, index: int, now: float, *, served: bool = True) -> None:
        if not self._answers_matter:
            return
        turns, pause_s = self._agenda.ended(index, served=served)
        for turn in turns:
            self._schedule(turn, now + max(self._workload.requests[turn].think_s, ROUND_TRIP_S))
        if pause_s is not None and self._workload.concurrency:
            self._open_session(now + max(pause_s, ROUND_TRIP_S))

    def unsent(self) -> list[Arrival]:
        return [request for request, sent in zip(self._workload.requests, self._sent, strict=True) if not sent]

    @property
    def next_due(self) -> float:
        return min(self.due.values(), default=inf)

    def _open_session(self, now: float) -> None:
        if (index := next(self._openers, None)) is not None:
            self._schedule(index, now if self._workload.concurrency else self._workload.requests[index].arrival_s)

    def _schedule(self, index: int, time: float) -> None:
        if not self._workload.concurrency or time < self._workload.duration_s:
            self.due[index] = time
            self._clock.at(time, partial(self._fire, index))

    def _fire(self, index: int, now: float) -> None:
        del self.due[index]
        self._sent[index] = True
        if not self._workload.concurrency and self._workload.requests[index].follows is None:
            self._open_session(now)
        self._send(index, now)
