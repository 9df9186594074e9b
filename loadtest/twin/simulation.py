"""The twin: the gateway's own dispatcher against modelled replicas, in virtual time."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from functools import partial
from itertools import count
from math import inf
from operator import attrgetter
from random import Random
from typing import NamedTuple

from gateway.core.jitter import jittered
from gateway.core.peers import REPORT_INTERVAL
from gateway.core.record import Outcome, Record
from gateway.core.request import Refusal, Request
from gateway.core.settings import Settings
from loadtest.twin.call import SimCall
from loadtest.twin.clients import ROUND_TRIP_S, Clients
from loadtest.twin.clock import Action, Clock
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.gateways import Gateways, needed
from loadtest.twin.misses import Misses
from loadtest.twin.replica import SimReplica
from loadtest.twin.scheduler import Counters
from loadtest.workload.model import Workload
from loadtest.workload.retry import retry_delay

PLAIN = Conditions()
MAX_ATTEMPTS = 3  # the gateway's default
OVERLOADED = Refusal("replica_overloaded", "The engine has too many prompt tokens queued.", retry_after=1.0)
READ_BYTES, READ_S = 256_000, 0.0001  # uvloop, under both weir and vLLM, reads this much of a socket at a time


class ReplicaSample(NamedTuple):
    inflight: int
    running: float
    waiting: float
    kv_usage: float | None
    prompt_tokens: int  # these three count from the replica's start
    generation_tokens: int
    preemptions: int


class Sample(NamedTuple):
    time_s: float
    queued: int
    replicas: dict[str, ReplicaSample]


def simulate(
    workload: Workload, fleet: Sequence[ReplicaSpec], settings: Settings, seed: int = 0, conditions: Conditions = PLAIN
) -> list[Record]:
    return Simulation(workload, fleet, settings, seed, conditions).run()


class Simulation:
    """One run. Before `run`, set actions on `clock`, with `every` or in `on_record` to watch it or to change it."""

    def __init__(
        self,
        workload: Workload,
        fleet: Sequence[ReplicaSpec],
        settings: Settings,
        seed: int = 0,
        conditions: Conditions = PLAIN,
    ) -> None:
        self.clock = Clock()
        self.on_record: list[Callable[[Record, Request, float], object]] = []
        self.replicas: dict[str, SimReplica] = {}  # those that have left too
        self.samples: list[Sample] = []
        self.gave_up = False
        self._workload = workload
        self._conditions = conditions = needed(conditions, settings)
        self._random = Random(f"speeds {seed}")
        model = conditions.model or fleet[0].profile.name
        self._gateways = Gateways(model, settings, conditions, self.clock, seed, self._decided)
        self.dispatchers = self._gateways.dispatchers
        self._clients = Clients(workload, self.clock, self._arrive)
        self._bypassers: Clients | None = None
        self._misses: Misses | None = None
        self._jitter = Random(f"retries {seed}")
        self._turns = count()
        self._open: dict[int, SimCall] = {}
        self._records: list[Record] = []
        self._stopped = False
        for spec in fleet:
            self.join(spec)

    @property
    def records(self) -> list[Record]:
        """Of the requests that have ended, in order of arrival."""
        return sorted(self._records, key=attrgetter("arrival_s"))

    @property
    def policy_errors(self) -> int:
        return sum(dispatcher.policy_errors.total() for dispatcher in self.dispatchers)

    def run(self) -> list[Record]:
        self._start()
        while (self._open or self._clients.due) and not self._stopped:
            self.clock.advance()
        self._gateways.catch_up(self.clock.now)
        if self.gave_up:
            self._write_off()
        return self.records

    def stop(self) -> None:
        self._stopped = True

    def every(self, period: float, action: Action, *, while_idle: bool = True) -> None:
        def repeat(now: float) -> None:
            self._gateways.catch_up(now)
            action(now)
            rest_until = -inf if while_idle or self._open else self._clients.next_due - period
            self.clock.at(max(now + period, rest_until), repeat)

        self.clock.at(self.clock.now, repeat)

    def configure(self, settings: Settings) -> None:
        """To change to a policy that reads more than the first one did, run with `predicted`."""
        for dispatcher in self.dispatchers:
            dispatcher.configure(settings)

    def join(self, spec: ReplicaSpec) -> SimReplica:
        """Add a replica with an empty cache, of which the gateways know nothing."""
        name = f"sim-{len(self.replicas)}"
        spec = replace(spec, speed=spec.speed * self._random.lognormvariate(0.0, self._conditions.speed_noise))
        self.replicas[name] = replica = SimReplica(name, spec, self.clock, self._stepped, self._conditions)
        self._gateways.add(replica)
        return replica

    def drain(self, replica: SimReplica) -> None:
        replica.draining = True
        for dispatcher in self.dispatchers:
            dispatcher.replicas[replica.name].draining = True
        self._leave_if_drained(replica)

    def counters(self) -> Counters:
        """The engines' own counts, summed."""
        each = (astuple(replica.engine.scheduler.counters) for replica in self.replicas.values())
        return Counters(*map(sum, zip(*each, strict=True)))

    def _start(self) -> None:
        conditions = self._conditions
        if conditions.scrape_s:
            self.every(conditions.scrape_s, self._gateways.scrape, while_idle=False)
        if conditions.gateways > 1 and conditions.message_delay is not None:
            self.every(REPORT_INTERVAL, self._gateways.exchange_reports, while_idle=False)
        if conditions.sample_s:
            self.every(conditions.sample_s, self._sample)
        if conditions.give_up is not None or conditions.give_up_tokens is not None:
            self._misses = Misses(self._workload, conditions, self.clock, self._open, self._give_up)
        if conditions.bypass:
            self._bypassers = Clients(conditions.bypass, self.clock, self._bypass)
            self._bypassers.start()
        self._clients.start()

    def _arrive(self, index: int, now: float) -> None:
        arrival = self._workload.requests[index]
        self._attempt(call := self._gateways.call(index, arrival), now)
        if self._misses and all(_fits(call, replica) for replica in self._gateways.replicas.values()):
            self._misses.watch(call, self.dispatchers[0].settings.slo_for(call.request.model, arrival.service_class))

    def _retry(self, last: SimCall, now: float) -> None:
        call = self._gateways.call(last.index, last.arrival, retries=last.request.retries + 1)
        call.began, call.queued = last.began, last.queued + last.request.placement.queued
        self._attempt(call, now)

    def _attempt(self, call: SimCall, now: float) -> None:
        self._open[call.index] = call
        if more_reads := call.request.body_bytes // READ_BYTES:  # so the rest of its burst overtakes it
            self.clock.at(now + more_reads * READ_S, partial(self._received, call))
        else:
            self._received(call, now)

    def _received(self, call: SimCall, now: float) -> None:
        if self._conditions.predicted:
            self._gateways.catch_up(now)
        self._gateways.arrive(call, now)

    def _bypass(self, index: int, now: float) -> None:
        assert self._conditions.bypass
        serving = [replica for replica in self._gateways.replicas.values() if not replica.draining]
        call = self._gateways.call(index, self._conditions.bypass.requests[index], bypass=True)
        self._send(call, serving[next(self._turns) % len(serving)])

    def _decided(self, call: SimCall) -> None:
        placement = call.request.placement
        if placement.refusal:
            outcome: Outcome = "invalid" if placement.refusal.status == 400 else "refused"
            self._turn_away(call, placement.refusal, "failed" if placement.attempts else outcome)
        elif placement.replica:
            self._send(call, self.replicas[placement.replica])

    def _turn_away(self, call: SimCall, refusal: Refusal, outcome: Outcome) -> None:
        now, retries, delay = self.clock.now, call.request.retries, None
        if call.dispatcher and retries < self._workload.retries:
            wait, advice = jittered(refusal.retry_after, self._jitter), None if refusal.should_retry else False
            delay = retry_delay(refusal.status, retries, self._jitter, wait, advice)
        if delay is None:
            self._close(call, call.record(now, outcome, refusal.reason, refusal.status))
        else:
            self.clock.at(now + ROUND_TRIP_S + delay, partial(self._retry, call))

    def _send(self, call: SimCall, replica: SimReplica) -> None:
        now = self.clock.now
        if not _fits(call, replica):
            self._close(call, call.record(now, "invalid", "context_length", 400))
            self._gateways.end(call, now, whole=False)
        elif replica.engine.full:
            self.clock.at(now + ROUND_TRIP_S, partial(self._bounced, call))
        else:
            replica.send(call)

    def _bounced(self, call: SimCall, now: float) -> None:
        self._gateways.catch_up(now)
        if call.dispatcher and call.request.placement.attempts < MAX_ATTEMPTS:
            self._gateways.retry(call, now)
        else:
            self._turn_away(call, OVERLOADED, "failed")
            self._gateways.end(call, now, whole=False)

    def _stepped(self, replica: SimReplica, firsts: list[SimCall], ended: list[SimCall], now: float) -> None:
        if self._conditions.predicted:
            self._gateways.catch_up(now)
        for call in firsts:
            self._gateways.first_token(call, now)
        for call in ended:
            self._close(call, call.record(now, "ok"))
            self._gateways.end(call, now, whole=True)
        if replica.draining:
            self._leave_if_drained(replica)

    def _close(self, call: SimCall, record: Record) -> None:
        now = self.clock.now
        if call.dispatcher:
            del self._open[call.index]
            self._records.append(record)
            self._clients.ended(call.index, now, served=record.outcome == "ok")
            if self._misses:
                self._misses.ended(call, record)
            for watch in self.on_record:
                watch(record, call.request, now)
        elif self._bypassers:
            self._bypassers.ended(call.index, now)

    def _leave_if_drained(self, replica: SimReplica) -> None:
        if not replica.inflight and replica.left is None:
            replica.left = self.clock.now
            self._gateways.remove(replica)

    def _sample(self, now: float) -> None:
        replicas = {}
        for name, replica in self._gateways.replicas.items():
            counts = replica.engine.scheduler.counters
            totals = counts.prompt_tokens, counts.generation_tokens, counts.preemptions
            replicas[name] = ReplicaSample(replica.inflight, *replica.load, *totals)
        self.samples.append(Sample(now, sum(dispatcher.queued for dispatcher in self.dispatchers), replicas))

    def _give_up(self) -> None:
        self.gave_up = self._stopped = True

    def _write_off(self) -> None:
        """Count what was not finished as failed, so that the attainment of a run given up is a lower bound."""
        now = self.clock.now
        self._records += (call.record(now, "failed", "gave_up", None) for call in self._open.values())
        self._records += (
            Record(
                arrival_s=max(arrival.arrival_s, now),
                input_tokens=arrival.input_tokens,
                output_tokens=arrival.output_tokens,
                outcome="failed",
                reason="gave_up",
                simulated=True,
            )
            for arrival in self._clients.unsent()
        )


def _fits(call: SimCall, replica: SimReplica) -> bool:
    return call.sequence.prompt + call.sequence.output <= replica.context_limit
