"""The requests that open sessions, in order. Their prompts are written early, so that a burst leaves at once."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from math import inf
from typing import NamedTuple

from gateway.fleet.backend import Backend
from loadtest.live.conversations import Conversations
from loadtest.live.endpoint import ServedModel
from loadtest.live.payload import Payload, payload
from loadtest.workload.model import Workload

AHEAD_REQUESTS, AHEAD_BYTES = 128, 16 << 20


@dataclass(frozen=True)
class Shard:
    """Every `parts`-th session of a run, from the `part`-th."""

    workload: Workload
    server: ServedModel
    salt: bytes
    part: int = 0
    parts: int = 1


class Written(NamedTuple):
    row: int  # the request's index in the workload
    payload: Payload
    backend: Backend


class Schedule:
    def __init__(self, share: Shard) -> None:
        self._share, self._requests = share, share.workload.requests
        openers = (row for row, request in enumerate(self._requests) if request.follows is None)
        self._openers = islice(openers, share.part, None, share.parts)
        endpoint = share.server.endpoint
        self._backends = {name: endpoint.backends(name) for name in (None, *endpoint.class_keys)}
        self._turn = share.part
        self.conversations = Conversations(self._requests, share.salt, share.server.counting)
        self._ready: deque[Written] = deque()
        self._ready_bytes = 0

    def write(self, row: int) -> Written:
        request = self._requests[row]
        backends = self._backends.get(request.service_class) or self._backends[None]
        self._turn += 1
        messages = self.conversations.prompt(row) if request.session else None
        sent = payload(request, row, self._share.server, self._share.salt, messages)
        return Written(row, sent, backends[self._turn % len(backends)])

    def write_ahead(self) -> bool:
        """Whether there was another to write, and room for it."""
        full = len(self._ready) >= AHEAD_REQUESTS or self._ready_bytes >= AHEAD_BYTES
        row = None if full else next(self._openers, None)
        if row is not None:
            self._ready.append(self.write(row))
            self._ready_bytes += len(self._ready[-1].payload.body)
        return row is not None

    def has_more(self) -> bool:
        return bool(self._ready) or self.write_ahead()

    @property
    def next_arrival_s(self) -> float:
        """Of those that are written."""
        return self._requests[self._ready[0].row].arrival_s if self._ready else inf

    def take(self) -> Written:
        self._ready_bytes -= len(self._ready[0].payload.body)
        return self._ready.popleft()

    def backends_until(self, arrival_s: float) -> Iterator[Backend]:
        soon = takewhile(lambda written: self._requests[written.row].arrival_s <= arrival_s, self._ready)
        return (written.backend for written in soon)
