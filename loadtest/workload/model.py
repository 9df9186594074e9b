"""What every target is asked to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import Record

MAX_REQUESTS = 1_000_000  # in one workload, which is held in memory


class TooManyRequestsError(InputError):
    def __init__(self, subject: str) -> None:
        super().__init__(
            f"{subject} over {MAX_REQUESTS:,} requests, the most in one run; cut it with --duration or --limit"
        )


class Arrival(msgspec.Struct, frozen=True, gc=False):
    arrival_s: float
    input_tokens: int
    output_tokens: int
    hash_ids: Sequence[int] = ()  # equal leading ids mean a shared prefix; the last block may be partial
    block_tokens: int = 512
    stream: bool = True
    service_class: str | None = None
    tenant: str | None = None
    follows: int | None = None  # index of the session's previous turn: this one is due `think_s` after that ends
    think_s: float = 0.0
    body: dict[str, Any] | None = None  # a real request body; the token counts are then estimates
    # Only the twin reads these two.
    bytes_per_token: float = 4.0  # of the prompt: English 4, Chinese 3, base64 1.4
    silent_tokens: int = 0  # the answer's last, which a tool parser holds back until it ends; never its first
    # Of an agent's turn.
    session: str | None = None  # a subagent's is its parent's, a slash and a number
    joins: tuple[int, ...] = ()  # indices of subagents' last turns, which it waits for as for `follows`
    answer_ids: Sequence[int] = ()  # the blocks after `hash_ids` that its answer completes
    base: int | None = None  # index of the turn whose prompt and answer it begins with; else it begins with tools
    repeated: int = 0  # tokens of those
    route: str | None = None  # of `body`, where its fields do not tell

    @property
    def main_session(self) -> str:
        return main_session(self.session)

    @property
    def recorded_ids(self) -> list[int] | None:
        """An agent's would fill the memory, and its `session` says what it repeats."""
        return None if self.session else list(self.hash_ids) or None


@dataclass(frozen=True)
class Workload:
    """Open loop: `requests` in order of arrival. Closed loop: `concurrency` clients each take the next session."""

    requests: list[Arrival]
    duration_s: float  # the arrival window; a closed loop starts nothing after it, and may leave it infinite
    concurrency: int | None = None
    dropped: int = 0  # rows beyond the model's context
    drawn: int = 0  # rows whose unknown lengths were drawn from the served ones
    notes: tuple[str, ...] = ()
    retries: int = 0  # how often a caller may send a request again, by the rule in `retry`

    @property
    def rate(self) -> float:
        """Requests a second that an open loop offers."""
        return len(self.requests) / self.duration_s

    def faster(self, speed: float) -> "Workload":
        requests = [msgspec.structs.replace(r, arrival_s=r.arrival_s / speed) for r in self.requests]
        return replace(self, requests=requests, duration_s=self.duration_s / speed)

    def classed(self, tenant_classes: Mapping[str, str]) -> "Workload":
        """A request that names no class takes its tenant's."""
        if not tenant_classes:
            return self
        requests = [
            msgspec.structs.replace(r, service_class=r.service_class or tenant_classes.get(r.tenant or ""))
            for r in self.requests
        ]
        return replace(self, requests=requests)

    def sessions(self) -> list[list[int]]:
        """The indices of each session's turns. A request that follows none opens a session."""
        sessions: list[list[int]] = []
        session_of: list[list[int]] = []
        for index, request in enumerate(self.requests):
            if request.follows is None:
                sessions.append([])
            session_of.append(sessions[-1] if request.follows is None else session_of[request.follows])
            session_of[index].append(index)
        return sessions

    def within(self, context: int | None) -> "Workload":
        """Without the rows that a model with this context limit would reject."""
        if context is None or all(_length(request) <= context for request in self.requests):
            return self
        kept = subset(self.requests, [i for i, request in enumerate(self.requests) if _length(request) <= context])
        if not kept:
            shortest = min(map(_length, self.requests))
            raise InputError(
                f"no request fits the model's context of {context:,} tokens: the shortest needs {shortest:,}"
            )
        dropped = len(self.requests) - len(kept)
        note = f"Dropped {dropped:,} of {len(self.requests):,} requests, beyond the context of {context:,} tokens."
        return replace(self, requests=kept, dropped=self.dropped + dropped, notes=(*self.notes, note))

    def window(self, records: Sequence[Record]) -> float:
        """The seconds over which a run's requests arrived, which goodput is divided by."""
        if self.concurrency is None:
            return max(self.duration_s, max((record.arrival_s for record in records), default=0.0))
        if len(records) < len(self.requests) and self.duration_s < float("inf"):
            return self.duration_s
        return min(self.duration_s, max(map(end_s, records), default=0.0)) or 1.0


def main_session(session: str | None) -> str:
    """The one that a subagent works for, or itself."""
    return (session or "").partition("/")[0]


def end_s(record: Record) -> float:
    return record.arrival_s + record.lasted_s


def subset(requests: Sequence[Arrival], indices: Sequence[int]) -> list[Arrival]:
    """The requests at `indices`, relinked. A turn whose predecessor is left out opens a session of its own."""
    position = {old: new for new, old in enumerate(indices)}
    chosen = (requests[index] for index in indices)
    return [r if r.follows is None else msgspec.structs.replace(r, follows=position.get(r.follows)) for r in chosen]


def _length(request: Arrival) -> int:
    return request.input_tokens + request.output_tokens
