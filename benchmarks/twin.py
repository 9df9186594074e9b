"""The built-in profiles against real H100 runs that were left out of their fit, and the twin's own speed."""

import time
from pathlib import Path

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


@click.command()
@click.option("--timings", type=FOLDER, help="Has llama-8b.jsonl and qwen-27b.jsonl.")
@click.option("--traces", type=FOLDER, help="Has azure_2023_conv.csv.")
def main(timings: Path | None, traces: Path | None) -> None:
    if not (timings or traces):
        raise click.UsageError("give --timings, --traces or both")
    if timings:
        click.echo("| Profile | Run | Requests | TTFT p50 | TTFT p95 | TPOT p50 | TPOT p95 |\n" + "|---" * 7 + "|")
        for model, profile in TIMED.items():
            accuracy(timings / f"{model}.jsonl", profile)
    if traces:
        speed(traces / "azure_2023_conv.csv")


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


def speed(trace: Path) -> None:
    for policy in ("round-robin", "slack"):
        wall, cpu = time.perf_counter(), time.process_time()
        workload = WorkloadSpec(trace=trace).build()
        simulate(workload, parse_fleet(["llama-8b-h100:4"]), Settings(policy=policy, slo=Slo(ttft=1.0, tpot=0.05)))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        what = f"{len(workload.requests):,} requests over {workload.duration_s:,.0f} s on 4 replicas under {policy}"
        click.echo(f"{what}: {wall:.1f} s ({cpu:.1f} s of CPU)")


if __name__ == "__main__":
    main()
