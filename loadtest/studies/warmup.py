"""Load before the measured window, so that it meets a busy engine and a cache that has none of its prompts."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from math import ceil, inf
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace as changed

from gateway.core.record import Record
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.model import Arrival, Workload, end_s, subset

LONGEST_DEFAULT_S = 30.0
BUSIEST = 1.5  # times the mean rate: a burst that opens a trace must not be played twice in a row
SEAM_S = 0.002  # no warm-up request is due this close to the window, so rounding cannot move one into it


def default_warmup(workload: Workload) -> float:
    if isinstance(workload, AgentWorkload):
        return workload.duration_s / 3 if workload.duration_s < inf else 0.0
    return min(workload.duration_s / 5, LONGEST_DEFAULT_S) if workload.duration_s < inf else SEAM_S


def warmed(workload: Workload, seconds: float) -> Workload:
    """The workload after a copy of its own opening with other prompts. A closed loop warms for a wave at least."""
    if not seconds:
        return workload
    if workload.concurrency:
        opening = workload.requests[: workload.concurrency]
    else:
        looped = repeated(workload, ceil(seconds / workload.duration_s))
        opening = [request for request in looped.requests if request.arrival_s < seconds - SEAM_S]
        opening = opening[-ceil(BUSIEST * workload.rate * seconds) :]
    lead = [changed(_other_prompt(request, -1), follows=None) for request in opening]
    rest = _shifted(workload.requests, 0.0 if workload.concurrency else seconds, len(lead))
    return replace(workload, requests=lead + rest, duration_s=workload.duration_s + seconds)


def warmed_by_sessions(workload: Workload, seconds: float) -> Workload:
    """As `warmed`, but the warm-up's sessions run on into the window, so that it meets every turn at its full rate."""
    looped = repeated(workload, ceil(seconds / workload.duration_s))
    begun = [turns for turns in looped.sessions() if looped.requests[turns[0]].arrival_s < seconds - SEAM_S]
    lead = [_other_prompt(turn, -1) for turn in subset(looped.requests, sorted(chain.from_iterable(begun)))]
    rest = _shifted(workload.requests, seconds, len(lead))
    return replace(workload, requests=lead + rest, duration_s=workload.duration_s + seconds)


class Window(NamedTuple):
    """The measured part of a run. The times of its records count from `start_s`."""

    records: list[Record]
    start_s: float
    length_s: float
    carried: Sequence[Record] = ()  # requests of the warm-up that were still running


def without_warmup(records: Sequence[Record], run_s: float, seconds: float, concurrency: int | None) -> Window:
    if not seconds:
        return Window(list(records), 0.0, run_s)
    first = max(bisect_left(records, seconds - SEAM_S / 2, key=lambda record: record.arrival_s), concurrency or 0)
    if not (kept := records[first:]):
        return Window([], seconds, 0.0)
    start_s = kept[0].arrival_s if concurrency else seconds
    return Window(
        [changed(record, arrival_s=round(max(record.arrival_s - start_s, 0.0), 6)) for record in kept],
        start_s,
        _closed_window(kept, concurrency) if concurrency else max(run_s - seconds, SEAM_S),
        [
            changed(record, arrival_s=record.arrival_s - start_s)
            for record in records[:first]
            if end_s(record) > start_s
        ],
    )


def between(records: Sequence[Record], start_s: float, stop_s: float) -> Window:
    running = (record for record in records if record.arrival_s >= start_s or end_s(record) > start_s)
    moved = [changed(record, arrival_s=round(record.arrival_s - start_s, 6)) for record in running]
    first = bisect_left(moved, 0.0, key=lambda record: record.arrival_s)
    return Window(moved[first:], start_s, max(stop_s - start_s, SEAM_S), moved[:first])


def repeated(workload: Workload, plays: int) -> Workload:
    """The workload played several times over, with new prompts each time. A closed loop keeps its duration."""
    requests = list(workload.requests)
    period_s = 0.0 if workload.concurrency else workload.duration_s
    for play in range(1, plays):
        again = [_other_prompt(request, play) for request in workload.requests]
        requests += _shifted(again, play * period_s, len(requests))
    return replace(workload, requests=requests, duration_s=workload.duration_s + max(plays - 1, 0) * period_s)


def _closed_window(records: Sequence[Record], clients: int) -> float:
    """Each client's time from its first start to its last end. A fixed window would cut through a wave."""
    ends = sorted(map(end_s, records))
    return max(fmean(ends[-clients:]) - fmean(record.arrival_s for record in records[:clients]), SEAM_S)


def _shifted(requests: list[Arrival], seconds: float, places: int) -> list[Arrival]:
    return [
        changed(r, arrival_s=r.arrival_s + seconds, follows=None if r.follows is None else r.follows + places)
        if seconds or r.follows is not None
        else r
        for r in requests
    ]


def _other_prompt(request: Arrival, play: int) -> Arrival:
    hash_ids = tuple(hash((play, block)) % 2**53 for block in request.hash_ids)
    body = request.body and request.body | {"cache_salt": f"play{play}"}
    return changed(request, hash_ids=hash_ids, body=body)
