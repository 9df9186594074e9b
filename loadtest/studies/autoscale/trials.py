"""Short runs of the twin on small fixed fleets, from light load to overload."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from math import ceil

import numpy as np
from msgspec.structs import replace

from gateway.core.settings import Settings
from loadtest.parallel import Workers, worked
from loadtest.studies.autoscale.hpa import SYNC_S, Floats
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.traffic import Traffic, work_of
from loadtest.studies.summary import judge
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.simulation import Simulation
from loadtest.workload.model import Arrival, Workload, end_s

PIECES = 12  # a trial joins this many stretches of the traffic, so that each has the same mix
MEASURED_S = 45.0
LEAST_REQUESTS = 900
SIGNAL_MEMORY_S = 15.0  # how far back the load reaches that a signal answers to
TOLD_EVERY = 100


@dataclass(frozen=True)
class Twin:
    replica: ReplicaSpec
    settings: Settings
    seed: int
    retries: int = 0

    def start(self, workload: Workload, replicas: int, give_up: float | None = None) -> Simulation:
        """Its work is told in requests."""
        conditions = Conditions(predicted=True, give_up=give_up)  # the demand gauge is a prediction
        simulation = Simulation(workload, [self.replica] * replicas, self.settings, self.seed, conditions)
        ended = count(1)
        simulation.on_record.append(lambda *_: None if next(ended) % TOLD_EVERY else worked(TOLD_EVERY))
        return simulation


@dataclass(frozen=True)
class SteadyRun:
    """Second by second, after the warm-up. Loads are work a second for each replica."""

    load: Floats  # over the sync period around that second
    even_load: Floats  # the same, if every request were of the mean size
    offered: Floats  # in that period
    good: Floats
    recent_load: Floats
    signals: Floats  # a row for each signal: its value per replica
    throughput: float  # the load that was finished
    shed_share: float  # refused, or served late behind those that could still be good
    drain_s: float
    policy_errors: int

    @property
    def attainment(self) -> float:
        return float(self.good.sum() / self.offered.sum()) if self.offered.any() else 1.0


class Trials:
    def __init__(self, traffic: Traffic, twin: Twin, workers: Workers) -> None:
        self._workers = workers
        self._traffic = traffic
        self._twin = twin
        self._passed = np.cumsum(traffic.requests[: traffic.tuning.stop])
        self.mean_work = float(traffic.work[: traffic.tuning.stop].sum() * SYNC_S / self._passed[-1])
        sample = [request for piece in self._pieces(LEAST_REQUESTS) for request in piece]
        pace_s = 8e-3 * twin.replica.profile.costs.weights_ms / twin.replica.speed
        answer_s = np.mean([request.output_tokens for request in sample]) * min(twin.settings.slo.tpot or 1, pace_s)
        self._warm_up_s = ceil(max(SYNC_S, 2 * answer_s))
        self._run = partial(_run, twin, self._warm_up_s, self.mean_work)

    def run(self, trials: Sequence[tuple[int, float]]) -> list[SteadyRun]:
        """Each is a number of replicas and a load."""
        workloads = ((self._workload(self.requests(*each), each[0] * each[1]), each[0]) for each in trials)
        return list(self._workers.map(self._run, workloads))

    def requests(self, replicas: int, load: float) -> int:
        seconds = 1.5 * self._warm_up_s + max(MEASURED_S, 2 * self._warm_up_s)
        return max(LEAST_REQUESTS, round(replicas * load / self.mean_work * seconds))

    def _pieces(self, requests: int) -> list[list[Arrival]]:
        """Stretches that hold this many requests between them, spread evenly over the tuning part."""
        total = int(self._passed[-1])
        size = min(ceil(requests / PIECES) + 1, total)
        pieces = []
        for first in np.linspace(0, total - size, ceil(requests / (size - 1))).astype(int):
            start, stop = np.searchsorted(self._passed, [first + 1, first + size])
            skip = first - int(self._passed[start] - self._traffic.requests[start])
            pieces.append(self._traffic.between(start * SYNC_S, (stop + 1) * SYNC_S)[skip : skip + size])
        return pieces

    def _workload(self, requests: int, load: float) -> Workload:
        """Arrivals keep their pattern within each period. Slower changes are levelled: the model sees those itself."""
        joined, clock = [], 0.0
        edges, passed = SYNC_S * np.arange(len(self._passed) + 1), np.append(0, self._passed)
        for number, piece in enumerate(self._pieces(requests)):
            seconds = float(work_of(piece[:-1], self._twin.replica).sum()) / load
            places = np.interp([request.arrival_s for request in piece], edges, passed)
            times = clock + (places - places[0]) / (places[-1] - places[0] or 1) * seconds
            lap = number if requests > self._passed[-1] else 0  # a row that is used again must not find itself cached
            for request, arrival_s in zip(piece[:-1], times.tolist(), strict=False):
                ids = (hash((lap, request.hash_ids[0])), *request.hash_ids[1:]) if request.hash_ids else ()
                joined.append(replace(request, arrival_s=arrival_s, hash_ids=ids))
            clock += seconds
        return Workload(joined, clock, retries=self._twin.retries)


def _run(twin: Twin, warm_up_s: float, mean_work: float, trial: tuple[Workload, int]) -> SteadyRun:
    workload, replicas = trial
    simulation, readings = twin.start(workload, replicas), list[list[float]]()
    # At a very light load a trial lasts hours, so it is watched in longer ticks.
    tick = min(ceil(workload.duration_s / 2000), SYNC_S)
    simulation.every(tick, lambda _: readings.append([signal.read(simulation) for signal in SIGNALS.values()]))
    shed: list[bool] = []
    simulation.on_record.append(lambda row, request, _: shed.append(row.outcome != "ok" or request.placement.hold.late))
    records = simulation.run()
    signals = np.array(readings).T / replicas
    ticks = min(int(workload.duration_s / tick), signals.shape[1] - 1)
    kept = slice(ceil(warm_up_s / tick), ticks - ceil(warm_up_s / 2 / tick))
    period = np.ones(round(SYNC_S / tick))

    def each_tick(times: Sequence[float], weights: Floats | None = None) -> Floats:
        return np.histogram(times, ticks, (0, ticks * tick), weights=weights)[0].astype(float)

    judged = judge(records, twin.settings)
    work = work_of(workload.requests, twin.replica) / replicas / tick
    load = each_tick([request.arrival_s for request in workload.requests], work)
    served = np.array([record.outcome == "ok" for record in records])
    memory = np.exp(-np.arange(0, 6 * SIGNAL_MEMORY_S, tick) / SIGNAL_MEMORY_S)
    offered = np.convolve(each_tick([record.arrival_s for record, _ in judged]), period, "same")[kept]
    return SteadyRun(
        load=np.convolve(load, period / len(period), "same")[kept],
        even_load=offered * mean_work / replicas / (len(period) * tick),
        offered=offered,
        good=np.convolve(each_tick([r.arrival_s for r, miss in judged if not miss]), period, "same")[kept],
        recent_load=np.convolve(load, memory / memory.sum())[kept],
        signals=signals[:, 1:][:, kept],
        throughput=float(each_tick([end_s(record) for record in records], work * served)[kept].mean()),
        shed_share=float(np.mean(shed)),
        drain_s=float(np.percentile([r.lasted_s - (r.queue_ms or 0.0) / 1000 for r in records], 98)),
        policy_errors=simulation.policy_errors,
    )
