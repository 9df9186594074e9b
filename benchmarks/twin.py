"""The built-in profiles against real H100 runs that were left out of their fit, and the twin's own speed."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import click

from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.studies.summary import summarize
from loadtest.twin.fit.stretch import Row
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate
from loadtest.workload.formats import ReadOptions
from loadtest.workload.records import read_records
from loadtest.workload.spec import WorkloadSpec

FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)
TIMED = {"llama-8b": "llama-8b-h100", "qwen-27b": "qwen-27b-h100-slow-host"}
SCENES = {  # near round-robin's capacity: a trace, its rows, its speed, the replicas and the TTFT limit
    "Azure conv, 1 replica": ("azure_2023_conv.csv", 2500, 3.8, 1, 1.0),
    "Azure conv, 4 replicas": ("azure_2023_conv.csv", 4000, 15.5, 4, 1.0),
    "Azure code, 4 replicas": ("azure_2023_code.csv", 3000, 2.0, 4, 2.0),
    "Mooncake, 4 replicas": ("mooncake_conversation.jsonl.gz", 1200, 1.0, 4, 5.0),
}
# This file, with another checkout's packages.
CHILD = "import pickle, runpy, sys; pickle.dump(runpy.run_path(sys.argv[1])['timed'](*sys.argv[2:]), sys.stdout.buffer)"


class TimedRun(NamedTuple):
    cpu_s: float
    attainment: float
    rows: list[object]


@click.command()
@click.option("--timings", type=FOLDER, help="Has llama-8b.jsonl and qwen-27b.jsonl.")
@click.option("--traces", type=FOLDER, help="Has the Azure 2023 and Mooncake traces.")
@click.option("--against", type=FOLDER, help="Another checkout, whose speed to compare.")
@click.option("--policy", "policies", multiple=True, default=["round-robin", "slack"], show_default=True)
@click.option("--repeats", default=3, show_default=True, help="In turns; the least CPU time counts.")
def main(timings: Path | None, traces: Path | None, against: Path | None, policies: list[str], repeats: int) -> None:
    if not (timings or traces):
        raise click.UsageError("give --timings, --traces or both")
    if timings:
        click.echo("| Profile | Run | Requests | TTFT p50 | TTFT p95 | TPOT p50 | TPOT p95 |\n" + "|---" * 7 + "|")
        for model, profile in TIMED.items():
            accuracy(timings / f"{model}.jsonl", profile)
    if traces:
        header = ["Scene", "Policy", "Attainment", "µs a request"]
        header += ["The other's", "Times as fast", "Rows that differ"] if against else []
        click.echo(f"| {' | '.join(header)} |\n" + "|---" * len(header) + "|")
        for policy in policies:
            for scene in SCENES:
                speed(traces.resolve(), scene, policy, against, repeats)


def accuracy(file: Path, profile: str) -> None:
    """The profiles were fitted to the closed loops. Each other run goes through the whole twin, as a trace."""
    rows = [row for row in read_records(file, Row) if not str(row.scenario).startswith("closed-")]
    for scenario in dict.fromkeys(row.scenario for row in rows):
        workload = WorkloadSpec(trace=file, reading=ReadOptions(scenario=scenario)).build()
        real = summarize([row for row in rows if row.scenario == scenario], Slo(), workload.duration_s)
        records = simulate(workload, parse_fleet([profile]), Settings(policy="round-robin"))
        twin = summarize(records, Slo(), workload.duration_s)
        pairs = [
            (getattr(measured, percentile), getattr(modelled, percentile))
            for measured, modelled in ((real.ttft_ms, twin.ttft_ms), (real.tpot_ms, twin.tpot_ms))
            for percentile in ("p50", "p95")
        ]
        cells = " | ".join(f"{measured:,.1f} ms, {modelled / measured - 1:+.1%}" for measured, modelled in pairs)
        click.echo(f"| `{profile}` | {scenario} | {real.requests} | {cells} |")


def speed(traces: Path, scene: str, policy: str, against: Path | None, repeats: int) -> None:
    def run(checkout: Path) -> TimedRun:
        command = [sys.executable, "-P", "-c", CHILD, __file__, str(traces), scene, policy]
        child = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=subprocess.PIPE, check=True
        )
        return TimedRun(*pickle.loads(child.stdout))

    checkouts = [Path(__file__).parents[1], *([against] if against else [])]
    turns = [[run(checkout) for checkout in checkouts] for _ in range(repeats)]
    ours, *others = (min(runs, key=lambda each: each.cpu_s) for runs in zip(*turns, strict=True))
    cells = [scene, f"`{policy}`", f"{ours.attainment:.0%}", f"{1e6 * ours.cpu_s / len(ours.rows):.0f}"]
    for other in others:
        differing = sum(one != two for one, two in zip(ours.rows, other.rows, strict=True))
        cells += [f"{1e6 * other.cpu_s / len(other.rows):.0f}", f"{other.cpu_s / ours.cpu_s:.2f}", f"{differing:,}"]
    click.echo(f"| {' | '.join(cells)} |")


def timed(traces: str, scene: str, policy: str) -> tuple[float, float, list[object]]:
    trace, rows, speed, replicas, ttft = SCENES[scene]
    workload = WorkloadSpec(trace=Path(traces, trace), speed=speed, limit=rows).build()
    fleet, slo = parse_fleet([f"llama-8b-h100:{replicas}"]), Slo(ttft=ttft, tpot=0.05)
    began = time.process_time()
    records = simulate(workload, fleet, Settings(policy=policy, slo=slo))
    cpu_s = time.process_time() - began
    attainment = summarize(records, slo, workload.duration_s).attainment
    return cpu_s, attainment, [(r.outcome, r.replica, r.cached_tokens, r.ttft_ms, r.e2e_ms) for r in records]


if __name__ == "__main__":
    main()
