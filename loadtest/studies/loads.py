"""One workload at any load: by rate, by a trace's speed or by concurrency."""

from dataclasses import replace
from math import ceil, inf
from statistics import fmean

from loadtest.studies.results import LoadAxis
from loadtest.studies.search import OutOfRange
from loadtest.studies.target import Target
from loadtest.studies.warmup import repeated
from loadtest.workload.model import Workload
from loadtest.workload.spec import AGENTS_DURATION_S, DEFAULT_DURATION_S, WorkloadSpec

MOST_REQUESTS = 200_000  # at one load point, unless the trace itself is longer
MOST_CLIENTS = 16_384
FEWEST_REQUESTS = 10
FEWEST_IN_TWIN = 1500  # unless the user set a duration; with 500, chance moved a capacity by 5%
# A first guess only: what a replica carries is within a factor of three of this for models from 8B to 30B on an H100.
TYPICAL_TOKENS_PER_S, OUTPUT_TOKEN_WEIGHT = 14_000, 3
FIRST_AGENTS, AGENTS_IN_TWIN_S = 4, 3600.0
GENTLE_RATE, GENTLE_CLIENTS = 8, 8  # a replica, for a live target that might be small


class Loads:
    def __init__(self, spec: WorkloadSpec, target: Target, by_concurrency: bool) -> None:
        self._spec, self._target = spec, target
        self.axis: LoadAxis = "rate"
        self.trace_requests: int | None = None  # in one play, at the load that was built last
        if spec.by_agents:
            self.axis = "agents"
        elif spec.concurrency or (by_concurrency and not spec.rate and spec.speed == 1):
            self.axis = "concurrency"
        elif spec.timed and not spec.rate:
            self.axis = "speed"

    def first_loads(self) -> tuple[float, float]:
        """Where a search starts, and a guess to try next. A load that the user gave is the start."""
        spec, target = self._spec, self._target
        if self.axis == "agents":
            start = spec.agents or FIRST_AGENTS * target.replicas
            self.build(start, 0, 0.0).within(target.context_limit)
            return start, start
        sample = (
            spec if self.axis == "speed" else replace(spec, rate=10.0, duration_s=100.0, concurrency=None)
        ).build()
        rows = sample.within(target.context_limit).requests
        if self.axis == "concurrency":
            guess = GENTLE_CLIENTS * target.replicas * (1 if target.live else 4)
            return spec.concurrency or guess, spec.concurrency or guess
        rate = TYPICAL_TOKENS_PER_S / fmean(r.input_tokens + OUTPUT_TOKEN_WEIGHT * r.output_tokens for r in rows)
        rate = target.replicas * (min(rate / 4, GENTLE_RATE) if target.live else rate)
        given = spec.rate or (spec.speed if spec.speed != 1 else None)
        estimate = rate if self.axis == "rate" else max(rate / sample.rate * spec.speed, float(target.live))
        return given or estimate, given if given and target.live else estimate

    def build(self, load: float, seed: int, least_s: float) -> Workload:
        """At least `least_s` long: rows that run out are played again."""
        if self.axis == "concurrency":
            return self._closed_loop(int(load), seed, least_s)
        spec = self._spec
        if self.axis == "agents":
            if load > MOST_CLIENTS:
                raise OutOfRange
            duration_s = spec.duration_s or (AGENTS_DURATION_S if self._target.live else AGENTS_IN_TWIN_S)
            return replace(spec, agents=int(load), duration_s=duration_s).build(seed)
        if self.axis == "speed":
            workload = spec.build(seed).faster(load / spec.speed)
        elif spec.limit or (spec.trace and not spec.duration_s):
            workload = replace(spec, rate=load).build(seed)
        else:
            fewest = FEWEST_REQUESTS if spec.duration_s or self._target.live else FEWEST_IN_TWIN
            count = _bounded(max(load * (spec.duration_s or DEFAULT_DURATION_S), load * least_s, fewest))
            workload = replace(spec, rate=load, duration_s=count / load).build(seed)
        self.trace_requests = len(workload.requests) if spec.trace else None
        plays = ceil(least_s / workload.duration_s)
        if plays > 1:
            _bounded(plays * len(workload.requests))
        return repeated(workload, plays)

    def _closed_loop(self, clients: int, seed: int, least_s: float) -> Workload:
        if clients > MOST_CLIENTS:
            raise OutOfRange
        spec = replace(self._spec, concurrency=clients)
        workload = spec.build(seed)
        if workload.duration_s < least_s < inf:
            workload = replace(spec, duration_s=least_s).build(seed)
        return repeated(workload, ceil(3 * clients / len(workload.sessions())))


def _bounded(requests: float) -> int:
    if requests > MOST_REQUESTS:
        raise OutOfRange
    return ceil(requests)
