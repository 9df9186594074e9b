"""Checks experiments in the twin, with the gateway's own plan, ledger and interval. Simulated."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from math import sqrt
from random import Random
from statistics import mean, median, variance

import click

from gateway.config.experiment import POOL_SLICE, ExperimentSpec
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.experiment.runner import unfinished
from gateway.experiment.split import results as split
from gateway.experiment.switchback.ledger import Ledger, SliceTally
from gateway.experiment.switchback.plan import Arm, Plan, Split
from gateway.experiment.switchback.results import Contrast, Results
from loadtest.studies.search import find_limit
from loadtest.studies.summary import summarize
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation, simulate
from loadtest.workload.arrivals import lay_out
from loadtest.workload.model import Arrival, Workload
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
    "slack,slack", "qwen-27b-h100-slow-host:1", WorkloadSpec(name="1024x64", rate=3.2, arrivals="gamma"), 10.0, 60
)
GAIN = SwitchbackTrial("round-robin,slack", "qwen-27b-h100-slow-host:2", WorkloadSpec(name="1024x256"), 60.0, 20)


def switchback(trial: SwitchbackTrial, seed: int) -> tuple[list[Contrast], Results]:
    """Run an experiment with a look after every slice. Gives each look, and the final results."""
    plan, ledger, looks = trial.plan(seed), Ledger(since=0.0), []
    simulation, end = trial.simulation(SETTINGS, seed), trial.slice_s * trial.slices

    def tally(record: Record, request: Request, now: float) -> None:
        if request.slo.counts(record):
            ledger.add(plan, record.arrival_s, record, request.slo.miss(record) is None)

    def look(now: float) -> Results:
        ledger.count_unfinished(plan, (request.arrived for request in unfinished(simulation.dispatchers[0])), now)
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
    last, separate = looks[-1], [alone(trial, arm.name, seed) for arm in results.plan.arms]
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


# A pool is made of cells. A cell is one run of the twin: two replicas under sessions whose sizes
# differ widely, so that misses come both in bursts and by session.
CELL_REQUESTS, CELL_RATE, THINK_S = 2000, 3.0, 5.0
CELL_S = CELL_REQUESTS / CELL_RATE
SLOWER = 0.88  # the speed that costs a cell 5 points
LAYOUTS = {"10 and 10": (5, 5), "18 and 2": (9, 1)}  # replicas, and the cells, which hold 20,000 requests
ROUNDS = 2  # of that many
POOL_PLAN = Plan("test", (Arm("a"), Arm("b")), POOL_SLICE, 0.0, 0.0, split=Split("m", (1, 1)))

Cell = list[tuple[Record, bool]]  # each request, and whether it was good
Bank = list[list[Ledger]]  # the steps of each cell


def cell(speed: float, seed: int) -> Cell:
    rng, sessions, left = Random(seed), list[list[Arrival]](), CELL_REQUESTS
    while left:
        size, turns = min(round(rng.lognormvariate(6.5, 0.8)), 16_000), min(rng.randint(1, 9), left)
        sessions.append([Arrival(0.0, size + 100 * n, 64, session=f"{seed}-{left}") for n in range(turns)])
        left -= turns
    workload = Workload(lay_out(sessions, sorted(rng.uniform(0, CELL_S) for _ in sessions), THINK_S), CELL_S)
    fleet, settings = parse_fleet([f"qwen-27b-h100-slow-host:2@{speed}"]), replace(SETTINGS, policy="least-inflight")
    return [(record, SETTINGS.slo.miss(record) is None) for record in simulate(workload, fleet, settings, seed)]


def steps(run: Cell) -> list[Ledger]:
    """What a cell adds to the first arm in each slice. Tests share cells, so each is counted once."""
    ending = defaultdict(list)  # by the slice in which a request ends
    running = defaultdict(list)  # by the slice at whose end it is unfinished
    for record, good in run:
        ending[last := POOL_PLAN.slice_at(record.arrival_s + record.lasted_s)].append((record, good))
        for number in range(POOL_PLAN.slice_at(record.arrival_s), last):
            running[number].append((0, record.arrival_s))
    ledgers = [Ledger(since=0.0) for _ in range(max(ending) + 1)]
    for number, ledger in enumerate(ledgers):
        for record, good in ending[number]:
            split.count(ledger, POOL_PLAN, 0, record.arrival_s, record, good)
        split.count_unfinished(ledger, POOL_PLAN, running[number], 0.0)
    return ledgers


def pool_test(rounds: Sequence[Sequence[tuple[int, list[Ledger]]]]) -> tuple[int, int] | None:
    """Play each round's cells side by side, each for its arm, and look after every slice. The winner and its round."""
    ledger, now = Ledger(since=0.0), 0.0
    for played, cells in enumerate(rounds):
        start = 2 * POOL_PLAN.slice_at(now)
        for number in range(max(len(run) for _, run in cells)):
            now += POOL_SLICE
            ledger.unfinished, ledger.written = Counter(), now
            for arm, step in ((arm, run[number]) for arm, run in cells if number < len(run)):
                for sums, added, shift in (ledger.slices, step.slices, start), (ledger.sessions, step.sessions, 0):
                    for key, tally in added.items():
                        total = sums.setdefault(key + shift + arm, SliceTally())
                        total.offered += tally.offered
                        total.good += tally.good
                for key, count in step.unfinished.items():
                    ledger.unfinished[key + start + arm] += count
            if (winner := split.SplitResults(POOL_PLAN, [ledger], 0.0, now, now).compare().winner) is not None:
                return winner, played
    return None


