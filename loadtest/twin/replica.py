"""An engine in virtual time, whose steps become its streams' progress."""

from collections.abc import Callable
from math import inf

from gateway.core.gauges import Load
from loadtest.twin.call import SimCall
from loadtest.twin.clock import Clock
from loadtest.twin.conditions import Conditions
from loadtest.twin.engine import Engine
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.meter import StepMeter
from loadtest.twin.sequence import Batch

Report = Callable[["SimReplica", list[SimCall], list[SimCall], float], None]  # those with a first output; ended


class SimReplica:
    """While it only decodes it sleeps, and `catch_up` must be called before anyone reads its cells or its load."""

    def __init__(self, name: str, spec: ReplicaSpec, clock: Clock, report: Report, conditions: Conditions) -> None:
        self.name = name
        self.engine = Engine(spec.profile, spec.speed)
        self.context_limit = spec.profile.context_limit
        self.inflight = 0
        self.left: float | None = None  # when it had drained
        self.draining = False
        self._clock = clock
        self._report = report
        self._chunk = conditions.chunk_tokens
        self._watched = bool(conditions.scrape_s)
        self._meter = StepMeter()
        self._uneven: dict[SimCall, None] = {}  # streams that come in chunks, or end in silence
        self._alarm = inf
        self.coasting = False

    @property
    def load(self) -> Load:
        scheduler = self.engine.scheduler
        return Load(scheduler.running, scheduler.queued, self.engine.kv_usage)

    def send(self, call: SimCall) -> None:
        if self.coasting:
            self._rouse()
        self.inflight += 1
        self.engine.add(call.sequence, self._clock.now)
        self._wake_by(self.engine.due if self._watched else self.engine.output_due)

    def set_speed(self, speed: float) -> None:
        self._rouse()
        self.engine.set_speed(speed)
        self._wake_by(self.engine.due)

    def catch_up(self, now: float) -> None:
        if self.coasting and (batch := self.engine.coast(now)):
            self._deliver(batch, now)

    def _rouse(self) -> None:
        self.catch_up(self._clock.now)
        self.coasting = False

    def _wake_by(self, time: float) -> None:
        if time < self._clock.now:
            time = self._clock.now
        if time < self._alarm:
            self._alarm = time
            self._clock.at(time, self._wake)

    def _wake(self, now: float) -> None:
        if now != self._alarm:
            return  # an earlier alarm replaced this one
        self._alarm, engine = inf, self.engine
        if self.coasting:
            self._rouse()
        while batch := engine.emit(now):
            self._deliver(batch, now)
            if self._chunk == 1 and (until := engine.quiet_until()) > now:
                self.coasting = True
                self._wake_by(until)
                return
        self._wake_by(engine.due if self._watched else engine.output_due)

    def _deliver(self, batch: Batch, now: float) -> None:
        at, meter, uneven = batch.at, self._meter, self._uneven
        call: SimCall
        for sequence in batch.paused:
            sequence.owner.cell.leave()
            uneven.pop(sequence.owner, None)
        gap = batch.step_s if batch.steps > 1 else at - meter.at
        meter.count(batch.steps, at, gap)
        if uneven:
            self._output_unevenly(at, batch.steps, gap)
        if not (batch.started or batch.finished):
            return
        firsts, ended = [], []
        for sequence in batch.started:
            if sequence.stream:
                call = sequence.owner
                if call.first is None:
                    call.first = at
                    firsts.append(call)
                if call.arrival.silent_tokens:
                    uneven[call] = None
                    _output_until_silent(call, at, 1, 0.0)
                elif self._chunk > 1:
                    uneven[call] = None
                    _output(call, at)
                else:
                    call.cell.follow(meter)
        for sequence in batch.finished:
            call, sequence.owner = sequence.owner, None  # or only the cycle collector could free them
            call.cell.leave()
            if uneven:
                uneven.pop(call, None)
                if call.unsent:
                    _output(call, at)
            ended.append(call)
        self.inflight -= len(ended)
        self._report(self, firsts, ended, now)

    def _output_unevenly(self, at: float, steps: int, gap: float) -> None:
        for call in self._uneven:
            if call.arrival.silent_tokens:
                _output_until_silent(call, at, steps, gap)
            else:
                call.unsent += 1
                if call.unsent == self._chunk:
                    _output(call, at)


def _output_until_silent(call: SimCall, at: float, steps: int, gap: float) -> None:
    shown = min(steps, max(call.sequence.output - call.arrival.silent_tokens, 1) - call.cell.events)
    for step in range(1, shown + 1):
        _output(call, at - (steps - step) * gap)
    call.unsent += steps - shown


def _output(call: SimCall, at: float) -> None:
    call.cell.output(at)
    call.unsent = 0
