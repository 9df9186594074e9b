"""Several gateways, one view: each tells the others what it has sent, and they follow those requests as their own.

Reports carry changes, and once a second everything, so a lost report or a new gateway is put right within that time.
Times travel as ages, so the gateways' clocks need not agree.
"""

from collections.abc import Mapping
from itertools import count
from math import inf

import msgspec

from gateway.core.aims import set_aims
from gateway.core.job import Job
from gateway.core.replica import Replica
from gateway.core.slo import Slo

REPORT_INTERVAL = 0.01
FULL_INTERVAL = 1.0
PEER_LIFE = 3.0  # seconds of silence after which a gateway's load is dropped


class Flight(msgspec.Struct, array_like=True, gc=False):
    """A request in flight."""

    id: int
    replica: str
    model: str
    age: float
    sent_age: float
    first_age: float | None
    made: float
    prompt_tokens: int
    new_tokens: int
    blocks: list[int]  # only when it is first told of
    block_tokens: float
    max_tokens: int | None
    choices: int
    stream: bool
    generates: bool
    priority: int
    slo: tuple[float | None, float | None, float | None]


class Report(msgspec.Struct):
    gateway: int
    full: bool  # `flights` are all there are
    flights: list[Flight]
    ended: list[tuple[int, int | None]]  # id, and output tokens if it was whole


class Peers:
    def __init__(self, gateway: int, replicas: Mapping[str, Replica]) -> None:
        self.gateway = gateway
        self._replicas = replicas
        self._ids: dict[Job, int] = {}
        self._next_id = count()
        self._changed: dict[Job, None] = {}
        self._ended: list[tuple[int, int | None]] = []
        self._last_report = self._last_full = -inf
        self._heard: dict[int, float] = {}
        self._theirs: dict[int, dict[int, Job]] = {}

    def __len__(self) -> int:
        return len(self._heard)

    def changed(self, job: Job, now: float) -> None:
        if now - self._last_report < PEER_LIFE:  # else nobody is collecting reports
            self._changed[job] = None

    def ended(self, job: Job, now: float, output_tokens: int | None) -> None:
        self._changed.pop(job, None)
        number = self._ids.pop(job, None)
        if number is not None and now - self._last_report < PEER_LIFE:
            self._ended.append((number, output_tokens))

    def report(self, now: float) -> Report | None:
        """None when there is nothing to tell."""
        self._last_report = now
        full = now - self._last_full >= FULL_INTERVAL
        if full:
            self._last_full = now
            self._changed = {job: None for r in self._replicas.values() for job in r.jobs if not job.weightless}
        elif not self._changed and not self._ended:
            return None
        report = Report(self.gateway, full, [self._describe(job, now) for job in self._changed], self._ended)
        self._changed, self._ended = {}, []
        return report

    def hear(self, report: Report, now: float) -> None:
        if report.gateway == self.gateway:
            return
        self._heard[report.gateway] = now
        theirs = self._theirs.setdefault(report.gateway, {})
        for flight in report.flights:
            if flight.replica in self._replicas:
                self._follow(theirs, flight, now)
        for number, output_tokens in report.ended:
            _drop(theirs, number, now, output_tokens)
        if report.full:
            for number in theirs.keys() - {flight.id for flight in report.flights}:
                _drop(theirs, number, now)

    def expire(self, now: float) -> None:
        for gateway in [gateway for gateway, heard in self._heard.items() if now - heard > PEER_LIFE]:
            del self._heard[gateway]
            theirs = self._theirs.pop(gateway)
            for number in list(theirs):
                _drop(theirs, number, now)

    def _describe(self, job: Job, now: float) -> Flight:
        assert job.replica
        known = job in self._ids
        return Flight(
            id=self._ids[job] if known else self._ids.setdefault(job, next(self._next_id)),
            replica=job.replica.name,
            model=job.model,
            age=now - job.arrived,
            sent_age=now - job.sent,
            first_age=None if job.first is None else now - job.first,
            made=0.0 if job.first is None else job.replica.timeline.made(job),
            prompt_tokens=job.prompt_tokens,
            new_tokens=job.new_tokens,
            blocks=[] if known else list(job.blocks),
            block_tokens=job.block_tokens,
            max_tokens=job.max_tokens,
            choices=job.choices,
            stream=job.stream,
            generates=job.generates,
            priority=job.priority,
            slo=(job.slo.ttft, job.slo.tpot, job.slo.e2e),
        )

    def _follow(self, theirs: dict[int, Job], flight: Flight, now: float) -> None:
        job = theirs.get(flight.id)
        if job is None:
            job = theirs[flight.id] = _remote_job(flight, now)
            set_aims(job, Slo(*flight.slo))
            job.replica = self._replicas[flight.replica]
            job.replica.take(job, now)
        if job.replica and job.first is None and flight.first_age is not None:
            timeline = job.replica.timeline
            job.events = round(flight.made * job.choices / timeline.tokens_per_chunk)
            timeline.first_token(job, now)
            job.first = now - flight.first_age
            if job.stream:
                job.paced_from = job.first


def _remote_job(flight: Flight, now: float) -> Job:
    return Job(
        remote=True,
        arrived=now - flight.age,
        sent=now - flight.sent_age,
        model=flight.model,
        prompt_tokens=flight.prompt_tokens,
        # A prefill that ended before this gateway heard of it took none of the time now being observed.
        new_tokens=flight.new_tokens if (flight.first_age or 0.0) < 0.1 else 0,
        blocks=flight.blocks,
        block_tokens=flight.block_tokens,
        max_tokens=flight.max_tokens,
        choices=flight.choices,
        stream=flight.stream,
        generates=flight.generates,
        priority=flight.priority,
    )


def _drop(theirs: dict[int, Job], number: int, now: float, output_tokens: int | None = None) -> None:
    job = theirs.pop(number, None)
    if job and job.replica:
        job.replica.release(job, now, output_tokens)
