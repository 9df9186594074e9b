"""Several gateways, one view: each tells the others what it has sent, and they follow those requests as their own.

Reports carry changes, and once a second everything, so a lost report or a new gateway is put right within that time.
Times travel as ages, so the gateways' clocks need not agree.
"""

from collections.abc import Mapping
from itertools import count
from math import inf

import msgspec

from gateway.core.policy import Predictor
from gateway.core.replica import Replica
from gateway.core.request import Placement, Request
from gateway.core.sessions import Sessions, Turn
from gateway.core.slo import Slo

REPORT_INTERVAL = 0.01
FULL_INTERVAL = 1.0
PEER_LIFE = 3.0  # seconds of silence after which a gateway's load is dropped
FRESH = 0.1  # a prefill that ended more seconds than this before it was heard of took none of the time now observed
_AS_ASKED = (
    "model",
    "prompt_tokens",
    "block_tokens",
    "max_tokens",
    "choices",
    "stream",
    "generates",
    "tenant",
    *Turn._fields,
)

Followed = dict[int, tuple[Request, Replica]]  # by the other gateway's id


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
    # Gateways of the first release neither send nor read these.
    tenant: str | None = None
    session: str | None = None
    turn: int = 0
    parent: str | None = None
    named: bool = False


class Report(msgspec.Struct):
    gateway: int
    full: bool  # `flights` are all there are
    flights: list[Flight]
    ended: list[tuple[int, int | None]]  # id, and output tokens if it was whole


class Peers:
    def __init__(self, gateway: int, replicas: Mapping[str, Replica], predictor: Predictor, sessions: Sessions) -> None:
        self.gateway = gateway
        self._replicas, self._predictor, self._sessions = replicas, predictor, sessions
        self._ids: dict[Request, int] = {}
        self._next_id = count()
        self._changed: dict[Request, None] = {}
        self._ended: list[tuple[int, int | None]] = []
        self._last_report = self._last_full = -inf
        self._heard: dict[int, float] = {}
        self._theirs: dict[int, Followed] = {}

    def __len__(self) -> int:
        return len(self._heard)

    def changed(self, request: Request, now: float) -> None:
        if now - self._last_report < PEER_LIFE:  # else nobody is collecting reports
            self._changed[request] = None

    def ended(self, request: Request, now: float, output_tokens: int | None) -> None:
        self._changed.pop(request, None)
        number = self._ids.pop(request, None)
        if number is not None and now - self._last_report < PEER_LIFE:
            self._ended.append((number, output_tokens))

    def report(self, now: float) -> Report | None:
        """None when there is nothing to tell."""
        self._last_report = now
        full = now - self._last_full >= FULL_INTERVAL
        if full:
            self._last_full = now
            self._changed = {each: None for r in self._replicas.values() for each in r.carried if not each.remote}
        elif not self._changed and not self._ended:
            return None
        report = Report(self.gateway, full, [self._describe(request, now) for request in self._changed], self._ended)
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
            self._drop(theirs, number, now, output_tokens)
        if report.full:
            for number in theirs.keys() - {flight.id for flight in report.flights}:
                self._drop(theirs, number, now)

    def excuse(self, seconds: float) -> None:
        self._heard = {gateway: heard + seconds for gateway, heard in self._heard.items()}

    def expire(self, now: float) -> None:
        for gateway in [gateway for gateway, heard in self._heard.items() if now - heard > PEER_LIFE]:
            del self._heard[gateway]
            theirs = self._theirs.pop(gateway)
            for number in list(theirs):
                self._drop(theirs, number, now)

    def _describe(self, request: Request, now: float) -> Flight:
        placement, known, decoding = request.placement, request in self._ids, self._predictor.decoding(request)
        assert placement.replica
        slo = request.slo.at(request.prompt_tokens)
        return Flight(
            id=self._ids[request] if known else self._ids.setdefault(request, next(self._next_id)),
            replica=placement.replica,
            age=now - request.arrived,
            sent_age=now - placement.sent,
            first_age=now - decoding[0] if decoding else None,
            made=decoding[1] if decoding else 0.0,
            new_tokens=placement.new_tokens,
            blocks=[] if known else list(request.blocks),
            priority=placement.priority,
            slo=(slo.ttft, slo.tpot, slo.e2e),
            **{name: getattr(request, name) for name in _AS_ASKED},
        )

    def _follow(self, theirs: Followed, flight: Flight, now: float) -> None:
        if flight.id not in theirs:
            request, replica = theirs[flight.id] = _remote_request(flight, now), self._replicas[flight.replica]
            self._sessions.learn(
                flight.tenant, Turn(flight.session, flight.turn, flight.parent, flight.named), flight.blocks
            )
            replica.take(request)
            self._predictor.sent(request, replica, now)
        if flight.first_age is not None:
            request, replica = theirs[flight.id]
            self._predictor.first_token(request, now, (now - flight.first_age, flight.made))
            replica.prefilled(request)

    def _drop(self, theirs: Followed, number: int, now: float, output_tokens: int | None = None) -> None:
        if number in theirs:
            request, replica = theirs.pop(number)
            self._predictor.ended(request, now, output_tokens)
            replica.release(request, whole=output_tokens is not None)


def _remote_request(flight: Flight, now: float) -> Request:
    new_tokens = flight.new_tokens if (flight.first_age or 0.0) < FRESH else 0
    placed = Placement(
        sent=now - flight.sent_age, new_tokens=new_tokens, priority=flight.priority, slo=Slo(*flight.slo)
    )
    asked = {name: getattr(flight, name) for name in _AS_ASKED}
    return Request(remote=True, arrived=now - flight.age, blocks=flight.blocks, placement=placed, **asked)
