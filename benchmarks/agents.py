"""Simulated turns a minute of coding agents, by policy: python -m benchmarks.agents --sessions PATH

Every other session is for tuning, and the rest are reported.
"""

import gc
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import inf
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean
from typing import NamedTuple

import click

from benchmarks.cases import Half
from benchmarks.tuning import SELF_RELIANT, Kept
from gateway.core.settings import Settings
from gateway.policies.loading import PUBLISHED
from loadtest.studies.results import Result
from loadtest.studies.sessions import agent_figures, tally
from loadtest.studies.summary import cache_hit_rate, output_rate
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import PLAIN, Simulation
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.model import end_s
from loadtest.workload.published import read_published

PROFILE = "llama-8b-h100"
THINK_CAP_S = 10.0
WARMUP_S = 1200.0  # every session starts at its smallest, and takes about this long to grow
REPLICA_HOURS = 4.0  # in a crowded window: 2,000 turns or more, of some 50 sessions
SHORT_HOURS = 1.5  # in the windows of the other groups
HOST_GIB = 128  # 1,048,576 tokens, or some 14 sessions
WAITS = {"unlimited": inf, "default": Settings().session_wait, "none": 0.0}


class AgentFleet(NamedTuple):
    replicas: int
    agents: int  # a replica
    host_gib: int = 0  # of offloading, for each replica

    def __str__(self) -> str:
        return f"{self.replicas} x {self.agents}" + f", +{self.host_gib} GiB" * bool(self.host_gib)


class Done(NamedTuple):
    turns_per_min: float
    output_tokens_per_s: float
    cache_hit_rate: float
    mean_prompt: float  # tokens; a policy that favoured short turns would show here
    wait_p99_s: float
    longest_wait_s: float
    session_p50_s: float
    abandoned: int  # sessions, after a refusal


CROWDED = [AgentFleet(replicas, agents) for replicas in (1, 4) for agents in (8, 16)]
GROUPS = {
    "crowded": CROWDED,
    "roomy": [AgentFleet(1, 3), AgentFleet(4, 3)],
    "host-fits": [AgentFleet(1, 8, HOST_GIB), AgentFleet(4, 8, HOST_GIB)],
    "host-full": [AgentFleet(1, 24, HOST_GIB), AgentFleet(4, 24, HOST_GIB)],
}


def simulation(
    sessions: Path,
    fleet: AgentFleet,
    settings: Settings,
    half: Half = "tune",
    seed: int = 0,
    hours: float = REPLICA_HOURS,
    conditions: Conditions = PLAIN,
) -> tuple[Simulation, AgentWorkload]:
    scripts = [script.scaled(think_cap_s=THINK_CAP_S) for script in read_published(sessions)[half == "report" :: 2]]
    Random(seed).shuffle(scripts)
    specs = parse_fleet([f"{PROFILE}:{fleet.replicas}+{fleet.host_gib}GiB"])
    duration_s = WARMUP_S + 3600 * hours / fleet.replicas
    workload = AgentWorkload([], duration_s, fleet.replicas * fleet.agents, retries=2, scripts=scripts)
    workload = workload.within(specs[0].profile.context_limit)
    if settings.policy in SELF_RELIANT:
        conditions = replace(conditions, predicted=False, scrape_s=None)
    return Simulation(workload, specs, settings, seed, conditions), workload


def done(run: Simulation, workload: AgentWorkload) -> Done:
    records, stop_s = run.run(), workload.duration_s
    figures = Result(**agent_figures([tally(records, workload, WARMUP_S, stop_s)]))
    turns = [record for record in records if record.outcome == "ok" and WARMUP_S <= end_s(record) <= stop_s]
    assert figures.session_wait_ms and figures.session_time_ms and figures.sessions
    return Done(
        round(figures.turns_per_min or 0.0, 2),
        round(output_rate(records, WARMUP_S, stop_s), 1),
        round(cache_hit_rate(turns) or 0.0, 3),
        round(fmean(record.input_tokens or 0 for record in turns)),
        round((figures.session_wait_ms.p99 or 0.0) / 1000, 1),
        round(max(record.queue_ms or 0.0 for record in records) / 1000, 1),
        round((figures.session_time_ms.p50 or 0.0) / 1000),
        figures.sessions.abandoned,
    )


def key_of(fleet: AgentFleet, name: str, half: Half, seed: int) -> str:
    return f"{'slack' if name in WAITS else 'rivals'}|{fleet}|{half} {seed}|{name}"


