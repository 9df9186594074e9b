"""Two replicas that share the GPU: cache hits under each policy, and one replica killed during a run."""

from pathlib import Path
from threading import Timer

import click

from benchmarks.cases import CASES
from benchmarks.fronts import bench, cell, in_front
from benchmarks.gpu.engines import EngineLauncher
from gateway.core.settings import Settings

CASE = CASES["mooncake-synthetic"]
START_S, SPEED = 975, 1.7  # the trace's last minute, where a prefix comes back within a short run
KILL_AFTER_S = 14


def run(engines: list[EngineLauncher], traces: Path, out: Path) -> None:
    backends = [engine.url for engine in engines]
    load = ["--trace", traces / str(CASE.trace), "--start", f"{START_S}s", "--speed", SPEED]
    click.echo("| Policy | Cache hits | Goodput | Attainment (by tokens) | Outcomes |\n" + "|---" * 5 + "|")
    for policy, kill in (("round-robin", False), ("lmetric", False), ("slack", False), ("slack", True)):
        name = policy + "-killed" * kill
        with in_front(Settings(policy=policy, slo=CASE.slo), backends, out / name, Path()) as urls:
            if kill:
                Timer(KILL_AFTER_S, engines[0].kill).start()
            result = bench(urls, out / name / "run", *load, "--slo", CASE.slo)
        hits, outcomes = result.cache_hit_rate or 0, {"ok": result.outcomes.get("ok", 0), **result.reasons}
        click.echo(f"| {name} | {hits:.0%} | {result.goodput_rps:.2f}/s | {cell(result)} | {outcomes} |")
