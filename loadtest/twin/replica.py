"""An engine in virtual time, with the meter that turns its steps into progress cells."""

from collections.abc import Callable
from math import inf

from gateway.core.gauges import Load
from loadtest.twin.call import SimCall
from loadtest.twin.clock import Clock
from loadtest.twin.conditions import Conditions
from loadtest.twin.engine import Engine
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.sequence import Batch

Report = Callable[["SimReplica", list[SimCall], list[SimCall], float], None]  # those with a first output; ended


class SimReplica:
    """While it only decodes it sleeps, and `catch_up` must be called before anyone reads its cells or its load."""

    def __init__(self, name: str, spec: ReplicaSpec, clock: Clock, report: Report, conditions: Conditions) -> None:
        self.name = name
        self.engine = Engine(spec.profile, spec.speed)
        self.inflight = 0
        self.joined = clock.now
        self.left: float | None = None  # when it had drained
        self.draining = False
        self._clock = clock
        self._report = report
        self._chunk = conditions.chunk_tokens
        self._metered = conditions.predicted
        self._streams: dict[SimCall, None] = {}
        self._hushed: dict[SimCall, None] = {}  # streams that end in silence
        self._last_step = 0.0
        self._alarm = inf
        self._coasting = False

    @property
    def load(self) -> Load:
        scheduler = self.engine.scheduler
        return Load(scheduler.running, scheduler.queued, self.engine.kv_usage)

    def send(self, call: SimCall) -> None:
        self._rouse()
        self.inflight += 1
        self.engine.add(call.sequence, self._clock.now)
        self._wake_by(self.engine.due)

    def set_speed(self, speed: float) -> None:
        self._rouse()
        self.engine.set_speed(speed)
        self._wake_by(self.engine.due)

    def catch_up(self, now: float) -> None:
        if self._coasting and (batch := self.engine.coast(now)):
            self._bump(batch)

    def _rouse(self) -> None:
        self.catch_up(self._clock.now)
        self._coasting = False

    def _wake_by(self, time: float) -> None:
        time = max(time, self._clock.now)
        if time < self._alarm:
            self._alarm = time
            self._clock.at(time, self._wake)

    def _wake(self, now: float) -> None:
        if now != self._alarm:
            return  # an earlier alarm replaced this one
        self._alarm = inf
        self._rouse()
        while batch := self.engine.emit(now):
            self._deliver(batch, now)
            if self._chunk == 1 and (until := self.engine.quiet_until()) > now:
                self._coasting = True
                self._wake_by(until)
                return
        self._wake_by(self.engine.due)

    def _deliver(self, batch: Batch, now: float) -> None:
        for sequence in batch.paused:
            self._streams.pop(sequence.owner, None)
            self._hushed.pop(sequence.owner, None)
        self._bump(batch)
        if not (batch.started or batch.finished):
            return
        streams: list[SimCall] = [sequence.owner for sequence in batch.started if sequence.owner.request.stream]
        firsts = [call for call in streams if call.first is None]
        for call in firsts:
            call.first = call.progress.last_event = batch.at
        for call in streams if self._metered else []:
            if call.arrival.silent_tokens:
                self._hushed[call] = None
                _output_until_silent(call, batch.at, 1, 0.0)
            else:
                self._streams[call] = None
                _output(call, batch.at)
        ended: list[SimCall] = [sequence.owner for sequence in batch.finished]
        for call in ended:
            self._streams.pop(call, None)
            self._hushed.pop(call, None)
            if call.unsent:
                _output(call, batch.at)
        self.inflight -= len(ended)
        self._report(self, firsts, ended, now)

    def _bump(self, batch: Batch) -> None:
        at, steps = batch.at, batch.steps
        gap, self._last_step = (at - self._last_step) / steps, at
        for call in self._hushed:
            _output_until_silent(call, at, steps, gap)
        if self._chunk > 1:
            self._fill_chunks(at)
            return
        for call in self._streams:  # the twin's hottest loop, so `_output` is spelt out
            progress = call.progress
            progress.events += steps
            progress.last_event = at
            if gap > call.max_gap:
                call.max_gap = gap

    def _fill_chunks(self, at: float) -> None:
        for call in self._streams:
            call.unsent += 1
            if call.unsent == self._chunk:
                _output(call, at)


def _output_until_silent(call: SimCall, at: float, steps: int, gap: float) -> None:
    shown = min(steps, max(call.sequence.output - call.arrival.silent_tokens, 1) - call.progress.events)
    for step in range(1, shown + 1):
        _output(call, at - (steps - step) * gap)
    call.unsent += steps - shown


def _output(call: SimCall, at: float) -> None:
    call.max_gap = max(call.max_gap, at - call.progress.last_event)
    call.progress.events += 1
    call.progress.last_event = at
    call.unsent = 0