def measured(kept: Kept, sessions: Path, fleet: AgentFleet, name: str, half: Half, seeds: int) -> Done:
    """`name` is a published policy, or one of slack's WAITS. The mean over the seeds."""
    settings = Settings(policy="slack", session_wait=WAITS[name]) if name in WAITS else Settings(policy=name)
    hours = REPLICA_HOURS if fleet in CROWDED else SHORT_HOURS
    runs = []
    for seed in range(seeds):
        if (key := key_of(fleet, name, half, seed)) not in kept.results:
            kept.put(key, result := done(*simulation(sessions, fleet, settings, half, seed, hours)))
            click.echo(f"{key}: {result}", err=True)
        runs.append(kept.results[key])
    return Done(*map(fmean, zip(*runs, strict=True)))  # type: ignore[arg-type]


def rivals(fleet: AgentFleet) -> list[str]:
    """None of them holds a request back, so on one replica they are all the same."""
    return list(PUBLISHED) if fleet.replicas > 1 else ["lmetric"]


def table(kept: Kept, sessions: Path, group: str, half: Half, seeds: int) -> Iterator[str]:
    """The rival is the best on the very half that is shown. What has not been measured is left out."""

    def known(fleet: AgentFleet, names: list[str]) -> dict[str, Done]:
        whole = [
            name for name in names if all(key_of(fleet, name, half, seed) in kept.results for seed in range(seeds))
        ]
        return {name: measured(kept, sessions, fleet, name, half, seeds) for name in whole}

    yield f"\n| Simulated, {group} | Policy | Turns/min | Tokens/s | Hits | Prompt | Wait p99, most | Session | Lost |"
    yield "|" + "---|" * 9
    ratios: dict[str, list[tuple[float, float]]] = {name: [] for name in WAITS}
    for fleet in GROUPS[group]:
        theirs = known(fleet, rivals(fleet))
        if best := max(theirs, key=theirs.__getitem__, default=None):
            yield _line(fleet, f"`{best}`, best of {len(theirs)}", theirs[best])
        for name, ours in known(fleet, list(WAITS)).items():
            yield _line(fleet, f"`slack`, wait {name}", ours)
            if best:
                tokens = max(each.output_tokens_per_s for each in theirs.values())
                ratios[name].append((ours[0] / theirs[best][0], ours.output_tokens_per_s / tokens))
    for name, pairs in ratios.items():
        if len(pairs) == len(GROUPS[group]):
            turns, tokens = map(geometric_mean, zip(*pairs, strict=True))
            yield f"| Geometric mean | ratio, wait {name} | **{turns:.2f}** | **{tokens:.2f}** | | | | | |"


def _line(fleet: AgentFleet, title: str, run: Done) -> str:
    rates = f"{run.turns_per_min:.1f} | {run.output_tokens_per_s:.0f} | {run.cache_hit_rate:.0%}"
    times = f"{run.wait_p99_s:.0f} s, {run.longest_wait_s:.0f} s | {run.session_p50_s:,.0f} s"
    return f"| {fleet} | {title} | {rates} | {run.mean_prompt:,.0f} | {times} | {run.abandoned:g} |"


@click.command(help=__doc__)
@click.option("--sessions", type=click.Path(exists=True, path_type=Path), required=True)
@click.option("--group", "groups", type=click.Choice(list(GROUPS)), multiple=True, default=list(GROUPS))
@click.option("--half", type=click.Choice(["tune", "report"]), default="report")
@click.option("--side", type=click.Choice(["both", "rivals", "slack", "neither"]), default="both", help="Whom to run.")
@click.option("--only", type=click.Choice([*PUBLISHED, *WAITS]), multiple=True, help="Run no other policy or wait.")
@click.option("--keep", type=click.Path(dir_okay=False, path_type=Path), help="A JSON file of runs, not to repeat.")
@click.option(
    "--afresh", is_flag=True, help="First forget this side's runs of these groups, as after a change of code."
)
@click.option("--seeds", type=click.IntRange(min=1), default=1)
def main(
    sessions: Path,
    groups: tuple[str, ...],
    half: Half,
    side: str,
    only: tuple[str, ...],
    keep: Path | None,
    afresh: bool,
    seeds: int,
) -> None:
    gc.set_threshold(100_000)
    kept, sides = Kept(keep), [each for each in ("rivals", "slack") if side in (each, "both")]
    runs = list(product(sides, [fleet for group in groups for fleet in GROUPS[group]]))
    if afresh:
        kept.forget(lambda name: name.startswith(tuple(f"{each}|{fleet}|{half} " for each, fleet in runs)))
    for each, fleet in runs:
        for name in WAITS if each == "slack" else rivals(fleet):
            if name in only or not only:
                measured(kept, sessions, fleet, name, half, seeds)
    for group in groups:
        click.echo("\n".join(table(kept, sessions, group, half, seeds)))


if __name__ == "__main__":
    main()
