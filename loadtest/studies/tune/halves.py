"""A workload in two halves: one to search on, and one that the search never sees."""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from math import inf
from random import Random

from msgspec.structs import replace as changed

from gateway.core.errors import InputError
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.model import Workload, subset
from loadtest.workload.spec import WorkloadSpec

MOST_IN_HALF = 10_000  # requests of a trace; every candidate plays them
MOST_UNDER_SLACK = 3_000  # near capacity it takes ten times as long to simulate as another policy
AGENTS_S = 1200.0  # about two sessions each
OTHER_SEED = 1_000_000_007


@dataclass(frozen=True, kw_only=True)
class HalfSpec(WorkloadSpec):
    """A trace or agents' sessions are split, and fixed lengths are drawn twice."""

    source: WorkloadSpec  # all of it, at any load
    second: bool
    most: int  # requests of a trace

    def build(self, seed: int = 0) -> Workload:
        if not (self.trace or self.agents):
            return super().build(seed + self.second * OTHER_SEED)
        half = _half(self.source, self.second, self.most, 0 if self.agents or self.source.timed else seed)
        if isinstance(half, AgentWorkload):
            scripts = Random(seed).sample(half.scripts, len(half.scripts))
            return replace(half, scripts=scripts, concurrency=self.agents, duration_s=self.duration_s or inf)
        if self.concurrency:
            return replace(half, concurrency=self.concurrency, duration_s=self.duration_s or inf)
        assert self.rate
        if self.limit or self.duration_s:
            half = _rows(half, half.sessions(), self.limit or round(self.rate * (self.duration_s or 0.0)))
        return half.faster(self.rate / half.rate)


def halves(spec: WorkloadSpec, most: int = MOST_IN_HALF) -> tuple[HalfSpec, HalfSpec]:
    """The load of an open loop becomes a rate, since one speed would be two loads."""
    own = {field.name: getattr(spec, field.name) for field in fields(spec)}
    if spec.by_agents:
        own |= {"agents": 1, "duration_s": spec.duration_s or AGENTS_S}
        source = replace(spec, agents=1, duration_s=1.0)
    elif not spec.trace:
        source = spec
    elif spec.timed and not (spec.rate or spec.concurrency):  # its duration picks a slice, and is not a run's
        own |= {"rate": 1.0, "speed": 1.0, "duration_s": None, "limit": None}
        source = spec
    else:
        own["limit"], source = None, replace(spec, duration_s=None, rate=None if spec.concurrency else spec.rate or 1.0)
    first = HalfSpec(**own, source=source, second=False, most=most)
    return first, replace(first, second=True)


@lru_cache(maxsize=2)
def _half(source: WorkloadSpec, second: bool, most: int, seed: int) -> Workload:
    whole = source.build(seed)
    count = len(whole.scripts) if isinstance(whole, AgentWorkload) else len(whole.sessions())
    if count < 2:
        raise InputError(f"{source.label} has one request or session; it takes one to search on and one to report on")
    part = slice(count // 2, None) if second else slice(count // 2)
    if isinstance(whole, AgentWorkload):
        return replace(whole, scripts=whole.scripts[part], requests=[])
    sessions = whole.sessions()[part]
    half = _rows(whole, sessions, most)
    if len(half.requests) < sum(map(len, sessions)):
        note = f"Each half was cut to its first {most:,} requests; --start and --limit choose other ones."
        return replace(half, notes=(*half.notes, note))
    return half


def _rows(workload: Workload, sessions: list[list[int]], most: int) -> Workload:
    """Whole sessions, until they hold `most` requests, with the first at time zero."""
    chosen: list[int] = []
    for session in sessions:
        if len(chosen) < max(most, 2):
            chosen += session
    rows = subset(workload.requests, sorted(chosen))
    rows = [changed(row, arrival_s=row.arrival_s - rows[0].arrival_s) for row in rows]
    return replace(workload, requests=rows, duration_s=max(row.arrival_s for row in rows) or 1.0)
