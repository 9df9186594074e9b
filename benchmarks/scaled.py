"""Coding agents at an eighth of their size, so that a live run of a minute holds whole sessions."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks import agents
from benchmarks.agents import PROFILE, THINK_CAP_S
from benchmarks.cases import Half
from benchmarks.fronts import bench
from gateway.core.record import Record
from gateway.core.settings import Settings
from loadtest.studies.sessions import tally
from loadtest.studies.summary import cache_hit_rate, latency, output_rate
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.profile import load_profile
from loadtest.twin.simulation import Simulation
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.files import open_text
from loadtest.workload.model import end_s
from loadtest.workload.records import read_records
from loadtest.workload.spec import WorkloadSpec

SHRINK = 8
FASTER = 16  # pauses and waits shrink as the time to compute a cache full does, and attention is quadratic
CONTEXT = load_profile(PROFILE).context_limit // SHRINK
KV_GIB, HOST_GIB = 56 // SHRINK, agents.HOST_GIB // SHRINK
REPLICA = ReplicaSpec(load_profile(PROFILE)).with_flags(kv_tokens=KV_GIB << 13, max_model_len=2 * CONTEXT)
AGENTS = 14  # a replica, whose contexts then add up to about twice its cache
MAX_TOKENS = 32_768 // SHRINK  # about what Claude Code asks for
WEIR = Settings(session_wait=Settings().session_wait / FASTER)
COLUMNS = "Turns/min | Tokens/s | Hits | Prompt | Wait p99, most | TTFT p50, p99 | Sessions ended, median | Not served"


class Played(NamedTuple):
    turns_per_min: float
    output_tokens_per_s: float
    cache_hit_rate: float
    mean_prompt: float
    wait_p99_s: float  # at the gateway
    longest_wait_s: float
    ttft_p50_s: float  # of streamed turns, with any wait
    ttft_p99_s: float
    sessions: int
    session_p50_s: float
    unserved: int  # turns that were refused or failed

    def __str__(self) -> str:
        rates = f"{self.turns_per_min:.0f} | {self.output_tokens_per_s:.0f} | {self.cache_hit_rate:.0%}"
        waits = f"{self.wait_p99_s:.1f}, {self.longest_wait_s:.1f} s | {self.ttft_p50_s:.2f}, {self.ttft_p99_s:.1f} s"
        ends = f"{self.sessions}, {self.session_p50_s:.0f} s | {self.unserved}"
        return f"{rates} | {self.mean_prompt:,.0f} | {waits} | {ends}"


def write_half(sessions: Path, half: Half, folder: Path, *, streamed: bool = False) -> Path:
    """`sessions` has one on each line. The halves are those of benchmarks.agents."""
    with open_text(sessions) as text:
        chosen = [json.loads(line) for line in text][half == "report" :: 2]
    lines = "".join(json.dumps(session) + "\n" for session in chosen)
    folder.mkdir(parents=True, exist_ok=True)
    (file := folder / f"{half}.jsonl").write_text(lines.replace('"type": "n"', '"type": "s"') if streamed else lines)
    return file


@dataclass(frozen=True)
class ScaledAgents:
    """Every run starts cold and counts from its first second. No turn is sent twice, so a refusal shows."""

    trace: Path
    agents: int
    seconds: float
    seed: int = 0

    def predict(self, fleet: list[ReplicaSpec], settings: Settings) -> Played:
        """The twin has no text, by which a gateway tells a turn that adds less than a block, so it is given names."""
        conditions = Conditions(max_tokens=MAX_TOKENS, named_sessions=True)
        return self._played(Simulation(self._workload, fleet, settings, self.seed, conditions).run())

    def play(self, urls: list[str], out: Path, *flags: object) -> Played:
        load = ["--trace", self.trace, "--agents", self.agents, "--duration", f"{self.seconds}s", "--seed", self.seed]
        load += ["--scale", 1 / SHRINK, "--speed", FASTER, "--think-cap", f"{THINK_CAP_S / FASTER}s"]
        load += ["--max-model-len", CONTEXT, "--max-tokens", MAX_TOKENS, "--timeout", f"{self.seconds + 60}s"]
        bench(urls, out, *load, *flags, timeout_s=self.seconds + 90)
        return self._played(list(read_records(out)))

    @cached_property
    def _workload(self) -> AgentWorkload:
        spec = WorkloadSpec(
            trace=self.trace,
            agents=self.agents,
            duration_s=self.seconds,
            scale=1 / SHRINK,
            speed=FASTER,
            think_cap_s=THINK_CAP_S / FASTER,
        )
        workload = spec.build(self.seed)
        assert isinstance(workload, AgentWorkload)
        return workload.within(CONTEXT)

    def _played(self, records: list[Record]) -> Played:
        counted = tally(records, self._workload, 0.0, self.seconds)
        turns = [record for record in records if record.outcome == "ok" and end_s(record) <= self.seconds]
        ttft = latency(record.ttft_ms for record in records if record.ttft_ms)
        waits = [latency(counted.waits_ms).p99, max(counted.waits_ms, default=0.0), ttft.p50, ttft.p99]
        wait_p99_s, longest_s, ttft_p50_s, ttft_p99_s = ((ms or 0.0) / 1000 for ms in waits)
        return Played(
            60 * counted.turns / self.seconds,
            output_rate(records, 0.0, self.seconds),
            cache_hit_rate(turns) or 0.0,
            fmean(record.input_tokens or 0 for record in turns),
            wait_p99_s,
            longest_s,
            ttft_p50_s,
            ttft_p99_s,
            len(counted.sessions_ms),
            (latency(counted.sessions_ms).p50 or 0.0) / 1000,
            sum(record.outcome not in ("ok", "cancelled") for record in records),
        )
