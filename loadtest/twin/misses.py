"""Counts a run's misses as soon as each is certain, so that a hopeless run can stop early."""

from collections.abc import Callable
from functools import partial
from math import inf

from gateway.core.record import Record
from gateway.core.slo import Slo
from loadtest.twin.call import SimCall
from loadtest.twin.clock import Clock
from loadtest.twin.conditions import Conditions
from loadtest.workload.model import Arrival, Workload

ROUNDING_S = 1e-5  # more than a record's times are rounded by


class Misses:
    """Calls `give_up` once more have missed than the conditions allow. `open_calls` has each caller's last attempt."""

    def __init__(
        self,
        workload: Workload,
        conditions: Conditions,
        clock: Clock,
        open_calls: dict[int, SimCall],
        give_up: Callable[[], None],
    ) -> None:
        self._requests_left = (conditions.give_up or 0.0) * len(workload.requests)
        self._tokens_left = (conditions.give_up_tokens or 0.0) * sum(map(_tokens, workload.requests))
        self._clock, self._open, self._give_up = clock, open_calls, give_up
        self._counted: set[int] = set()

    def watch(self, call: SimCall, slo: Slo) -> None:
        self._check(call.index, slo.at(call.arrival.input_tokens), self._clock.now)

    def ended(self, call: SimCall, record: Record) -> None:
        if record.outcome != "invalid" and call.request.slo.miss(record):
            self._count(call)

    def _check(self, index: int, slo: Slo, now: float) -> None:
        if call := self._open.get(index):
            deadline = _deadline(call, slo) + ROUNDING_S
            if now >= deadline:
                self._count(call)
            elif deadline < inf:
                self._clock.at(deadline, partial(self._check, index, slo))

    def _count(self, call: SimCall) -> None:
        if call.index not in self._counted:
            self._counted.add(call.index)
            self._requests_left -= 1
            self._tokens_left -= _tokens(call.arrival)
            if self._requests_left < 0 and self._tokens_left < 0:
                self._give_up()


def _deadline(call: SimCall, slo: Slo) -> float:
    """When it has missed, unless it has ended or had its first token by then."""
    tokens = call.arrival.output_tokens
    if not call.arrival.stream:
        return call.began + slo.whole_limit(tokens)
    first_by, end_by = call.began + (slo.ttft or inf), call.began + (slo.e2e or inf)
    if call.first is None or call.first > first_by + ROUNDING_S:
        return min(first_by, end_by)
    return min(end_by, call.first + slo.tpot * (tokens - 1)) if slo.tpot and tokens > 1 else end_by


def _tokens(arrival: Arrival) -> int:
    return arrival.input_tokens + arrival.output_tokens
