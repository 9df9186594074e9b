"""What agents got done in a window, and how long their sessions waited and took."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from gateway.core.record import Record
from loadtest.studies.summary import latency, ratio
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.model import end_s, main_session


class SessionCounts(Struct):
    """Of the sessions that ended in the window."""

    finished: int = 0
    at_context: int = 0  # their next turn was beyond the model's context
    abandoned: int = 0  # a turn was refused or failed


@dataclass
class AgentTally:
    """One window of one run."""

    agents: int
    window_s: float
    turns: int = 0
    reusable: float = 0.0  # the share of prompt tokens that repeat their session's turn before
    waited_s: float = 0.0
    waits_ms: list[float] = field(default_factory=list)
    sessions_ms: list[float] = field(default_factory=list)
    endings: Counter[str] = field(default_factory=Counter)


def tally(records: Sequence[Record], workload: AgentWorkload, start_s: float, stop_s: float) -> AgentTally:
    """`records` are the whole run's. A turn counts where it ends, and a wait wherever its turn touches the window."""
    found = AgentTally(workload.concurrency or 1, stop_s - start_s, reusable=_reusable(records, start_s))
    played: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        played[main_session(record.session)].append(record)
        found.turns += record.outcome == "ok" and start_s <= end_s(record) <= stop_s
        if record.queue_ms is not None and end_s(record) >= start_s and record.arrival_s <= stop_s:
            found.waits_ms.append(record.queue_ms)
            sent_s = record.arrival_s + record.queue_ms / 1000
            found.waited_s += max(min(sent_s, stop_s) - max(record.arrival_s, start_s), 0.0)
    planned = Counter(request.main_session for request in workload.requests)
    for name, own in played.items():
        outcomes, last = {record.outcome for record in own}, max(map(end_s, own))
        if not start_s <= last <= stop_s or "cancelled" in outcomes:
            continue
        if outcomes != {"ok"}:
            found.endings["abandoned"] += 1
        elif len(own) == planned[name]:
            found.endings["at_context" if name in workload.cut else "finished"] += 1
            found.sessions_ms.append((last - min(record.arrival_s for record in own)) * 1000)
    return found


def _reusable(records: Sequence[Record], start_s: float) -> float:
    latest: dict[str | None, Record] = {}
    repeated = prompts = 0
    for record in (record for record in records if record.outcome == "ok"):
        before, tokens = latest.get(record.session), record.input_tokens or 0
        latest[record.session] = record
        if record.arrival_s >= start_s:
            prompts += tokens
            if before and tokens > (before.input_tokens or 0):
                repeated += min((before.input_tokens or 0) + (before.output_tokens or 0), tokens - 1)
    return ratio(repeated, prompts)


def agent_figures(tallies: Sequence[AgentTally]) -> dict[str, Any]:
    """The fields of a Result, over one run or several."""
    if not tallies:
        return {}
    window_s, waits = sum(each.window_s for each in tallies), [ms for each in tallies for ms in each.waits_ms]
    waiting_share = min(ratio(sum(each.waited_s for each in tallies), tallies[0].agents * window_s), 1.0)
    return {
        "agents": tallies[0].agents,
        "turns_per_min": 60 * ratio(sum(each.turns for each in tallies), window_s),
        "session_wait_ms": latency(waits),
        "longest_wait_ms": max(waits, default=None),
        "waiting_share": waiting_share if waits else None,
        "session_time_ms": latency(ms for each in tallies for ms in each.sessions_ms),
        "sessions": SessionCounts(**sum((each.endings for each in tallies), Counter())),
    }
