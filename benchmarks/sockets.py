"""Attainment over real sockets, against simulated replicas: python -m benchmarks.sockets --traces DIR

`weir sim`, a freshly started router and `weir bench` replay 45 s from the middle of each trace. Every request carries
max_tokens 4096, and the replica stops at the trace's length. With --sessions, coding agents run for 60 s.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import click

from benchmarks.cases import CASES, Case, Half
from benchmarks.cpu.replica import MODEL
from benchmarks.fronts import Front, bench, cell, in_front
from benchmarks.scaled import AGENTS, COLUMNS, REPLICA, WEIR, Played, ScaledAgents, write_half
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.studies.children import started
from loadtest.studies.summary import Summary
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.spec import WorkloadSpec

SECONDS = 45
SPEEDS = {"azure-conv": 15.0, "azure-code": 10.0, "mooncake-conv": 3.0}
FRONTS = ("weir", "vllm-router", "smg")
AGENT_SECONDS, AGENT_REPLICAS = 60, 2
AGENT_WEIR = replace(WEIR, slo=Slo(ttft=10.0))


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


def play(agents: ScaledAgents, name: str, folder: Path, peers: Path) -> Played:
    folder.mkdir(parents=True, exist_ok=True)
    (profile := folder / "profile.json").write_bytes(REPLICA.profile.to_json())
    with started(["sim", f"{profile}:{AGENT_REPLICAS}", "--port", "0", "--model", MODEL]) as sim:
        backends, front = sim.addresses(AGENT_REPLICAS), AGENT_WEIR if name.startswith("weir") else name
        with in_front(front, backends, folder, peers, gateways=2 if name == "weir-pair" else 1) as urls:
            return agents.play(urls, folder / "run", "--slo", AGENT_WEIR.slo)


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--sessions", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="One on each line.")
@click.option("--half", type=click.Choice(["tune", "report"]), default="report", help="Of the sessions.")
@click.option("--streamed", is_flag=True, help="Stream every turn of the sessions.")
@click.option("--peers", type=click.Path(path_type=Path), default=".venv-peers/bin", help="Has vllm-router and smg.")
@click.option("--case", "keys", type=click.Choice(list(SPEEDS)), multiple=True, default=list(SPEEDS))
@click.option("--front", "fronts", multiple=True, default=FRONTS, help="Or weir-pair. Flags may follow a Rust router.")
@click.option("--speed", type=float, help="In place of each case's own.")
@click.option("--out", type=click.Path(path_type=Path), help="Keep the runs and logs here.")
def main(
    traces: Path | None,
    sessions: Path | None,
    half: Half,
    streamed: bool,
    peers: Path,
    keys: tuple[str, ...],
    fronts: tuple[str, ...],
    speed: float | None,
    out: Path | None,
) -> None:
    if not (traces or sessions):
        raise click.UsageError("give --traces or --sessions")
    with tempfile.TemporaryDirectory() as scratch:
        out, peers = (out or Path(scratch)).resolve(), peers.resolve()
        if traces:
            click.echo(f"| Attainment (by tokens), goodput | {' | '.join(fronts)} |\n" + "|---" * len(fronts) + "|---|")
            for key in keys:
                load = speed or SPEEDS[key]
                runs = [replay(CASES[key], traces, load, front, out / key / front, peers) for front in fronts]
                cells = [f"{cell(run)}, {run.goodput_rps:.1f}/s" for run in runs]
                click.echo(f"| {CASES[key].name} at {load:g}x | " + " | ".join(cells) + " |")
        if sessions:
            trace = write_half(sessions, half, out, streamed=streamed)
            agents = ScaledAgents(trace, AGENT_REPLICAS * AGENTS, AGENT_SECONDS)
            click.echo(f"| Through | {COLUMNS} |\n" + "|---" * 9 + "|")
            for front in fronts:
                click.echo(f"| {front} | {play(agents, front, out / 'agents' / front, peers)} |")


if __name__ == "__main__":
    main()
