"""The rate-level model: a fleet under a scaler, one sync period at a step, with no single request in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil, exp
from typing import NamedTuple

import numpy as np

from loadtest.parallel import worked
from loadtest.studies.autoscale.curves import Curves
from loadtest.studies.autoscale.findings import Scaler
from loadtest.studies.autoscale.hpa import SYNC_S, Cluster, Counts, Floats, Hpa
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.traffic import Totals
from loadtest.studies.autoscale.trials import SIGNAL_MEMORY_S

PERIOD_WORK = 1 / 8000  # to score one scaler for one period, as a share of a request in the twin
TOLD_PERIODS = 100


@dataclass(frozen=True)
class Course:
    """How one scaler fared, for each sync period from `start`."""

    start: int
    offered: Floats
    good: Floats
    ready: Floats
    paid: Floats  # replicas, with those that are starting or draining

    @property
    def attainment(self) -> float:
        return float(self.good.sum() / self.offered.sum()) if self.offered.any() else 1.0

    @property
    def replica_hours(self) -> float:
        return float(self.paid.sum()) * SYNC_S / 3600

    def over(self, part: range) -> "Course":
        kept = slice(part.start - self.start, part.stop - self.start)
        return Course(part.start, self.offered[kept], self.good[kept], self.ready[kept], self.paid[kept])


class Period(NamedTuple):
    """With an entry for each scaler."""

    good: Floats
    ready: Counts
    paid: Floats


@dataclass(frozen=True)
class RateModel:
    traffic: Totals
    curves: Curves
    cluster: Cluster
    seed: int

    def score(self, scalers: Sequence[Scaler], part: range) -> tuple[Floats, Floats]:
        """The attainment and the replica-hours of each scaler."""
        good, paid = np.zeros(len(scalers)), np.zeros(len(scalers))
        for number, period in enumerate(self._periods(scalers, part, self.needed(part.start)), 1):
            good += period.good
            paid += period.paid
            if not number % TOLD_PERIODS:
                worked(TOLD_PERIODS * len(scalers) * PERIOD_WORK)
        return good / self.traffic.count(part), paid * SYNC_S / 3600

    def courses(self, scalers: Sequence[Scaler], part: range, replicas: int | None = None) -> list[Course]:
        periods = self._periods(scalers, part, replicas or self.needed(part.start))
        good, ready, paid = np.array(list(periods), dtype=float).transpose(1, 2, 0)
        offered = self.traffic.requests[part.start : part.stop]
        return [Course(part.start, offered, *series) for series in zip(good, ready, paid, strict=True)]

    def foresight(self, part: range, target: float, most: int) -> Course:
        """A floor: the load is known beforehand, replicas start at once, and misses fall where they save the most."""
        offered, work = (series[part.start : part.stop] for series in (self.traffic.requests, self.curves.strain))
        sizes = np.arange(1, most + 1, dtype=np.int16)[:, None]
        good = offered * self.curves.attainment[self.curves.cell(sizes, work / sizes)]

        def plan(price: float) -> Course:
            """`price` is what one good request is worth, in replicas for a period."""
            best = (exp(price) * good - sizes).argmax(axis=0)
            return Course(part.start, offered, good[best, np.arange(len(work))], best + 1.0, best + 1.0)

        low, high = -20.0, 10.0
        while high - low > 1e-4:
            middle = (low + high) / 2
            low, high = (low, middle) if plan(middle).attainment >= target else (middle, high)
        return plan(high)

    def needed(self, period: int) -> int:
        """Replicas for the load of the minute from this period."""
        return min(max(ceil(self.curves.strain[period : period + 4].mean() / self.curves.knee), 1), 10_000)

    def _periods(self, scalers: Sequence[Scaler], part: range, replicas: int) -> Iterator[Period]:
        curves, hpa = self.curves, Hpa(scalers, self.cluster, replicas)
        watched = np.array([list(SIGNALS).index(scaler.signal) for scaler in scalers])
        counts_backlog = np.array([scaler.signal in ("inflight", "waiting") for scaler in scalers])
        reach = np.array([np.inf if scaler.signal == "demand" else curves.throughput or np.inf for scaler in scalers])
        requests_per_work = self.traffic.requests.sum() / self.traffic.work.sum()
        random, keep = np.random.default_rng(self.seed), exp(-SYNC_S / SIGNAL_MEMORY_S)
        recent, backlog, before = self.traffic.work[part.start], np.zeros(len(scalers)), hpa.ready
        for period in part:
            work, ready = self.traffic.work[period], hpa.ready
            share = curves.attainment[curves.cell(ready, (curves.strain[period] + backlog) / ready)]
            draining = np.maximum(before - ready, 0) * curves.drain_s / SYNC_S
            yield Period(self.traffic.requests[period] * share, ready, hpa.pods + draining)
            if curves.throughput:
                backlog = np.maximum(backlog + work - ready * curves.throughput, 0)
            recent, before = keep * recent + (1 - keep) * work, ready
            cell = (watched, *curves.cell(ready, np.minimum((recent + backlog * (reach < np.inf)) / ready, reach)))
            signal = ready * curves.signals[cell] + np.sqrt(ready) * curves.spreads[cell] * random.standard_normal()
            hpa.sync(np.maximum(signal, 0) + counts_backlog * backlog * requests_per_work)
