"""Load before the measured window, so that it meets a busy engine and a cache that has none of its prompts."""

from collections.abc import Sequence
from dataclasses import replace
from math import ceil, inf
from statistics import fmean

from msgspec.structs import replace as changed

from gateway.core.record import Record
from loadtest.studies.summary import end_s
from loadtest.workload.model import Request, Workload

LONGEST_DEFAULT_S = 30.0
SEAM_S = 0.002  # no warm-up request is due this close to the window, so rounding cannot move one into it


def default_warmup(workload: Workload) -> float:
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
    lead = [changed(_other_prompt(request, -1), follows=None) for request in opening]
    rest = _shifted(workload.requests, 0.0 if workload.concurrency else seconds, len(lead))
    return replace(workload, requests=lead + rest, duration_s=workload.duration_s + seconds)


def without_warmup(
    records: Sequence[Record], window_s: float, seconds: float, concurrency: int | None
) -> tuple[list[Record], float, float]:
    """The measured records with their times counted from the window's start, that start, and the window's length."""
    if not seconds:
        return list(records), 0.0, window_s
    kept = [record for record in records[concurrency or 0 :] if record.arrival_s >= seconds - SEAM_S / 2]
    if not kept:
        return [], seconds, 0.0
    start_s = kept[0].arrival_s if concurrency else seconds
    length_s = _closed_window(kept, concurrency) if concurrency else max(window_s - seconds, SEAM_S)
    return [changed(r, arrival_s=round(max(r.arrival_s - start_s, 0.0), 6)) for r in kept], start_s, length_s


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


def _shifted(requests: list[Request], seconds: float, places: int) -> list[Request]:
    return [
        changed(r, arrival_s=r.arrival_s + seconds, follows=None if r.follows is None else r.follows + places)
        if seconds or r.follows is not None
        else r
        for r in requests
    ]


def _other_prompt(request: Request, play: int) -> Request:
    hash_ids = tuple(hash((play, block)) % 2**53 for block in request.hash_ids)
    body = request.body and request.body | {"cache_salt": f"play{play}"}
    return changed(request, hash_ids=hash_ids, body=body)