def drawn_test(usual: Bank, canary: Bank, widths: tuple[int, int], rng: Random) -> tuple[int, int] | None:
    """A test whose cells are drawn at random. No cell plays twice in it."""
    first, second = (ROUNDS * width for width in widths)
    drawn = rng.sample(usual, first + second)
    pools = drawn[:first], drawn[first:] if canary is usual else rng.sample(canary, second)
    return pool_test([[(arm, run) for arm in (0, 1) for run in pools[arm][n::ROUNDS]] for n in range(ROUNDS)])


def standard_error(attainments: Sequence[Sequence[float]], widths: tuple[int, int]) -> float:
    """Of the difference after one round, from how far whole cells differ."""
    return sqrt(sum(variance(cells) / width for cells, width in zip(attainments, widths, strict=True)))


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


@main.command()
@click.option("--tests", type=click.IntRange(min=1), default=200)
@click.option("--cells", type=click.IntRange(min=10 * ROUNDS), default=40, help="Runs of the twin at each speed.")
def pools(tests: int, cells: int) -> None:
    """How often a test of pools names a winner between equals, and finds a canary that is slower."""
    banks = [[cell(speed, n * cells + seed) for seed in range(cells)] for n, speed in enumerate((1.0, SLOWER))]
    attainments = [[mean(good for _, good in run) for run in runs] for runs in banks]
    click.echo(f"Simulated. Usual cells attain {mean(attainments[0]):.1%}, slower ones {mean(attainments[1]):.1%}.")
    click.echo("Counts are of tests, within 20,000 requests and within 40,000.")
    click.echo("| Replicas | Standard error | Equal pools: a winner | Slower canary: found | Slower canary: wins |")
    click.echo("|---" * 5 + "|")
    usual, slower = ([steps(run) for run in runs] for runs in banks)
    for name, widths in LAYOUTS.items():
        rng = Random(name)
        equal, worse = (Counter(drawn_test(usual, bank, widths, rng) for _ in range(tests)) for bank in (usual, slower))
        counts = (
            ", ".join(map(str, accumulate(sum(ends[arm, n] for arm in arms) for n in range(ROUNDS))))
            for ends, arms in ((equal, (0, 1)), (worse, (0,)), (worse, (1,)))
        )
        click.echo(f"| {name} | {standard_error(attainments, widths):.1%} | {' | '.join(counts)} |")


if __name__ == "__main__":
    main()
