"""Counting requests toward the pool that they were assigned to, and what the gateways' ledgers then say together.

Both arms run in every slice, so a ledger files arm `a` of slice `k` under 2k + a, and its groups of sessions likewise.
"""

from collections import Counter
from collections.abc import Iterable
from zlib import crc32

from gateway.core.record import Record
from gateway.experiment.split.interval import estimate_difference
from gateway.experiment.switchback.interval import Estimate
from gateway.experiment.switchback.ledger import Ledger, SliceTally
from gateway.experiment.switchback.plan import Plan
from gateway.experiment.switchback.results import Contrast, Results, SliceResult, winner

CANARY = 1
SESSION_GROUPS = 64
UNFINISHED_SHARE = 0.002  # so that one endless stream does not hold every later slice back


def count(ledger: Ledger, plan: Plan, arm: int, arrived: float, record: Record, good: bool) -> None:
    group = crc32(record.session.encode()) if record.session else ledger.arms[arm].offered
    sessions = ledger.sessions.setdefault(2 * (group % SESSION_GROUPS) + arm, SliceTally())
    for tally in ledger.slice(2 * plan.slice_at(arrived) + arm), sessions:
        tally.offered += 1
        tally.good += good
    ledger.arms[arm].add(record, good)


def count_unfinished(ledger: Ledger, plan: Plan, requests: Iterable[tuple[int, float]], now: float) -> None:
    """Each request is its arm and when it arrived."""
    ledger.unfinished = dict(Counter(2 * plan.slice_at(arrived) + arm for arm, arrived in requests))
    ledger.written = now


class SplitResults(Results):
    guarded = (CANARY,)  # the stable pool's load would only sink a canary

    def latest(self, count: int) -> list[SliceResult]:
        last = 2 * self.plan.slice_at(self.until) + 1
        first = max(2 * self.plan.slice_at(self.started), last + 1 - count)
        return [self.slice(number) for number in range(first, last + 1)]

    def compare(self) -> Contrast:
        slices = self._settled()
        arms = [[SliceTally(pair[arm].offered, pair[arm].good) for pair in slices] for arm in (0, 1)]
        attainment = estimate_difference(arms, [self._sessions(0), self._sessions(1)])
        if attainment.low is not None and attainment.high is not None:
            # However the unfinished end, they move an arm's attainment by no more than their share.
            unknown = sum(
                sum(s.unfinished for s in arm) / sum(s.offered + s.unfinished for s in arm)
                for arm in zip(*slices, strict=True)
            )
            attainment.low, attainment.high = max(attainment.low - unknown, -1.0), min(attainment.high + unknown, 1.0)
        return Contrast(len(slices), attainment, Estimate(), winner(attainment))

    def _measured_s(self, arm: int) -> float:
        return self.until - self.started

    def _settled(self) -> list[tuple[SliceResult, SliceResult]]:
        """The slices with traffic, up to the last at which nearly all requests so far have ended.

        None is skipped: refusals end at once and slow answers late, so picking among slices would pick by outcome.
        """
        reported = min([self.now, *(ledger.written for ledger in self._live() if ledger.written < self.until)])
        numbers = {number // 2 for ledger in self.ledgers for number in (*ledger.slices, *ledger.unfinished)}
        slices, settled, spare = [], 0, [0.0, 0.0]
        for number in sorted(numbers):
            if (number + 1) * self.plan.slice_s > reported:
                break
            pair = self.slice(2 * number), self.slice(2 * number + 1)
            if any(s.offered or s.unfinished for s in pair):
                slices.append(pair)
                spare = [
                    left + UNFINISHED_SHARE * s.offered - s.unfinished for left, s in zip(spare, pair, strict=True)
                ]
                settled = len(slices) if min(spare) >= 0 else settled
        return slices[:settled]

    def _sessions(self, arm: int) -> list[SliceTally]:
        groups = (
            [ledger.sessions[number] for ledger in self.ledgers if number in ledger.sessions]
            for number in range(arm, 2 * SESSION_GROUPS, 2)
        )
        return [SliceTally(sum(t.offered for t in group), sum(t.good for t in group)) for group in groups]
