"""One request's state, and the phases of its life.

`Exchange.phase` changes only by a row of TRANSITIONS. Every phase leads to ENDED, which nothing leaves, and only
`ending.end` goes there. What the client has been sent cannot be taken back, so the phase remembers it over a retry:

    the client has            nothing     the head      output
    waiting for a replica     QUEUED      REQUEUED      RESUMING
    at a replica              HELD        OPEN          STREAMING, RELAYING
    failed, with no retry     FAILING     FAULTED       FAULTED
"""

from abc import ABC, abstractmethod
from asyncio import Task, Transport
from dataclasses import dataclass, field
from enum import StrEnum, auto
from time import monotonic
from typing import Protocol

from msgspec import Struct

from gateway.access.access import ANYONE, Access
from gateway.core.dispatcher import Dispatcher
from gateway.core.prefix import PrefixHasher
from gateway.core.request import Request
from gateway.fleet.fleet import Fleet
from gateway.proxy import headers
from gateway.proxy.helper import BodyHelper
from gateway.proxy.limits import Limits
from gateway.proxy.meter import Meter
from gateway.proxy.reader import HttpRequest
from gateway.proxy.resume import Transcript
from gateway.proxy.routes import Route
from gateway.proxy.stored import StoredResponses
from gateway.proxy.upstream import ConnectionPool
from gateway.telemetry.recorder import Telemetry


class Phase(StrEnum):
    RECEIVED = auto()
    READING = auto()  # its body is heavy, and another process has it
    LOOKING_UP = auto()  # its model is unknown, and the replicas are being asked for theirs
    QUEUED = auto()
    HELD = auto()  # the response is held back, so that another replica could take over unseen
    OPEN = auto()
    STREAMING = auto()
    RELAYING = auto()  # a response that is not a stream, and too large to hold
    REQUEUED = auto()
    RESUMING = auto()
    FAILING = auto()  # the replica's error will be the answer
    FAULTED = auto()
    ENDED = auto()


class Trigger(StrEnum):
    READ = auto()
    LOOK_UP = auto()
    ADMIT = auto()
    PLACE = auto()
    SEND_HEAD = auto()
    OUTPUT = auto()  # an attempt's first
    SPILL = auto()
    RETRY = auto()
    FAIL = auto()
    END = auto()


P, T = Phase, Trigger
TRANSITIONS: dict[Phase, dict[Trigger, Phase]] = {
    P.RECEIVED: {T.READ: P.READING, T.LOOK_UP: P.LOOKING_UP, T.ADMIT: P.QUEUED, T.END: P.ENDED},
    P.READING: {T.LOOK_UP: P.LOOKING_UP, T.ADMIT: P.QUEUED, T.END: P.ENDED},
    P.LOOKING_UP: {T.ADMIT: P.QUEUED, T.END: P.ENDED},
    P.QUEUED: {T.PLACE: P.HELD, T.END: P.ENDED},
    P.HELD: {T.SEND_HEAD: P.OPEN, T.SPILL: P.RELAYING, T.RETRY: P.QUEUED, T.FAIL: P.FAILING, T.END: P.ENDED},
    P.OPEN: {T.OUTPUT: P.STREAMING, T.RETRY: P.REQUEUED, T.FAIL: P.FAULTED, T.END: P.ENDED},
    P.STREAMING: {T.OUTPUT: P.STREAMING, T.RETRY: P.RESUMING, T.FAIL: P.FAULTED, T.END: P.ENDED},
    P.RELAYING: {T.FAIL: P.FAULTED, T.END: P.ENDED},
    P.REQUEUED: {T.PLACE: P.OPEN, T.END: P.ENDED},
    P.RESUMING: {T.PLACE: P.STREAMING, T.END: P.ENDED},
    P.FAILING: {T.SEND_HEAD: P.FAULTED, T.SPILL: P.FAULTED, T.END: P.ENDED},
    P.FAULTED: {T.END: P.ENDED},
    P.ENDED: {},
}
HEAD_SENT = frozenset((P.OPEN, P.STREAMING, P.RELAYING, P.REQUEUED, P.RESUMING, P.FAULTED))


