"""A workload as the user describes it, from which studies build one at any load and seed."""

import hashlib
import random
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from gateway.core.errors import InputError
from loadtest.workload import synthetic
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.arrivals import Arrivals, lay_out
from loadtest.workload.files import trace_files
from loadtest.workload.formats import ReadOptions
from loadtest.workload.generated import AGENT, generated
from loadtest.workload.logged import read_logged
from loadtest.workload.model import MAX_REQUESTS, Arrival, TooManyRequestsError, Workload
from loadtest.workload.published import holds_sessions, read_published
from loadtest.workload.trace import TraceSlice, has_times, read_trace

DEFAULT_DURATION_S = 60.0
AGENTS_DURATION_S = 600.0
MOST_CLOSED_LOOP_TURNS = 100_000  # unless --limit asks for more; each takes some 700 bytes before it is sent


@dataclass(frozen=True, kw_only=True)
class WorkloadSpec:
    trace: Path | None = None
    name: str | None = None
    speed: float = 1.0
    start_s: float = 0.0  # in the trace's own time
    duration_s: float | None = None  # for which load is sent
    limit: int | None = None
    rate: float | None = None
    concurrency: int | None = None
    arrivals: str | None = None  # None is the trace's own, else Poisson
    gap_cv: float = 2.0
    ramp_from: float = 0.0  # requests a second
    turns: int = 1
    think_s: float = 0.0
    shared_prefix: int = 0
    prefix_reuse: bool = True
    no_stream: bool = False
    retries: int = 0
    agents: int | None = None
    think_cap_s: float | None = None
    scale: float = 1.0  # of the agents' token counts
    reading: ReadOptions = field(default_factory=ReadOptions)

    @property
    def label(self) -> str:
        return self.trace.name if self.trace else str(self.name)

    @property
    def description(self) -> str:
        if self.agents:
            sessions = self.label if self.trace else "Generated sessions"
            return f"{sessions} with {self.agents} agent{'s' * (self.agents > 1)}{self.callers}"
        load = f"{self.rate:g} requests/s" if self.rate else f"speed {self.speed:g}"
        return f"{self.label} at {f'concurrency {self.concurrency}' if self.concurrency else load}{self.callers}"

    @property
    def callers(self) -> str:
        """How they differ from the default, to follow a description."""
        retries = f"up to {self.retries} {'retry' if self.retries == 1 else 'retries'}"
        traits = ["not streamed"] * self.no_stream + [retries] * bool(self.retries)
        traits += [f"scale {self.scale:g}"] * (self.scale != 1)
        traits += [f"speed {self.speed:g}"] * (self.speed != 1 and bool(self.agents))
        traits += [] if self.think_cap_s is None else [f"pauses up to {self.think_cap_s:g} s"]
        return f" ({', '.join(traits)})" if traits else ""

    @property
    def only_for_agents(self) -> bool:
        return holds_sessions(self.trace) if self.trace else self.name == AGENT

    @property
    def by_agents(self) -> bool:
        """Whether agents play it, even if their number is not set yet."""
        return bool(self.agents or self.only_for_agents)

    @property
    def timed(self) -> bool:
        """Whether the arrivals are a trace's own."""
        return self.trace is not None and not self.arrivals and has_times(self.trace, self.reading)

    def manifest(self) -> dict[str, Any]:
        described = asdict(self)
        if self.trace:
            digest = hashlib.sha256()
            for path in trace_files(self.trace):
                with path.open("rb") as file:
                    hashlib.file_digest(file, lambda: digest)
            described.update(trace=str(self.trace), trace_sha256=digest.hexdigest())
        return described

    def build(self, seed: int = 0) -> Workload:
        if self.agents:
            return self._for_agents(seed)
        if self.only_for_agents:
            raise InputError(f"{self.label} is sessions of agents: give --agents N")
        if not (self.rate or self.concurrency or self.timed):
            why = "has no times of its own" if self.trace and not self.arrivals else "needs a load"
            raise InputError(f"{self.label} {why}: give --rate or --concurrency")
        rng = random.Random(seed)
        workload = self._from_trace(self.trace, rng) if self.trace else self._from_lengths(str(self.name), rng)
        if not self.prefix_reuse:
            workload = _with_each(workload, hash_ids=())
        if self.no_stream:
            workload = _with_each(workload, stream=False)
        return replace(workload, retries=self.retries)

    def _for_agents(self, seed: int) -> AgentWorkload:
        rng, notes = random.Random(seed), tuple[str, ...]()
        if not self.trace:
            written = generated(rng)
        elif self.only_for_agents:
            written = list(read_published(self.trace))
        else:
            written, notes = read_logged(self.trace, self.reading.trace_model)
        cap_s = inf if self.think_cap_s is None else self.think_cap_s
        scripts = [script.scaled(self.scale, self.speed, cap_s) for script in written]
        rng.shuffle(scripts)
        return AgentWorkload(
            [],
            self.duration_s or (inf if self.trace or self.limit else AGENTS_DURATION_S),
            self.agents,
            notes=notes,
            retries=self.retries,
            scripts=scripts,
            limit=self.limit,
            shared_prefix=self.shared_prefix or None,
            prefix_reuse=self.prefix_reuse,
            no_stream=self.no_stream,
        ).within(None)

    def _from_trace(self, path: Path, rng: random.Random) -> Workload:
        trace = read_trace(path, self.slice, self.reading)
        if self.think_s and all(request.follows is None for request in trace.requests):
            raise InputError(f"{self.label} has no conversations of several turns, so --think-time does not apply")
        rows = Workload(trace.requests, trace.requests[-1].arrival_s or 1.0, drawn=trace.drawn, notes=trace.notes)
        if self.concurrency or not self.timed:
            sessions = [[rows.requests[index] for index in session] for session in rows.sessions()]
            return replace(self._schedule(sessions, self.duration_s, rng), drawn=rows.drawn, notes=rows.notes)
        if self.rate:
            return rows.faster(self.rate / rows.rate)
        return (replace(rows, duration_s=self.slice.span_s) if trace.cut_short else rows).faster(self.speed)

    @property
    def slice(self) -> TraceSlice:
        if self.trace and self.start_s and not has_times(self.trace, self.reading):
            raise InputError(f"{self.label} has no times, so --start does not apply")
        if self.rate or self.concurrency:
            return TraceSlice(self.start_s, limit=self._count(self.duration_s))
        return TraceSlice(self.start_s, self.duration_s * self.speed if self.duration_s else inf, self.limit)

    def _from_lengths(self, name: str, rng: random.Random) -> Workload:
        duration_s = self.duration_s or (None if self.limit else DEFAULT_DURATION_S)
        count = self._count(duration_s) or 1
        if count > MAX_REQUESTS:
            raise TooManyRequestsError("this load is")
        sessions = _take(synthetic.sessions(name, self.turns, self.shared_prefix), count)
        return self._schedule(sessions, duration_s, rng)

    def _count(self, duration_s: float | None) -> int | None:
        """The most requests that the run can send."""
        if duration_s is None:
            return self.limit
        if self.concurrency:
            count = self._closed_loop_supply(self.concurrency, duration_s)
        else:
            count = max(1, round(duration_s * self._mean_rate))
        return min(count, self.limit or count)

    def _closed_loop_supply(self, clients: int, duration_s: float) -> int:
        """More than the clients get through. Copies of one request cost nothing, but each session is built anew."""
        output_tokens = synthetic.lengths(self.name)[1] if self.name else 1
        stream_rate, total_rate = (100_000, 5000) if self.turns == 1 and self.name else (5000, 1000)
        turn_s = 0.001 + output_tokens / stream_rate + self.think_s * (self.turns - 1) / self.turns
        most = MOST_CLOSED_LOOP_TURNS if self.turns > 1 and not self.limit else MAX_REQUESTS
        return min(most, round(duration_s * min(clients / turn_s, total_rate)) + clients * self.turns)

    @property
    def _process(self) -> Arrivals:
        return Arrivals(self.arrivals or "poisson", self.gap_cv, self.ramp_from / (self.rate or 1.0))

    @property
    def _mean_rate(self) -> float:
        return (self.rate or 1.0) * self._process.mean_share

    def _schedule(self, sessions: list[list[Arrival]], duration_s: float | None, rng: random.Random) -> Workload:
        if self.concurrency:
            return Workload(_in_turn(sessions, self.think_s), duration_s or inf, self.concurrency)
        count = sum(map(len, sessions))
        filled = duration_s and count >= round(duration_s * self._mean_rate)
        window_s = duration_s if duration_s and filled else count / self._mean_rate
        return Workload(lay_out(sessions, self._process.times(len(sessions), window_s, rng), self.think_s), window_s)


def _take(sessions: Iterable[list[Arrival]], count: int) -> list[list[Arrival]]:
    """Sessions that hold `count` requests in all."""
    taken = []
    for session in sessions:
        taken.append(session if len(session) <= count else session[:count])
        count -= len(session)
        if count <= 0:
            break
    return taken


def _in_turn(sessions: list[list[Arrival]], think_s: float) -> list[Arrival]:
    """A closed loop has no arrival times, so single requests are kept as they are: a long run holds very many."""
    if all(len(session) == 1 for session in sessions):
        return [session[0] for session in sessions]
    return lay_out(sessions, [0.0] * len(sessions), think_s)


def _with_each(workload: Workload, **changes: object) -> Workload:
    return replace(workload, requests=[msgspec.structs.replace(r, **changes) for r in workload.requests])
