"""What the twin says of a replica under load: its attainment and its signals, as tables to look up."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from gateway.core.errors import InputError
from loadtest.live.progress import Countdown
from loadtest.studies.autoscale.hpa import SYNC_S, Counts, Floats
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.traffic import Traffic
from loadtest.studies.autoscale.trials import LEAST_REQUESTS, SteadyRun, Trials
from loadtest.studies.search import find_limit

LEVELS = (0.35, 0.65, 0.85, 1.0, 1.15, 1.45)  # of the load at which one replica just meets the target
# The largest fleet tried. Larger ones share load a little better still, which is left as a margin.
MOST_REPLICAS, MOST_RPS = 8, 80
# How far attainment goes by the number of requests rather than by their work: a long prompt is shed as one miss.
EVENNESSES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
GROUPS = 14
FIRST_TRIALS = 6
FURTHER, FURTHER_TRIALS = 1.25, 6  # a pool that has not failed yet is given this many times the load, so many times
USUAL_REQUESTS = (FIRST_TRIALS + 2 * len(LEVELS) + 1) * LEAST_REQUESTS
STEP = 0.01
LOADS = np.exp(np.arange(-9, 6, STEP))  # where the tables have entries


@dataclass(frozen=True)
class Curves:
    """Tables by fleet size and by load per replica. Signals are per replica, and have the signal's index first."""

    strain: Floats  # for each period of the traffic, the load that `attainment` goes by
    attainment: Floats
    signals: Floats
    spreads: Floats  # of the sum over the fleet, divided by the root of its size
    knee: float  # the load at which the largest fleet tried just meets the target
    throughput: float | None  # the load beyond which a backlog grows; None if the gateway sheds the excess
    drain_s: float
    policy_errors: int  # in the trials

    def cell(self, replicas: Counts, load: Floats) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        column = np.log(np.clip(load, LOADS[0], LOADS[-1]) / LOADS[0]) / STEP
        return np.minimum(replicas, len(self.attainment)).astype(np.int64) - 1, column.round().astype(np.int64)

    def signal_at(self, name: str, load: float) -> float:
        return float(np.interp(load, LOADS, self.signals[list(SIGNALS).index(name), -1]))


def calibrate(traffic: Traffic, trials: Trials, target: float, countdown: Countdown) -> Curves:
    """The countdown's total allows for USUAL_REQUESTS, and is put right once the trials are known."""
    alone: list[SteadyRun] = []

    def margin(load: float) -> float:
        alone.extend(trials.run([(1, load)]))
        return alone[-1].attainment - target

    knee = find_limit(margin, 0.5, max_points=FIRST_TRIALS, tolerance=0.25).load
    if not knee:
        raise InputError(
            f"no number of replicas reaches {target:.0%} attainment: one that is nearly idle reaches "
            f"{max(trial.attainment for trial in alone):.1%}. Loosen --slo or lower --attainment"
        )
    affordable = max(ceil(MOST_RPS * trials.mean_work / knee), 2)
    size = min(ceil(traffic.work[: traffic.tuning.stop].max() / knee), affordable, MOST_REPLICAS)
    together = [(size, 1.1 * knee * level) for level in LEVELS if size > 1]
    planned = together + [(1, knee * level) for level in (*LEVELS, 2.5)]
    countdown.total += countdown.done + sum(trials.requests(*each) for each in planned) - USUAL_REQUESTS
    runs = trials.run(planned)
    alone += runs[len(together) :]
    pooled = runs[: len(together)] or alone
    drain_s = pooled[-3].drain_s
    # Where prompts are long beside the TTFT limit, a pool bears far more for each replica than one does alone.
    for step in range(1, FURTHER_TRIALS + 1):
        if not together or pooled[-1].attainment < target:
            break
        further = size, together[-1][1] * FURTHER**step
        countdown.total += trials.requests(*further)
        pooled += trials.run([further])
    errors = sum(run.policy_errors for run in (alone + pooled if together else alone))
    # Pooling smooths load as the root of the fleet's size.
    shares = (1 - np.arange(1, size + 1) ** -0.5) / (1 - size**-0.5 or 1)
    evenness = min(EVENNESSES, key=lambda each: _attainment(alone, each)[1] + _attainment(pooled, each)[1])
    small = _attainment(alone, evenness)[0], *_signals(alone, 1)
    large = _attainment(pooled, evenness)[0], *_signals(pooled, size)
    attainment, signals, spreads = (
        np.stack([one + share * (many - one) for share in shares], axis=-2)
        for one, many in zip(small, large, strict=True)
    )
    knee = float(LOADS[attainment[-1] >= target].max(initial=knee))
    sheds = alone[-1].shed_share > 0.1
    throughput = None if sheds else max(knee, *(trial.throughput for trial in pooled))
    strain = (1 - evenness) * traffic.work + evenness * traffic.requests * trials.mean_work / SYNC_S
    return Curves(strain, attainment, signals, spreads, knee, throughput, drain_s, errors)


def _attainment(trials: Sequence[SteadyRun], evenness: float) -> tuple[Floats, float]:
    """The table, and how much of what the trials saw it leaves unexplained."""
    load, even_load, offered, good = _joined(trials, "load", "even_load", "offered", "good")
    seen = offered > 0
    strain, share = ((1 - evenness) * load + evenness * even_load)[seen], good[seen] / offered[seen]
    loads, shares = _trend(strain, share, offered[seen], rising=False)
    table = np.interp(LOADS, loads, shares) * np.minimum(loads[-1] / LOADS, 1)  # past the trials, goodput stays level
    return table, float(np.average((share - np.interp(strain, LOADS, table)) ** 2, weights=offered[seen]))


def _signals(trials: Sequence[SteadyRun], size: int) -> tuple[Floats, Floats]:
    recent, readings = _joined(trials, "recent_load", "signals")
    signals, spreads = [], []
    for name, values in zip(SIGNALS, readings, strict=True):
        loads, means = _trend(recent, values, np.ones_like(values), rising=True)
        curve = np.interp(LOADS, [0, *loads], [0, *means])
        signals.append(curve * np.maximum(LOADS / loads[-1], 1) if name == "demand" else curve)
        squares = (values - np.interp(recent, LOADS, signals[-1])) ** 2
        loads, variances = _trend(recent, squares, np.ones_like(values), rising=True)
        spreads.append(np.sqrt(size * np.interp(LOADS, [0, *loads], [0, *variances])))
    return np.array(signals), np.array(spreads)


def _joined(trials: Sequence[SteadyRun], *names: str) -> list[Floats]:
    return [np.concatenate([getattr(trial, name) for trial in trials], axis=-1) for name in names]


def _trend(x: Floats, y: Floats, weights: Floats, *, rising: bool) -> tuple[Floats, Floats]:
    """Points of a monotone curve through the means of groups of neighbours, each with about the same weight."""
    order = np.argsort(x)
    x, y, weights = x[order], y[order], weights[order]
    _, group = np.unique((np.cumsum(weights) - weights) * GROUPS // weights.sum(), return_inverse=True)
    totals = np.bincount(group, weights)
    means = isotonic_regression(np.bincount(group, weights * y) / totals, weights=totals, increasing=rising).x
    return np.bincount(group, weights * x) / totals, means