class Call(Struct):
    """What the dispatcher is asked to place, and what the replica is sent."""

    request: Request
    body: bytes | bytearray
    prompt_bytes: int = 0  # what `request.blocks` stands for
    asked: str | None = None  # the name that its caller is to get back, if a pool may know the model by another
    hide_usage: bool = False  # the gateway asked for usage and the client did not
    names_itself: bool = False  # its body has a request id, which a header would override
    stores: bool = False
    background: bool = False  # the engine goes on with it after its connection has closed
    running: str | None = None  # the id of such a one, if the engine has answered with no more than that
    shown_ids: dict[str, str] | None = None  # by the engine's, those that its caller used. None if ids go unsealed
    session: str | None = None  # of the stored Response that it refers to
    user: str | None = None
    transcript: Transcript | None = None
    doubted: tuple[tuple[str, int], ...] = ()  # replicas whose failure it may have caused, and their statuses
    pinned: str | None = None  # the only replica that can serve it
    other_places: list[str] = []  # others that may hold the response it refers to


@dataclass
class ProxyParts(ABC):
    """What all exchanges share."""

    dispatcher: Dispatcher
    fleet: Fleet
    access: Access
    telemetry: Telemetry
    limits: Limits
    hasher: PrefixHasher
    pool: ConnectionPool = field(default_factory=ConnectionPool)
    stored: StoredResponses = field(default_factory=StoredResponses)
    helper: BodyHelper = field(default_factory=BodyHelper)
    exchanges: "dict[Request, Exchange]" = field(default_factory=dict)  # those that the dispatcher has
    following: "dict[Exchange, Task[None]]" = field(default_factory=dict)  # those that run in the background

    @abstractmethod
    def dispatch(self, decided: list[Request]) -> None: ...


class Downstream(Protocol):
    """The client's connection."""

    transport: Transport
    paused: bool
    exchange: "Exchange | None"

    def respond(self, status: int, headers: bytes, body: bytes) -> None: ...
    def start(self, status: int, headers: bytes) -> None: ...
    def write(self, data: bytes) -> None: ...
    def finish(self) -> None: ...


class Absent(Transport):
    """Stands for a client that has its answer or has left, while its request runs on."""

    def __init__(self) -> None:
        self.transport: Transport = self
        self.paused = False
        self.exchange: Exchange | None = None

    def respond(self, status: int, headers: bytes, body: bytes) -> None: ...
    def start(self, status: int, headers: bytes) -> None: ...
    def write(self, data: object) -> None: ...
    def finish(self) -> None: ...
    def abort(self) -> None: ...


ABSENT = Absent()


class Relay(Protocol):
    """The attempt under way."""

    def set_paused(self, paused: bool) -> None: ...
    def check(self, now: float) -> None: ...
    def on_broken(self, reason: str) -> None: ...
    def cancel(self, reason: str) -> None: ...
    def hang_up(self) -> None: ...


class Exchange:
    def __init__(self, proxy: ProxyParts, client: Downstream, http: HttpRequest, route: Route) -> None:
        self.proxy, self.client, self.http, self.route = proxy, client, http, route
        self.phase = Phase.RECEIVED
        self.arrived = monotonic()
        self.tenant = http.tenant or ANYONE
        self.id = headers.request_id(http.header.get(b"x-request-id"))
        self.requested: str | None = None  # the name that the client gave for its model
        self.adapter: str | None = None  # one to load on first use; it is placed and counted as its base model
        self.call: Call | None = None  # once the body has been read
        self.request: Request | None = None  # the call's, once it is admitted
        self.attempt: Relay | None = None
        self.meter: Meter | None = None  # one over all attempts
        self.status: int | None = None  # that the client was sent
        tracer, header = proxy.telemetry.tracer, http.header.get
        self.trace = tracer.begin(header(b"traceparent"), header(b"tracestate"), self.arrived) if tracer else None

    @property
    def detached(self) -> bool:
        return self.client is ABSENT

    def detach(self) -> None:
        if self.client.exchange is self:
            self.client.exchange = None
        self.client = ABSENT

    def can(self, trigger: Trigger) -> bool:
        return trigger in TRANSITIONS[self.phase]

    def advance(self, trigger: Trigger) -> None:
        self.phase = TRANSITIONS[self.phase][trigger]
