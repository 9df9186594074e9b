"""Checks of the studies themselves, in the twin and with their default options. Every figure is simulated.

python -m benchmarks.studies winners     how often `weir compare` names a winner, wrongly and rightly
python -m benchmarks.studies capacity    `weir capacity` against a dense sweep
python -m benchmarks.studies overload    goodput from capacity to three times it
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import click

from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.options import POLICY
from loadtest.studies.compare import Compare
from loadtest.studies.goal import Goal
from loadtest.studies.measure import Subject, measure
from loadtest.studies.results import Result, Sweep
from loadtest.studies.search import find_limit
from loadtest.studies.simulated import SimTarget
from loadtest.studies.sweep import LoadSearch, Method
from loadtest.studies.warmup import default_warmup
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.spec import WorkloadSpec

SLO = Slo(ttft=1.0, tpot=0.05)
SPEED_NOISE, TRUE_GAIN = 0.03, 0.10
OTHER_SEEDS = 10**9  # for calibration and references, apart from every seed that is judged
DENSE = [0.88 + step / 100 for step in range(25)]  # multiples of the capacity found
OVERLOADS = (0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0)


@dataclass(frozen=True)
class StudyCase:
    fleet: str
    spec: WorkloadSpec
    policy: str
    slo: Slo = SLO

    def __str__(self) -> str:
        return f"{self.spec.label} on {self.fleet}, {self.policy}"

    def subject(self, name: str = "", speed: float = 1.0, noise: float = 0.0) -> Subject:
        target = SimTarget(parse_fleet([f"{self.fleet}@{speed}"]), Conditions(speed_noise=noise))
        return Subject(name, target, Settings(policy=self.policy, slo=self.slo))

    def at(self, load: float) -> "StudyCase":
        return replace(self, spec=replace(self.spec, speed=load) if self.spec.trace else replace(self.spec, rate=load))

    def capacity(self) -> Sweep:
        search = LoadSearch(self.subject(), self.spec, Method(Goal(), quiet=True))
        search.run()
        return search.sweep()

    def runs(self, count: int, speed: float = 1.0, noise: float = 0.0) -> list[Result]:
        subject = self.subject(speed=speed, noise=noise)
        workloads = ((seed, self.spec.build(seed)) for seed in range(OTHER_SEEDS, OTHER_SEEDS + count))
        return [measure(subject, workload, seed, default_warmup(workload)).result for seed, workload in workloads]


class Wins(NamedTuple):
    first_won: int
    second_won: int
    mean_repeats: float
    gain: float  # of the first arm, over all comparisons


def tally_winners(case: StudyCase, second_speed: float, comparisons: int) -> Wins:
    subjects = [case.subject("first", 1.0, SPEED_NOISE), case.subject("second", second_speed, SPEED_NOISE)]
    studies = [Compare(subjects, case.spec, seed=seed, quiet=True).run().study for seed in range(comparisons)]
    first, second = (fmean(each for study in studies for each in study.arms[arm].goodputs) for arm in (0, 1))
    winners = [study.winner for study in studies]
    repeats = fmean(len(study.arms[0].goodputs) for study in studies)
    return Wins(winners.count("first"), winners.count("second"), repeats, first / second - 1)


def speed_for_gain(case: StudyCase, runs: int) -> float:
    """The speed of a fleet over which this one has TRUE_GAIN more goodput."""

    def goodput(slowdown: float) -> float:
        return fmean(result.goodput_rps for result in case.runs(runs, 1 / slowdown, SPEED_NOISE))

    wanted = goodput(1.0) / (1 + TRUE_GAIN)
    return 1 / (1 + find_limit(lambda more: goodput(1 + more) - wanted, 0.04, tolerance=0.05).load)


def dense_capacity(case: StudyCase, around: float, repeats: int, multiples: Sequence[float] = DENSE) -> float:
    """The highest load that passes. Its runs are as long as the search's, and have other arrivals."""
    for multiple in reversed(multiples):
        if median(result.attainment for result in case.at(around * multiple).runs(repeats)) >= Goal().attainment:
            return around * multiple
    raise click.ClickException(f"{case}: no load near {around:g} passed")


