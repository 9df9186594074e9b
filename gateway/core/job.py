"""A request as the dispatcher sees it."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from gateway.core.slo import NO_LIMITS, Slo

if TYPE_CHECKING:
    from gateway.core.replica import Replica


class Usage(NamedTuple):
    """The replica's own token counts for a whole response."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int | None = None


class Refusal(NamedTuple):
    reason: str  # from a fixed vocabulary, so it can label a metric
    message: str
    retry_after: int = 1
    status: int = 503


class Job(msgspec.Struct, eq=False, kw_only=True):
    # Set by the driver before `Dispatcher.arrive`.
    arrived: float
    model: str
    prompt_tokens: int  # an estimate unless the prompt is token ids
    text_bytes: int = 0  # if the prompt is all text; teaches the size estimate
    body_bytes: int = 0
    blocks: Sequence[int] = ()  # the prompt's chain of prefix hashes
    block_tokens: float = 128.0
    max_tokens: int | None = None  # a cap, never the answer's length
    choices: int = 1
    stream: bool = True
    generates: bool = True  # False where the work is all prefill: embeddings, rerank, score
    weightless: bool = False  # no engine work, as for tokenize: placed at once, past caps and policy
    tenant: str | None = None
    share: float = 1.0  # the tenant's weight in the queue
    service_class: str | None = None
    pinned: str | None = None  # the only replica that can serve it
    owner: Any = None  # the driver's own handle

    # The progress cell: the meter writes it and the dispatcher only reads it. `retry` zeroes it.
    events: int = 0  # outputs seen, over all choices
    last_event: float = 0.0

    # The dispatcher's answer: one of `replica` and `refusal`.
    replica: Replica | None = None
    refusal: Refusal | None = None
    slo: Slo = NO_LIMITS
    policy: str | None = None  # the one that decided
    attempts: int = 0
    sent: float = 0.0
    queued: float = 0.0  # seconds waited, over all attempts
    new_tokens: int = 0  # the part of the prompt not thought to be cached on `replica`
    predicted_ttft: float | None = None  # seconds from arrival

    # The dispatcher's own.
    priority: int = 0
    first_limit: float = inf  # seconds from arrival within which its prefill has to end
    pace: float = inf  # seconds that each token may take
    tried: tuple[str, ...] = ()
    entered: float = 0.0  # when it last joined the queue
    deadline: float = 0.0
    late: bool = False  # it can no longer meet its SLO, so nothing waits behind it
    memo: Any = None  # the policy's, while it waits
    remote: bool = False  # another gateway's
    shared: int | None = None  # the hash at which its cached prefix ends

    # The timeline's own.
    first: float | None = None  # when its first token came
    expected: float = 0.0  # when it would come, by the engine's work alone
    origin: float = 0.0  # the replica's chunk clock one chunk before it came; until then, when the request was sent
    paced_from: float = inf  # with g tokens it is on pace if the next comes by this time + g * `pace`
    prefill: float = 0.0  # predicted seconds
    launches: bool = False  # its prefill does not share a step with the one before
    mark: Any = None  # the replica's totals when it was sent, if it is not streamed
