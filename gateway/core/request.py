"""A request in three parts, each with one writer: what the caller asked, its progress, and its placement."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct, field

from gateway.core.names import DEFAULT_POOL, Api, server_of
from gateway.core.sizes import Part
from gateway.core.slo import NO_LIMITS, Slo


class Usage(NamedTuple):
    """The replica's own token counts for a whole response."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int | None = None


class Refusal(NamedTuple):
    reason: str  # from a fixed vocabulary, so it can label a metric
    message: str
    retry_after: float = 1.0  # seconds after which there should be room
    status: int = 503
    should_retry: bool = True  # False where trying again cannot help


class Hold(NamedTuple):
    """A policy's answer that a request has to wait."""

    why: Refusal | None = None  # what its caller is told if the wait runs out
    late: bool = False  # it can no longer meet its SLO, so it waits behind those that can
    session: bool = False  # its session waits for room in a cache, apart from all other requests


class Progress(Struct, gc=False):
    """The meter writes it, and zeroes it before a retry."""

    events: int = 0  # outputs seen, over all choices
    last_event: float = 0.0
    paused: bool = False  # its client is not reading, so its silence says nothing of the replica
    any_rank: bool = False  # its server picks the data-parallel rank, so `placement.replica` only bears its load


class Placement(Struct, kw_only=True, gc=False):
    """The dispatcher writes it. A decided request has one of `replica` and `refusal`."""

    pool: str = DEFAULT_POOL  # where it waits or runs
    home: str = DEFAULT_POOL  # where it began: the first pool that was up, in the order of its model's weights
    assigned: str | None = None  # the first in that order, up or not. None if no weights placed it
    overflow: tuple[str, ...] = ()  # the pools that it may still go to
    stays: bool = False  # part of its answer is out, so no other pool can give the rest
    replica: str | None = None
    refusal: Refusal | None = None
    hold: Hold = Hold()
    slo: Slo = NO_LIMITS
    priority: int = 0
    policy: str | None = None  # the one that decided
    pinned: str | None = None  # the only replica that can serve it
    tried: tuple[str, ...] = ()
    bounced: tuple[str, ...] = ()  # providers that sent it back
    attempts: int = 0
    entered: float = 0.0  # when it last joined the queue
    deadline: float = 0.0
    considered: float = 0.0  # when it was last offered to the policy
    sent: float = 0.0
    first: float | None = None  # when its first token came
    queued: float = 0.0  # seconds waited, over all attempts
    new_tokens: int = 0  # the part of the prompt not thought to be cached on `replica`
    predicted_ttft: float | None = None  # seconds from arrival


class Request(Struct, frozen=True, eq=False, kw_only=True):
    """A policy may rely on `model`, `prompt_tokens`, `tenant`, `session`, `slo` and `waited_s`."""

    arrived: float
    model: str
    prompt_tokens: int  # an estimate unless the prompt is token ids
    parts: Sequence[Part] = ()  # what the estimate was made from, if `usage` will count just that
    body_bytes: int = 0
    blocks: Sequence[int] = ()  # the prompt's chain of prefix hashes
    block_tokens: float = 128.0
    max_tokens: int | None = None  # a cap, never the answer's length
    choices: int = 1
    stream: bool = True
    generates: bool = True  # False where the work is all prefill: embeddings, rerank, score
    weightless: bool = False  # no engine work, as for tokenize: placed at once, past caps and policy
    api: Api | None = None  # by which an external pool could serve it; None keeps it in the fleet
    remote: bool = False  # another gateway's
    retries: int = 0  # how often its caller has sent it before
    tenant: str | None = None
    session: str | None = None  # any request that generates has one, since it may be a first turn
    turn: int = 0  # earlier turns of its session; the same prompt again is not one
    parent: str | None = None  # the session that a subagent or a side request works for
    named: bool = False  # its client named its session
    service_class: str | None = None
    progress: Progress = field(default_factory=Progress)
    placement: Placement = field(default_factory=Placement)

    @property
    def slo(self) -> Slo:
        return self.placement.slo

    @property
    def served_by(self) -> str | None:
        """Its replica, without the rank where that is not known."""
        replica = self.placement.replica
        return server_of(replica) if replica and self.progress.any_rank else replica

    @property
    def waited_s(self) -> float:
        """Seconds since it arrived."""
        return self.placement.considered - self.arrived
