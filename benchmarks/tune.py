"""`weir tune` against an exhaustive grid, and the time that it takes for a large model. All of it is simulated.

python -m benchmarks.tune grid TRACES
python -m benchmarks.tune time LLAMA_70B_CONFIG TRACE
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import click

from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.live.progress import Countdown
from loadtest.parallel import Workers, cores
from loadtest.studies.goal import Goal
from loadtest.studies.sweep import Method
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.hardware import Profiled
from loadtest.studies.tune.race import Race
from loadtest.studies.tune.search import CLOSE
from loadtest.studies.tune.study import TuningBrief, TuningStudy
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.spec import WorkloadSpec

PROFILE, POLICY, SLO = "llama-8b-h100", "round-robin", "ttft=1s,tpot=50ms"
CASES = {"azure_2023_code.csv": (0.9, 1.4), "azure_2023_conv.csv": (0.99, 1.1)}  # attainment, and the least gain
WITHIN, LIMIT_S = 0.03, 300
BUDGETS = (512, 768, *range(1024, 2048, 128), 2048, 2560, 3072, 4096, 8192)
THRESHOLDS, SEQS = (None, 512, 1024), (None, 32, 128)
TRACES = click.Path(exists=True, path_type=Path)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("traces", type=TRACES)
def grid(traces: Path) -> None:
    """The grid is searched on the unseen half itself, so its best is more than any search could know."""
    met = True
    for name, (attainment, least) in CASES.items():
        found = _tune("--sim", PROFILE, "--policy", POLICY, "--trace", traces / name, "--attainment", attainment)
        tuned, usual = found["best"]["capacity_rps"], found["baseline"]["capacity_rps"]
        click.echo(f"{name} at {attainment:.0%}: defaults {usual:.4g}/s")
        click.echo(f"  tune: {tuned:.4g}/s, {tuned / usual:.2f}x, in {found['runs']} runs ({found['best']['name']})")
        size, best, most = _grid_best(traces / name, attainment, tuned)
        click.echo(
            f"  grid of {size}: {f'{most:.4g}/s ({best})' if best else 'none is better'}; {tuned / most - 1:+.1%}"
        )
        met &= tuned >= least * usual and tuned >= (1 - WITHIN) * most
    sys.exit(not met)


@main.command("time")
@click.argument("config", type=TRACES)
@click.argument("trace", type=TRACES)
def timed(config: Path, trace: Path) -> None:
    """On a busy machine, read the CPU time."""
    began = time.monotonic()
    found = _tune(config, "--gpu", "h100", "--gpus", 8, "--trace", trace)
    wall_s, cpu_s = time.monotonic() - began, os.times().children_user + os.times().children_system
    click.echo(f"{found['headline']}\n{found['runs']} runs: {wall_s:.0f} s on {cores()} cores, {cpu_s:.0f} s of CPU")
    sys.exit(wall_s > LIMIT_S)


def _tune(*arguments: object) -> Any:
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "weir", "tune", *map(str, arguments), "--slo", SLO, "--out", out]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(out, "summary.json").read_text())


def _grid_best(trace: Path, attainment: float, bar_rps: float) -> tuple[int, Candidate | None, float]:
    """Every point runs just above the best capacity so far, and each that passes has its own searched."""
    brief = TuningBrief(
        hardware=Profiled(parse_fleet([PROFILE]), None),
        spec=WorkloadSpec(trace=trace),
        settings=Settings(policy=POLICY, slo=Slo.parse(SLO)),
        method=Method(Goal(attainment), repeats=1, quiet=True),
        fixed_policy=True,
    )
    points = [
        replace(brief.defaults, max_num_batched_tokens=budget, long_prefill_token_threshold=most, max_num_seqs=seqs)
        for budget, most, seqs in product(BUDGETS, THRESHOLDS, SEQS)
        if (most or 0) < budget
    ]
    with Workers() as workers, Countdown("Grid") as countdown:
        study = TuningStudy(brief, workers, countdown)
        race = Race(study.circuit, partial(brief.subject, hasty=True), study.unseen.spec, brief.method, final=False)
        study.circuit.ahead, ladder = len(points), study.circuit.ladder
        best, rung, left = None, ladder.rung(bar_rps), points
        while left := race.survivors(left, rung + 1):
            race.find_capacities({left[0]: rung + 1}, CLOSE)
            best, rung = left[0], race.bracket(left[0]).passed or rung + 1
    return len(points), best, ladder.load(rung)


if __name__ == "__main__":
    main()
