"""What one gateway measured in one experiment. Only its writer changes a ledger, so sharing one is idempotent."""

from collections import Counter
from collections.abc import Iterable

import msgspec

from gateway.core.record import Record
from gateway.experiment.switchback.plan import Plan
from gateway.experiment.switchback.tally import Tally


class SliceTally(msgspec.Struct, array_like=True, gc=False):
    offered: int = 0
    good: int = 0


class Ledger(msgspec.Struct):
    since: float  # when this gateway began to follow the plan
    written: float = 0.0  # when `unfinished` was counted
    slices: dict[int, SliceTally] = {}  # every slice it served, idle ones too
    unfinished: dict[int, int] = {}  # requests still under way, by slice
    arms: tuple[Tally, Tally] = msgspec.field(default_factory=lambda: (Tally(), Tally()))
    sessions: dict[int, SliceTally] = {}  # by group of sessions, in a test of pools

    def slice(self, number: int) -> SliceTally:
        return self.slices.get(number) or self.slices.setdefault(number, SliceTally())

    def add(self, plan: Plan, arrived: float, record: Record, good: bool) -> None:
        """Count an offered request that has ended toward the slice it arrived in."""
        number = plan.measured_slice(arrived)
        if number is None:
            return
        tally = self.slice(number)
        tally.offered += 1
        tally.good += good
        self.arms[plan.arm_of(number)].add(record, good)

    def count_unfinished(self, plan: Plan, arrivals: Iterable[float], now: float) -> None:
        numbers = Counter(map(plan.measured_slice, arrivals))
        self.unfinished = {number: count for number, count in numbers.items() if number is not None}
        self.written = now
