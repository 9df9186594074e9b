"""What agents got done in a window, and how long their sessions waited and took."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from gateway.core.record import Record
from loadtest.studies.summary import Latency, latency
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.model import end_s


class SessionCounts(Struct):
    """Of the sessions that ended in the window."""

    finished: int = 0
    at_context: int = 0  # their next turn was beyond the model's context
    abandoned: int = 0  # a turn was refused or failed


class AgentFigures(Struct, kw_only=True):
    agents: int | None = None
    turns_per_min: float | None = None
    session_wait_ms: Latency | None = None
    session_time_ms: Latency | None = None
    sessions: SessionCounts | None = None


def agent_figures(records: Sequence[Record], workload: AgentWorkload, start_s: float, stop_s: float) -> AgentFigures:
    """`records` are the whole run's. A turn counts where it ends, and a wait wherever it touches the window."""
    touching = [record for record in records if end_s(record) >= start_s and record.arrival_s <= stop_s]
    turns = sum(record.outcome == "ok" and end_s(record) <= stop_s for record in touching)
    planned = Counter(_root(request.session) for request in workload.requests)
    played: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        played[_root(record.session)].append(record)
    counts, times = SessionCounts(), []
    for name, own in played.items():
        outcomes, last = {record.outcome for record in own}, max(map(end_s, own))
        if not start_s <= last <= stop_s or "cancelled" in outcomes:
            continue
        if outcomes != {"ok"}:
            counts.abandoned += 1
        elif len(own) == planned[name]:
            counts.at_context += name in workload.cut
            counts.finished += name not in workload.cut
            times.append((last - min(record.arrival_s for record in own)) * 1000)
    return AgentFigures(
        agents=workload.concurrency,
        turns_per_min=60 * turns / (stop_s - start_s) if stop_s > start_s else 0.0,
        session_wait_ms=latency(record.queue_ms for record in touching),
        session_time_ms=latency(times),
        sessions=counts,
    )


def _root(session: str | None) -> str:
    return (session or "").partition("/")[0]
