"""Counting requests toward the pool that they were assigned to, and what the gateways' ledgers then say together.

Both arms run in every slice, so a ledger files arm `a` of slice `k` under 2k + a, and its groups of sessions likewise.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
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
        arms, unfinished = self._settled()
        groups = _summed(ledger.sessions for ledger in self.ledgers)
        sessions = [[tally for number, tally in sorted(groups.items()) if number % 2 == arm] for arm in (0, 1)]
        attainment = estimate_difference(arms, sessions)
        if attainment.low is not None and attainment.high is not None:
            # However the unfinished end, they move an arm's attainment by no more than their share.
            unknown = sum(n / (n + sum(s.offered for s in arm)) for n, arm in zip(unfinished, arms, strict=True) if n)
            attainment.low, attainment.high = max(attainment.low - unknown, -1.0), min(attainment.high + unknown, 1.0)
        return Contrast(len(arms[0]), attainment, Estimate(), winner(attainment))

    def _measured_s(self, arm: int) -> float:
        return self.until - self.started

    def _settled(self) -> tuple[list[list[SliceTally]], tuple[int, int]]:
        """Each arm's slices with traffic, up to the last by which nearly all requests ended, and how many did not.

        None is skipped: refusals end at once and slow answers late, so picking among slices would pick by outcome.
        """
        live, tallies, empty = self._live(), _summed(ledger.slices for ledger in self.ledgers), SliceTally()
        reported = min([self.now, *(ledger.written for ledger in live if ledger.written < self.until)])
        running = dict(sum((Counter(ledger.unfinished) for ledger in live), Counter[int]()))
        arms: list[list[SliceTally]] = [[], []]
        offered, waited, settled, unfinished = [0, 0], [0, 0], 0, (0, 0)
        for number in sorted({number // 2 for number in (*tallies, *running)}):
            if (number + 1) * self.plan.slice_s > reported:
                break
            for arm in 0, 1:
                arms[arm].append(tally := tallies.get(2 * number + arm, empty))
                offered[arm] += tally.offered
                waited[arm] += running.get(2 * number + arm, 0)
            if waited[0] <= UNFINISHED_SHARE * offered[0] and waited[1] <= UNFINISHED_SHARE * offered[1]:
                settled, unfinished = len(arms[0]), (waited[0], waited[1])
        return [arm[:settled] for arm in arms], unfinished


def _summed(parts: Iterable[Mapping[int, SliceTally]]) -> dict[int, SliceTally]:
    """Over the gateways, without those that are empty."""
    sums: dict[int, SliceTally] = {}
    for part in parts:
        for number, tally in part.items():
            if known := sums.get(number):
                sums[number] = SliceTally(known.offered + tally.offered, known.good + tally.good)
            elif tally.offered:
                sums[number] = tally
    return sums
