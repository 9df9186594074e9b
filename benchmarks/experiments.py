"""Checks switchback experiments in the twin, with the gateway's own plan, ledger and interval. Simulated."""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import click

from gateway.config.experiment import ExperimentSpec
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.experiment.runner import unfinished_arrivals
from gateway.experiment.switchback.ledger import Ledger
from gateway.experiment.switchback.plan import Plan
from gateway.experiment.switchback.results import Contrast, Results
from loadtest.studies.search import find_limit
from loadtest.studies.summary import summarize
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from loadtest.workload.spec import WorkloadSpec

SETTINGS = Settings(slo=Slo(ttft=1.0, tpot=0.05))


@dataclass(frozen=True)
class SwitchbackTrial:
    arms: str
    fleet: str
    load: WorkloadSpec
    slice_s: float
    slices: int

    def plan(self, seed: int) -> Plan:
        return ExperimentSpec.model_validate({"arms": self.arms, "slice": self.slice_s, "seed": seed}).plan()

    def at(self, rate: float) -> "SwitchbackTrial":
        return replace(self, load=replace(self.load, rate=rate))

    def simulation(self, settings: Settings, seed: int) -> Simulation:
        workload = replace(self.load, duration_s=self.slice_s * self.slices).build(seed)
        return Simulation(workload, parse_fleet([self.fleet]), settings, seed)


# Short slices and bursty arrivals at capacity, so that one slice's backlog spills into the next.
SAME = SwitchbackTrial(
    "slack,slack", "qwen-27b-h100:1", WorkloadSpec(name="1024x64", rate=3.2, arrivals="gamma"), 10.0, 60
)
GAIN = SwitchbackTrial("round-robin,slack", "qwen-27b-h100:2", WorkloadSpec(name="1024x256"), 60.0, 20)


def switchback(trial: SwitchbackTrial, seed: int) -> tuple[list[Contrast], Results]:
    """Run an experiment with a look after every slice. Gives each look, and the final results."""
    plan, ledger, looks = trial.plan(seed), Ledger(since=0.0), []
    simulation, end = trial.simulation(SETTINGS, seed), trial.slice_s * trial.slices

    def tally(record: Record, request: Request, now: float) -> None:
        if request.slo.counts(record):
            ledger.add(plan, record.arrival_s, record, request.slo.miss(record) is None)

    def look(now: float) -> Results:
        ledger.count_unfinished(plan, unfinished_arrivals(simulation.dispatchers[0]), now)
        results = Results(plan, [ledger], 0.0, min(now, end), now)
        looks.append(results.compare())
        return results

    def switch(number: int, now: float) -> None:
        look(now)
        ledger.slice(number)
        simulation.configure(plan.arms[plan.arm_of(number)].over(SETTINGS))

    simulation.on_record.append(tally)
    for number in range(trial.slices):
        simulation.clock.at(number * trial.slice_s, partial(switch, number))
    simulation.run()
    return looks, look(max(simulation.clock.now, end))


def alone(trial: SwitchbackTrial, policy: str, seed: int) -> float:
    """A policy's attainment when it has the fleet for the whole of the same arrivals."""
    records = trial.simulation(replace(SETTINGS, policy=policy), seed).run()
    return summarize(records, SETTINGS.slo, trial.slice_s * trial.slices).attainment


def ever_names_a_winner(trial: SwitchbackTrial, seed: int) -> tuple[bool, float]:
    looks, results = switchback(trial, seed)
    return any(look.winner is not None for look in looks), results.arm(0).attainment or 0.0


def capacity(policy: str) -> float:
    """Requests a second at 90% attainment, on a seed that no experiment uses."""
    run = replace(GAIN, slices=15)
    return find_limit(lambda rate: alone(run.at(rate), policy, 0) - 0.9, 4.5, ceiling=9.0).load


def gain_row(trial: SwitchbackTrial, load: str, seed: int) -> str:
    looks, results = switchback(trial, seed)
    last, separate = looks[-1], [alone(trial, arm.policy, seed) for arm in results.plan.arms]
    gain, true_gain = last.attainment, separate[1] - separate[0]
    assert gain.estimate is not None
    named_after = next((number for number, look in enumerate(looks) if look.winner is not None), None)
    cells = (
        f"{trial.load.rate:.1f}, {load}",
        trial.slices,
        seed,
        "none" if last.winner is None else f"{results.plan.arms[last.winner].name}, {named_after}",
        f"{gain.estimate:.1%} ({gain.low:.1%} to {gain.high:.1%})",
        f"{separate[1]:.1%} - {separate[0]:.1%} = {true_gain:.1%}",
        f"{gain.estimate / true_gain - 1:+.0%}",
    )
    return "| " + " | ".join(map(str, cells)) + " |"


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--experiments", type=click.IntRange(min=1), default=200)
@click.option("--processes", type=click.IntRange(min=1), default=2)
def same(experiments: int, processes: int) -> None:
    """How often a policy is found to beat itself."""
    with ProcessPoolExecutor(processes) as pool:
        named, attainments = zip(*pool.map(partial(ever_names_a_winner, SAME), range(experiments)), strict=True)
    click.echo(
        f"Simulated: {sum(named)} of {experiments} experiments of {SAME.arms} ever named a winner in {SAME.slices} "
        f"looks ({sum(named) / experiments:.1%}); median attainment {median(attainments):.1%}."
    )


@main.command()
@click.option("--seeds", type=click.IntRange(min=1), default=2)
@click.option("--processes", type=click.IntRange(min=1), default=2)
def gain(seeds: int, processes: int) -> None:
    """The estimated gain of slack over round-robin, beside that of two separate runs."""
    click.echo("| Requests/s | Slices | Seed | Winner, after slices | Estimated gain | Separate runs | Error |")
    click.echo("|---" * 7 + "|")
    with ProcessPoolExecutor(processes) as pool:
        low, high = pool.map(capacity, GAIN.arms.split(","))
        trials = {  # a smaller gain needs more slices
            "round-robin's capacity": replace(GAIN.at(low), slices=120),
            "10% more": replace(GAIN.at(1.1 * low), slices=60),
            "slack's capacity": GAIN.at(high),
        }
        for row in [pool.submit(gain_row, trials[load], load, seed + 1) for load in trials for seed in range(seeds)]:
            click.echo(row.result())


if __name__ == "__main__":
    main()
