"""What the gateways' ledgers say together: each arm's figures, their difference, a winner, and the guardrail."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import ClassVar, NamedTuple

import msgspec

from gateway.experiment.switchback.interval import Estimate, estimate_mean
from gateway.experiment.switchback.ledger import Ledger
from gateway.experiment.switchback.plan import Plan
from gateway.experiment.switchback.tally import Figures

SILENT_AFTER = 10.0  # seconds without news, after which a gateway's unfinished requests are no longer awaited
UNFINISHED_SHARE = 0.02  # so that one endless stream does not hold a slice back
GUARDRAIL_REQUESTS = 20
GUARDRAIL_SLICES = 100
GUARDRAIL_SIGMAS = 3.0


class SliceResult(NamedTuple):
    number: int
    offered: int
    good: int
    unfinished: int


class ArmResult(Figures):
    name: str
    policy: str | None
    settings: dict[str, object]


class Contrast(NamedTuple):
    """The second arm minus the first."""

    pairs: int
    attainment: Estimate
    goodput_rps: Estimate
    winner: int | None


@dataclass(frozen=True)
class Results:
    plan: Plan
    ledgers: Sequence[Ledger]
    started: float
    until: float  # the experiment's end, or now
    now: float
    guarded: ClassVar[tuple[int, ...]] = (0, 1)  # the arms that the guardrail may stop

    def slice(self, number: int) -> SliceResult:
        tallies = [ledger.slices[number] for ledger in self.ledgers if number in ledger.slices]
        unfinished = sum(ledger.unfinished.get(number, 0) for ledger in self._live())
        return SliceResult(number, sum(t.offered for t in tallies), sum(t.good for t in tallies), unfinished)

    def latest(self, count: int) -> list[SliceResult]:
        last = self.plan.slice_at(self.until)
        first = max(self.plan.slice_at(self.started), last + 1 - count)
        return [self.slice(number) for number in range(first, last + 1)]

    def arm(self, index: int) -> ArmResult:
        figures = Figures.of([ledger.arms[index] for ledger in self.ledgers], self._measured_s(index))
        settings = msgspec.to_builtins(self.plan.arms[index])
        name, policy = settings.pop("name"), settings.pop("policy", None)
        return ArmResult(**msgspec.structs.asdict(figures), name=name, policy=policy, settings=settings)

    def compare(self) -> Contrast:
        """A pair of slices is one observation, however many requests it had."""
        pairs = list(self._pairs())
        attainment = estimate_mean(_attainment_gains(pairs), bound=1.0)
        goodput = estimate_mean([(b.good - a.good) / self.plan.measured_s for a, b in pairs])
        deciding = attainment if self.plan.metric == "attainment" else goodput
        return Contrast(len(pairs), attainment, goodput, winner(deciding))

    def breach(self) -> int | None:
        """The arm that is below the guardrail, by more than chance, over some run of its latest slices.

        Unfinished requests count as good: refusals end at once and good requests slowly.
        """
        floor = self.plan.guardrail
        if not floor:
            return None
        requests, good = [0, 0], [0, 0]
        for latest in reversed(self.latest(GUARDRAIL_SLICES)):
            arm = self.plan.arm_of(latest.number)
            requests[arm] += latest.offered + latest.unfinished
            good[arm] += latest.good + latest.unfinished
            chance = GUARDRAIL_SIGMAS * sqrt(requests[arm] * floor * (1 - floor))
            below = good[arm] < floor * requests[arm] - chance
            if below and requests[arm] >= GUARDRAIL_REQUESTS and arm in self.guarded:
                return arm
        return None

    def _live(self) -> list[Ledger]:
        return [ledger for ledger in self.ledgers if ledger.written > self.now - SILENT_AFTER]

    def _served(self) -> set[int]:
        return {number for ledger in self.ledgers for number in ledger.slices}

    def _measured_s(self, arm: int) -> float:
        return sum(self._seconds(number) for number in self._served() if self.plan.arm_of(number) == arm)

    def _seconds(self, number: int) -> float:
        start, end = self.plan.window(number)
        return max(0.0, min(end, self.until) - max(start, self.started))

    def _pairs(self) -> Iterator[list[SliceResult]]:
        """Pairs, in the order of the arms, that ran whole, had traffic, and have seen their requests end."""
        plan, served = self.plan, self._served()
        reported = min([self.until, *(ledger.written for ledger in self._live())])
        for first in sorted(number for number in served if number % 2 == 0 and number + 1 in served):
            if plan.window(first)[0] < self.started or plan.window(first + 1)[1] > reported:
                continue
            pair = [self.slice(first), self.slice(first + 1)]
            if any(s.offered for s in pair) and all(s.unfinished <= UNFINISHED_SHARE * s.offered for s in pair):
                yield pair[::-1] if plan.arm_of(first) else pair


def _attainment_gains(pairs: Sequence[Sequence[SliceResult]]) -> list[float]:
    """A value for each pair, whose mean is the difference between the arms' attainment over all their requests.

    Each slice is credited with its good requests beyond what both arms average. Busy slices so weigh more than quiet
    ones, and swapping a pair's slices only flips its sign, which is what makes the test fair.
    """
    first, second = (sum(pair[arm].offered for pair in pairs) for arm in (0, 1))
    if not first or not second:
        return []
    average = sum(a.good + b.good for a, b in pairs) / (first + second)
    typical_slice = 2 * first * second / (first + second) / len(pairs)
    return [(b.good - a.good - average * (b.offered - a.offered)) / typical_slice for a, b in pairs]


def winner(difference: Estimate) -> int | None:
    if difference.low is not None and difference.low > 0:
        return 1
    return 0 if difference.high is not None and difference.high < 0 else None
