"""Runs an engine against the wall clock, and writes its tokens to the clients."""

import asyncio
import time
from math import ceil, inf

from loadtest.twin.engine import Engine
from loadtest.twin.sequence import Batch, Sequence
from loadtest.twin.server.metrics import EngineMetrics
from loadtest.twin.server.replies import Reply, Writer
from loadtest.twin.server.requests import ApiError


class Pacer:
    """When it wakes late it writes the missed steps together, and the next ones are still on time."""

    def __init__(self, engine: Engine, metrics: EngineMetrics) -> None:
        self._engine = engine
        self._metrics = metrics
        self._streams: dict[Sequence, Writer] = {}
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, reply: Reply) -> None:
        if self._engine.full:
            raise ApiError("Too many prompt tokens are queued. Try later, or on another replica.", status=503)
        reply.open()
        reply.connection.on_lost = lambda: self._abort(reply)
        for sequence in reply.choices:
            self._engine.add(sequence, reply.arrived)
        self._sleep()

    def _abort(self, reply: Reply) -> None:
        for sequence in reply.choices:
            self._engine.abort(sequence)
            self._streams.pop(sequence, None)

    def _sleep(self) -> None:
        if self._timer:
            self._timer.cancel()
        if (due := self._engine.due) < inf:
            # The loop's timers count whole milliseconds, and one that fired early would spin.
            delay = max(ceil((due - time.monotonic()) * 1000), 0) / 1000
            self._timer = asyncio.get_running_loop().call_later(delay, self._wake)

    def _wake(self) -> None:
        now, steps = time.monotonic(), 0
        while batch := self._engine.emit(now):
            if batch.paused or batch.started or batch.finished:
                self._write(steps)
                self._change_streams(batch)
                steps = 0
            steps += 1
        self._write(steps)
        self._sleep()

    def _write(self, steps: int) -> None:
        if steps:
            for write in self._streams.values():
                write(steps)

    def _change_streams(self, batch: Batch) -> None:
        for sequence in batch.paused:
            self._streams.pop(sequence, None)
        for sequence in batch.started:
            if not sequence.aborted:
                self._start(sequence, batch.at)
        for sequence in batch.finished:
            if not sequence.aborted:
                self._finish(sequence, batch.at)

    def _start(self, sequence: Sequence, at: float) -> None:
        reply: Reply = sequence.owner
        if sequence not in reply.firsts:  # else it resumes after a preemption
            reply.firsts[sequence] = at
            reply.begin(sequence)
        if writer := reply.writer(sequence):
            self._streams[sequence] = writer

    def _finish(self, sequence: Sequence, at: float) -> None:
        reply: Reply = sequence.owner
        self._streams.pop(sequence, None)
        ttft, e2e = reply.firsts[sequence] - reply.arrived, at - reply.arrived
        self._metrics.finished(reply.reasons[sequence], sequence.output, ttft, e2e)
        reply.end(sequence)
