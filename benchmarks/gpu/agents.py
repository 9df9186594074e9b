"""Coding agents with twice the cache in live sessions, on a replica without and on one with host offloading."""

import json
import subprocess
import time
from dataclasses import dataclass, replace
from pathlib import Path

import click
import httpx

from benchmarks.fronts import bench, in_front
from benchmarks.gpu.chat import END_TOKEN, RUN_LIMIT_S, STARTUP_S
from benchmarks.gpu.engines import EngineLauncher, GpuEngines
from benchmarks.scaled import AGENTS, COLUMNS, HOST_GIB, REPLICA, WEIR, ScaledAgents, write_half
from gateway.core.settings import Settings
from gateway.fleet.offloading import host_tier
from gateway.fleet.scrape import read_page
from loadtest.workload.records import read_records

REPLICAS = {"GPU only": REPLICA, "offloading": REPLICA.with_flags(kv_offloading_size=HOST_GIB)}
WORD_TOKEN = 260  # " the". A random answer would be several times as many tokens once it is repeated in a prompt
HIDDEN = ["--end-token", END_TOKEN, "--extra-body", json.dumps({"logit_bias": {END_TOKEN: 100, WORD_TOKEN: 50}})]
RUNS = [  # replica, front and seed; those that matter most come first
    *((replica, front, 0) for replica in REPLICAS for front in ("weir", "direct")),
    *((replica, "vllm-router", 0) for replica in REPLICAS),
    *(("GPU only", front, 1) for front in ("weir", "direct")),
    ("GPU only", "weir-unlimited", 0),
]
FRONTS = {"weir": WEIR, "weir-unlimited": replace(WEIR, session_wait=float("inf"))}


@dataclass
class AgentStudy:
    sessions: Path
    peers: Path
    out: Path
    seconds: float  # of each run
    deadline: float  # on the monotonic clock: no run begins that would end after it

    def run(self, engines: GpuEngines) -> None:
        """Both replicas start together and share the GPU, but only one has work at a time."""
        with engines.like([spec.profile for spec in REPLICAS.values()]) as launched:
            trace, named = write_half(self.sessions, "report", self.out), dict(zip(REPLICAS, launched, strict=True))
            click.echo(f"| Replica | Through | Seed | Source | {COLUMNS} |\n" + "|---" * 12 + "|")
            for replica, front, seed in RUNS:
                agents = ScaledAgents(trace, AGENTS, self.seconds, seed)
                try:
                    self._measure(named[replica], replica, front, agents)
                except (RuntimeError, subprocess.TimeoutExpired, httpx.HTTPError) as error:
                    click.echo(f"{replica}, {front} failed: {error}")

    def _measure(self, engine: EngineLauncher, replica: str, front: str, agents: ScaledAgents) -> None:
        title = f"| {replica} | {front} | {agents.seed}"
        predicted = agents.predict([REPLICAS[replica]], FRONTS.get(front, Settings(policy="round-robin")))
        self._warm_up(engine, replica)
        if time.monotonic() + STARTUP_S + self.seconds > self.deadline:
            raise RuntimeError("no time is left")
        click.echo(f"{title} | twin | {predicted} |")
        folder = self.out / f"agents-{replica}-{front}-{agents.seed}".replace(" ", "-")
        with in_front(FRONTS.get(front, front), [engine.url], folder, self.peers) as urls:
            click.echo(f"{title} | run | {agents.play(urls, folder / 'run', *HIDDEN)} |")
        self._check_tier(engine, replica, folder)

    def _warm_up(self, engine: EngineLauncher, replica: str) -> None:
        engine.wait_until_up()
        if (folder := self.out / f"warm-{replica}".replace(" ", "-")).exists():
            return
        load = ["--workload", "6000x48", "--concurrency", 8, "--limit", 12, "--max-tokens", 256]
        bench([engine.url], folder, *load, *HIDDEN, timeout_s=RUN_LIMIT_S)
        if (lengths := {(record.outcome, record.output_tokens) for record in read_records(folder)}) != {("ok", 48)}:
            raise RuntimeError(f"answers were to have 48 tokens, and had {lengths}; see {folder}")
        self._check_tier(engine, replica, folder)

    def _check_tier(self, engine: EngineLauncher, replica: str, folder: Path) -> None:
        (folder / "metrics.txt").write_bytes(page := httpx.get(f"{engine.url}/metrics", trust_env=False).content)
        if tokens := REPLICAS[replica].profile.host_tokens:
            click.echo(f"The host's tier holds {tokens} tokens, and weir reads {host_tier(read_page(page))}", err=True)
