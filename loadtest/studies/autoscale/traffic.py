"""A workload as the autoscaling study sees it: totals for each sync period, and the requests of any stretch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from gateway.core.errors import InputError
from loadtest.studies.autoscale.hpa import SYNC_S, Floats, syncs
from loadtest.twin.fleet import ReplicaSpec
from loadtest.workload.model import Arrival, Workload

DAY_S = 86400.0
LONGEST_S = 62 * DAY_S


@dataclass(frozen=True)
class Totals:
    requests: Floats  # in each sync period
    work: Floats  # replica-seconds offered a second, in each sync period

    @property
    def tuning(self) -> range:
        """The periods of the first half, or of its whole days if it has any."""
        half, day = len(self.work) // 2, syncs(DAY_S)
        return range(half - half % day or half)

    @property
    def held_out(self) -> range:
        return range(self.tuning.stop, len(self.work))

    def count(self, part: range) -> int:
        return int(self.requests[part.start : part.stop].sum())


@dataclass(frozen=True)
class Traffic(Totals):
    between: Callable[[float, float], list[Arrival]]

    @property
    def totals(self) -> Totals:
        """Light enough to send to a worker."""
        return Totals(self.requests, self.work)


def work_of(requests: Sequence[Arrival], replica: ReplicaSpec) -> Floats:
    """Roughly the GPU seconds of each request. Only proportions matter: the twin finds how much a replica bears."""
    costs = replica.profile.costs
    prompt, output = np.array([(request.input_tokens, request.output_tokens) for request in requests], dtype=float).T
    prefill_ns = prompt * (1000 * costs.token_us + costs.attention_ns * prompt / 2)
    decode_ns = output * (1000 * costs.sequence_us + costs.context_ns * (prompt + output / 2))
    seconds: Floats = (prefill_ns + decode_ns + 1e5) * 1e-9 / replica.speed
    return seconds


def open_loop(workload: Workload) -> list[Arrival]:
    """Each request at a time of its own, a session's later turns at the times expected for them."""
    if workload.concurrency:
        raise InputError(
            "a closed loop sends only what the fleet can take, so nothing would scale; give --rate or a trace"
        )
    requests = (request if request.follows is None else replace(request, follows=None) for request in workload.requests)
    return sorted(requests, key=lambda request: request.arrival_s)


def by_period(times: Floats, weights: Floats | None, periods: int) -> Floats:
    return np.bincount(np.minimum(times // SYNC_S, periods - 1).astype(int), weights, periods).astype(float)


def recorded(workload: Workload, replica: ReplicaSpec) -> Traffic:
    requests = open_loop(workload)
    times = [request.arrival_s for request in requests]
    if (seconds := max(workload.duration_s, times[-1] + 1e-6)) > LONGEST_S:
        raise InputError(f"the workload spans more than {LONGEST_S / DAY_S:.0f} days; give --duration or --speed")
    periods, at = max(syncs(seconds), 2), np.array(times)
    traffic = Traffic(
        by_period(at, None, periods),
        by_period(at, work_of(requests, replica), periods) / SYNC_S,
        lambda start, end: requests[bisect_left(times, start) : bisect_left(times, end)],
    )
    if min(traffic.count(traffic.tuning), traffic.count(traffic.held_out)) < 2:
        raise InputError(
            "one half of the workload is for tuning and the other for checking, so each needs requests, and the whole "
            f"at least {2 * SYNC_S:.0f} s; give a longer one, or build two days from it with --day-peak"
        )
    return traffic