def _trace_cases(traces: Path | None, policy: str) -> list[StudyCase]:
    if traces is None:
        return []
    conversations = WorkloadSpec(trace=traces / "azure_2023_conv.csv", start_s=1800, limit=2500)
    code = WorkloadSpec(trace=traces / "azure_2023_code.csv", start_s=1800, limit=2500)
    mooncake = WorkloadSpec(trace=traces / "mooncake_conversation.jsonl.gz", start_s=1800, limit=1500)
    fleet = "llama-8b-h100:2"
    return [
        StudyCase(fleet, conversations, policy),
        StudyCase(fleet, code, policy),
        StudyCase(fleet, mooncake, policy, Slo(5.0, 0.05)),
    ]


traces_option = click.option("--traces", type=click.Path(exists=True, path_type=Path), help="Azure and Mooncake files.")


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--policy", type=POLICY, default="round-robin", show_default=True)
@click.option("--comparisons", default=200, show_default=True)
def winners(policy: str, comparisons: int) -> None:
    case = StudyCase("qwen-27b-h100-slow-host", WorkloadSpec(name="1024x64", duration_s=40), policy)
    case = case.at(case.capacity().capacity_load)
    click.echo(f"{case} at {case.spec.rate:g} requests/s, its capacity; {SPEED_NOISE:.0%} noise in speed")
    slower = {"itself": 1.0, "10% less goodput": speed_for_gain(case, 200)}
    for name, speed in slower.items():
        tally = tally_winners(case, speed, comparisons)
        click.echo(
            f"against {name} (speed {speed:.3f}, gain {tally.gain:+.1%}): won {tally.first_won},"
            f" lost {tally.second_won} of {comparisons}; {tally.mean_repeats:.1f} repeats on average"
        )


@main.command()
@traces_option
def capacity(traces: Path | None) -> None:
    cases = [
        StudyCase("qwen-27b-h100-slow-host:2", WorkloadSpec(name="chat-1k"), "slack"),
        StudyCase("qwen-27b-h100-slow-host:2", WorkloadSpec(name="chat"), "least-inflight"),
        StudyCase("llama-8b-h100", WorkloadSpec(name="chat-1k"), "round-robin"),
        StudyCase("llama-8b-h100:2", WorkloadSpec(name="long"), "lmetric"),
        *_trace_cases(traces, "lmetric"),
    ]
    for case in cases:
        sweep = case.capacity()
        if not sweep.limit_found:
            click.echo(f"{case}: no limit found")
            continue
        point = sweep.at_capacity
        if point and not case.spec.trace:
            case = replace(case, spec=replace(case.spec, duration_s=point.window_s))
        dense = dense_capacity(case, sweep.capacity_load, repeats=1 if case.spec.trace else 5)
        click.echo(
            f"{case}: {sweep.axis} {sweep.capacity_load:g} in {len(sweep.points)} points;"
            f" dense sweep {dense:.4g}; error {sweep.capacity_load / dense - 1:+.1%}"
        )


@main.command()
@traces_option
@click.option("--policy", type=POLICY, default="slack", show_default=True)
def overload(traces: Path | None, policy: str) -> None:
    for case in [
        StudyCase("qwen-27b-h100-slow-host:2", WorkloadSpec(name="chat-1k"), policy),
        *_trace_cases(traces, policy),
    ]:
        load = case.capacity().capacity_load
        results = [case.at(load * multiple).runs(1)[0] for multiple in OVERLOADS]
        goodputs = [result.goodput_rps for result in results]
        tokens = [result.good_input_tokens_per_s + result.good_output_tokens_per_s for result in results]
        click.echo(
            f"{case}: goodput {' '.join(f'{each:.3g}' for each in goodputs)} at {OVERLOADS} x capacity; the last is"
            f" {goodputs[-1] / max(goodputs):.1%} of the peak ({tokens[-1] / max(tokens):.1%} in good tokens)"
        )


if __name__ == "__main__":
    main()
