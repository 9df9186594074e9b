"""Simulated capacity of `slack` and the published policies: python -m benchmarks.capacity --traces DIR

Static caps are chosen on the first half of each trace's rows; every figure comes from the second half.
"""

from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import click

from benchmarks.cases import CASES, Case, Half
from gateway.core.settings import Settings
from gateway.policies.loading import PUBLISHED
from loadtest.studies.search import find_limit
from loadtest.studies.summary import summarize
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate

TARGET = 0.9
STEP = 0.015  # capacities are found to within this share
CAPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
TIMEOUTS = (0.25, 0.5, 0.75)  # of the TTFT limit


@dataclass(frozen=True)
class Trial:
    case: Case
    traces: Path
    half: Half
    seed: int
    by_tokens: bool = False

    def margin(self, settings: Settings, load: float) -> float:
        workload = self.case.workload(self.traces, self.half, load, self.seed)
        allowed = 1 - TARGET
        conditions = Conditions(give_up_tokens=allowed) if self.by_tokens else Conditions(give_up=allowed)
        records = simulate(workload, parse_fleet(self.case.fleet), settings, self.seed, conditions)
        summary = summarize(records, settings, workload.duration_s)
        return (summary.token_attainment if self.by_tokens else summary.attainment) - TARGET

    def capacity(self, settings: Settings, start: float) -> float:
        return find_limit(partial(self.margin, settings), start, max_points=14, tolerance=STEP).load

    def best(self, rivals: Iterable[Settings], leader: tuple[float, Settings]) -> tuple[float, Settings]:
        """The highest capacity. A rival that fails just above the leader's needs no search of its own."""
        for rival in rivals:
            above = leader[0] * (1 + STEP) or self.case.start / 4
            if self.margin(rival, above) >= 0:
                leader = self.capacity(rival, above), rival
        return leader


class Capacities(NamedTuple):
    """Capacities for one case and seed."""

    round_robin: float
    published: float
    capped: float
    slack: float
    size_blind: float
    published_tokens: float
    capped_tokens: float
    slack_tokens: float


def best_static_cap(traces: Path, key: str) -> Settings:
    """By turns: the cap and the queue's timeout, then the policy, then the first two again."""
    case = CASES[key]
    trial, first = Trial(case, traces, "tune", 0), Settings(policy="lmetric", slo=case.slo)
    leader = trial.capacity(first, case.start), first
    limits = [(cap, share * (case.slo.ttft or 1.0)) for cap in CAPS for share in TIMEOUTS]
    leader = trial.best([replace(first, max_inflight=cap, queue_timeout=wait) for cap, wait in limits], leader)
    leader = trial.best([replace(leader[1], policy=policy) for policy in PUBLISHED], leader)
    if leader[1].policy != first.policy:
        leader = trial.best([replace(leader[1], max_inflight=cap, queue_timeout=wait) for cap, wait in limits], leader)
    return leader[1]


def measure(traces: Path, key: str, capped: Settings, seed: int) -> Capacities:
    case = CASES[key]
    by_requests, by_tokens = Trial(case, traces, "report", seed), Trial(case, traces, "report", seed, by_tokens=True)
    slack = Settings(policy="slack", slo=case.slo)
    round_robin, *others = (replace(slack, policy=policy) for policy in PUBLISHED)
    baseline = by_requests.capacity(round_robin, case.start)
    published = by_requests.best(others, (baseline, round_robin))[0]
    return Capacities(
        round_robin=baseline,
        published=published,
        capped=by_requests.capacity(capped, published),
        slack=by_requests.capacity(slack, 1.5 * published),
        size_blind=by_requests.capacity(replace(slack, shedding="size-blind"), published),
        published_tokens=by_tokens.best(others, (by_tokens.capacity(round_robin, baseline), round_robin))[0],
        capped_tokens=by_tokens.capacity(capped, published),
        slack_tokens=by_tokens.capacity(slack, published),
    )


def column(capped: Settings, runs: list[Capacities]) -> dict[str, str]:
    """Means over seeds. A cap that loses on the reported half is not used there."""
    means = Capacities(*map(mean, zip(*runs, strict=True)))
    ratios = [run.slack / run.published for run in runs if run.published]
    return {
        "Round robin": f"{means.round_robin:.3g}",
        "Best published": f"{means.published:.3g}",
        "Published with the best static cap": f"{means.capped:.3g}",
        "(policy, cap, queue timeout)": f"{capped.policy}, {capped.max_inflight}, {capped.queue_timeout or 0:g} s",
        "`slack`": f"{means.slack:.3g}",
        "**`slack` / best published**": f"**{_times(means.slack, means.published)}**",
        "(range over seeds)": f"{min(ratios, default=0):.2f} to {max(ratios, default=0):.2f}",
        "**`slack` / with the best cap**": f"**{_times(means.slack, max(means.capped, means.published))}**",
        "Size-blind `slack`": f"{means.size_blind:.3g}",
        "Size-blind / best published": _times(means.size_blind, means.published),
        "Size-blind / with the best cap": _times(means.size_blind, max(means.capped, means.published)),
        "By tokens: best published": f"{means.published_tokens:.3g}",
        "By tokens: `slack`": f"{means.slack_tokens:.3g}",
        "By tokens: `slack` / best published": _times(means.slack_tokens, means.published_tokens),
        "By tokens: `slack` / with the best cap": _times(
            means.slack_tokens, max(means.capped_tokens, means.published_tokens)
        ),
    }


def _times(load: float, baseline: float) -> str:
    return f"{load / baseline:.2f}" if baseline else "none met it"


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--case", "keys", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--seeds", type=click.IntRange(min=1), default=3)
@click.option("--processes", type=click.IntRange(min=1), default=2)
def main(traces: Path, keys: tuple[str, ...], seeds: int, processes: int) -> None:
    with ProcessPoolExecutor(processes) as pool:
        caps = dict(zip(keys, pool.map(partial(best_static_cap, traces), keys), strict=True))
        runs = {key: [pool.submit(measure, traces, key, caps[key], seed + 1) for seed in range(seeds)] for key in keys}
        columns = [column(caps[key], [run.result() for run in runs[key]]) for key in keys]
    click.echo("| Simulated | " + " | ".join(CASES[key].name for key in keys) + " |\n|" + "---|" * (len(keys) + 1))
    for row in columns[0]:
        click.echo(f"| {row} | " + " | ".join(figures[row] for figures in columns) + " |")


if __name__ == "__main__":
    main()
