"""Attainment over real sockets, against simulated replicas: python -m benchmarks.sockets --traces DIR

`weir sim`, a freshly started router and `weir bench` replay 45 s from the middle of each trace. Every request carries
max_tokens 4096, and the replica stops at the trace's length.
"""

import tempfile
from pathlib import Path

import click

from benchmarks.cases import CASES, Case
from benchmarks.cpu.replica import MODEL
from benchmarks.fronts import Front, bench, cell, in_front
from gateway.core.settings import Settings
from loadtest.studies.children import started
from loadtest.studies.summary import Summary
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.spec import WorkloadSpec

SECONDS = 45
SPEEDS = {"azure-conv": 15.0, "azure-code": 10.0, "mooncake-conv": 3.0}
FRONTS = ("weir", "weir-pair", "vllm-router", "smg")


def replay(case: Case, traces: Path, speed: float, name: str, folder: Path, peers: Path) -> Summary:
    assert case.trace
    trace = traces / case.trace
    middle = WorkloadSpec(trace=trace).build().duration_s / 2
    front: Front = Settings(slo=case.slo) if name.startswith("weir") else name
    with started(["sim", *case.fleet, "--port", "0", "--model", MODEL]) as sim:
        backends = sim.addresses(len(parse_fleet(case.fleet)))
        with in_front(front, backends, folder, peers, gateways=2 if name == "weir-pair" else 1) as urls:
            load = ["--trace", trace, "--start", f"{middle:.0f}s", "--speed", speed, "--duration", f"{SECONDS}s"]
            limits = ["--slo", case.slo, "--max-tokens", 4096, "--max-model-len", 131072 - 4096]
            return bench(urls, folder / "run", *load, *limits)


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--peers", type=click.Path(path_type=Path), default=".venv-peers/bin", help="Has vllm-router and smg.")
@click.option("--case", "keys", type=click.Choice(list(SPEEDS)), multiple=True, default=list(SPEEDS))
@click.option("--front", "fronts", type=click.Choice(FRONTS), multiple=True, default=["weir", "vllm-router", "smg"])
@click.option("--speed", type=float, help="In place of each case's own.")
@click.option("--out", type=click.Path(path_type=Path), help="Keep the runs and logs here.")
def main(
    traces: Path, peers: Path, keys: tuple[str, ...], fronts: tuple[str, ...], speed: float | None, out: Path | None
) -> None:
    click.echo("| Attainment (by tokens), goodput | " + " | ".join(fronts) + " |\n" + "|---" * (len(fronts) + 1) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for key in keys:
            load, folder = speed or SPEEDS[key], (out or Path(scratch)).resolve() / key
            runs = [replay(CASES[key], traces, load, front, folder / front, peers.resolve()) for front in fronts]
            cells = [f"{cell(run)}, {run.goodput_rps:.1f}/s" for run in runs]
            click.echo(f"| {CASES[key].name} at {load:g}x | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
