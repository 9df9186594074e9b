"""Estimated profiles against real runs. Each model is predicted with efficiencies calibrated on the other alone."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import product
from math import exp, inf, log, log1p
from pathlib import Path
from statistics import fmean, median
from typing import Any

import click
import numpy as np
from scipy.optimize import minimize

from benchmarks.twin import FOLDER
from loadtest.sizing.estimate import Model, estimate, read_model
from loadtest.sizing.gpus import parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.roofline import CALIBRATED, Efficiency, estimate_profile
from loadtest.twin.fit.replay import Miss, misses
from loadtest.twin.fit.stretch import Row, Stretch, cut
from loadtest.workload.records import read_records

TARGETS = {"ttft": 0.25, "tpot": 0.15}
LAUNCHES = {
    "llama-8b": ("llama-3.1-8b", Flags(131_072)),
    "qwen-27b": ("qwen3.5-27b", Flags(32_768, max_num_seqs=128, language_model_only=True)),
}
# Where a calibration starts, and stays in whatever its runs do not show. No value here comes from either model.
UNINFORMED = Efficiency(
    arithmetic=1,
    kernel_us=2,
    launch_us=20,
    python_launch_us=20,
    hybrid_launch=1,
    launch_share=0.5,
    latency_ms=2,
    prompt_us=1,
    output_us=10,
)
FACTORS = (8, 2, 1.3, 1.1)
PULL = 1e-4


@dataclass(frozen=True)
class TimedModel:
    model: Model
    gpu: str
    flags: Flags
    runs: list[Stretch]

    def medians(self, efficiency: Efficiency, runs: Sequence[Stretch] = ()) -> list[list[Miss]]:
        """TTFT and TPOT of each run, replayed at its recorded arrivals."""
        gpu = parse_gpu(self.gpu)
        profile = estimate_profile("", self.model, gpu, estimate(self.model, gpu, self.flags), efficiency)
        return [[miss for miss in misses(profile, [run]) if miss.percentile == 50] for run in runs or self.runs]


@click.command()
@click.option("--timings", type=FOLDER, required=True, help="Has llama-8b.jsonl and qwen-27b.jsonl.")
@click.option("--models", type=FOLDER, required=True, help="Has llama-3.1-8b.json and qwen3.5-27b.json.")
@click.option("--recalibrate", is_flag=True, help="Also find the efficiencies from both models.")
def main(timings: Path, models: Path, recalibrate: bool) -> None:
    timed = {
        name: TimedModel(
            read_model(json.loads((models / f"{config}.json").read_text()), None),
            "h100",
            flags,
            read_runs(timings / f"{name}.jsonl"),
        )
        for name, (config, flags) in LAUNCHES.items()
    }
    met, without = True, {}
    for name, unseen in timed.items():
        without[name] = calibrate([each for each in timed.values() if each is not unseen], UNINFORMED)
        met &= report(f"{name}, calibrated without it: {without[name]}", unseen, without[name])
    shipped = calibrate(list(timed.values()), without["qwen-27b"]) if recalibrate else CALIBRATED
    for name, seen in timed.items():
        report(f"{name}, calibrated on both models' closed loops: {shipped}", seen, shipped)
    if not met:
        raise click.ClickException("the median run of an unseen model missed its target")


def read_runs(file: Path) -> list[Stretch]:
    """A lone client's requests are moved apart: each met an idle engine, and must in a slower model too."""
    runs = cut(list(read_records(file, Row)))
    for run in runs:
        if run.name.startswith("closed-c1-"):
            run.sent[:] = [sent._replace(at=1000.0 * place) for place, sent in enumerate(run.sent)]
    return runs


def calibrate(timed: Sequence[TimedModel], best: Efficiency) -> Efficiency:
    """On the closed loops. Wide steps come first, since a host's cost has no slope while the GPU's hides it."""
    # It takes both kinds of model to show how their launches differ.
    names = [name for name in asdict(UNINFORMED) if len(timed) > 1 or name != "hybrid_launch"]

    @cache
    def loss(efficiency: Efficiency) -> float:
        if efficiency.launch_share > 1:
            return inf
        pull = PULL * sum(log(getattr(efficiency, name) / getattr(UNINFORMED, name)) ** 2 for name in names)
        return pull + sum(
            fmean(
                log1p((log1p(max(miss.error, -0.99)) / TARGETS[miss.metric]) ** 2)
                for run in each.medians(efficiency, [run for run in each.runs if run.name.startswith("closed-")])
                for miss in run
            )
            for each in timed
        )

    for factor, name in product(FACTORS, names):
        for step in (factor, 1 / factor):
            while loss(trial := scaled(best, {name: step})) < loss(best):
                best = trial

    def near(logs: Iterable[float]) -> Efficiency:
        return scaled(best, dict(zip(names, map(exp, logs), strict=True)))

    simplex = np.vstack([np.zeros(len(names)), -0.5 * np.eye(len(names))])
    options: Any = {"initial_simplex": simplex, "maxfev": 400, "adaptive": True}

    def loss_near(logs: Iterable[float]) -> float:
        return loss(near(logs))

    return near(minimize(loss_near, simplex[0], method="Nelder-Mead", options=options).x)


def scaled(start: Efficiency, factors: dict[str, float]) -> Efficiency:
    return replace(start, **{name: float(f"{getattr(start, name) * by:.3g}") for name, by in factors.items()})


def report(title: str, timed: TimedModel, efficiency: Efficiency) -> bool:
    """Whether the median run is within the targets."""
    click.echo(f"\n{title}\n\n| Run | TTFT p50 | TPOT p50 |\n|---|---|---|")
    found = timed.medians(efficiency)
    for run, row in zip(timed.runs, found, strict=True):
        click.echo(f"| {run.name} | {' | '.join(f'{miss.measured:,.1f} ms, {miss.error:+.0%}' for miss in row)} |")
    met = True
    for metric, target in TARGETS.items():
        errors = [abs(miss.error) for row in found for miss in row if miss.metric == metric]
        within = f"{sum(error <= target for error in errors)} of {len(errors)} runs within {target:.0%}"
        click.echo(f"{metric.upper()}: median run {median(errors):.1%}, worst {max(errors):.0%}, {within}")
        met &= median(errors) <= target
    return met


if __name__ == "__main__":
    main()
