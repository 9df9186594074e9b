"""vLLM's API server: one event loop that reads requests in and writes tokens out.

When a step's tokens take it longer than the step took the GPU, they queue up, and new requests wait to be read.
"""

from collections import deque
from math import inf

from loadtest.twin.profile import Costs
from loadtest.twin.sequence import Batch, Sequence

MERGING = 128  # with up to this many streams, vLLM merges the tokens that it is behind with, and so keeps up
STARVED = 16  # steps' worth of writing after which a request has been read even by a server that never catches up


class ApiServer:
    def __init__(self, costs: Costs, speed: float) -> None:
        self.speed = speed
        self.outbox: deque[Batch] = deque()
        self.written = -inf  # when it will have written all tokens published so far
        self.requests = 0  # received, and not yet with the engine
        self._costs = costs
        self._unread: deque[tuple[float, Sequence]] = deque()
        self._inbox: deque[tuple[float, Sequence]] = deque()  # read, and on their way to the engine
        self._intake_free = self._output_free = -inf
        self._caught_up = -inf  # when it has nothing to write before the newest step; inf if that never happens
        self._patience = 0.0

    def receive(self, sequence: Sequence, now: float) -> None:
        self._unread.append((now, sequence))
        self.requests += 1

    def hand_over(self, waiting: deque[Sequence], now: float) -> None:
        """Put the requests that have reached the engine into its queue."""
        while self._unread and (read := self._next_read()) <= now:
            self._read(read)
        while self._inbox and self._inbox[0][0] <= now:
            sequence = self._inbox.popleft()[1]
            self.requests -= 1
            if not sequence.aborted:
                waiting.append(sequence)

    def wake_engine(self) -> float:
        """When an engine that has no work gets its next request."""
        self._caught_up = self.written
        if self._unread and not self._inbox:
            self._read(self._next_read())
        return self._inbox[0][0] if self._inbox else inf

    def publish(self, batch: Batch, now: float) -> None:
        written = self.written
        self._caught_up, at = (written, now) if written <= now else (inf, written)
        if at < self._output_free:
            at = self._output_free
        for sequence in batch.started:
            at += self._costs.detokenize_us * 1e-6 * sequence.prompt / self.speed
        self._output_free = batch.at = at
        if batch.streams > MERGING and (seconds := self.writing_s(batch.streams)):
            self.written, self._patience = at + seconds, STARVED * seconds
        self.outbox.append(batch)

    def coasted(self, streams: int, steps: int, first: float, before_last: float, last: float) -> None:
        """As `publish` for each of a run of plain steps, three of whose ends are given."""
        seconds, before = self.writing_s(streams), self.written
        if seconds:
            begun = max(before, self._output_free, first)
            if steps > 1:  # steps only lengthen, so it has been behind either since the first or not before the last
                before = max(begun + (steps - 1) * seconds, before_last + seconds)
            self.written, self._patience = max(before, begun, last) + seconds, STARVED * seconds
        self._caught_up = before if before <= last else inf

    def writing_s(self, streams: int) -> float:
        return streams * self._costs.output_us * 1e-6 / self.speed if streams > MERGING else 0.0

    def _next_read(self) -> float:
        arrived = self._unread[0][0]
        return arrived if self._caught_up <= arrived else min(self._caught_up, arrived + self._patience)

    def _read(self, now: float) -> None:
        begun, sequence = now if now > self._intake_free else self._intake_free, self._unread.popleft()[1]
        seconds = self._costs.request_ms * 1e-3 + self._costs.intake_us * 1e-6 * sequence.prompt
        self._intake_free = begun + seconds / self.speed
        self._inbox.append((self._intake_free + self._costs.latency_ms * 1e-3, sequence))
