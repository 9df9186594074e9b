"""Simulated capacity of `slack` and the published policies: python -m benchmarks.capacity --traces DIR

Each side's settings are chosen on the first half of each trace's rows; every figure comes from the second half.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean
from typing import NamedTuple

import click

from benchmarks.cases import CASES
from benchmarks.tuning import STEP, Aim, Kept, Knob, Trial, TuningCase, choice, knob, rung_of
from gateway.policies.loading import PUBLISHED
from loadtest.twin.conditions import Conditions

BUDGETS = (512, 768, 1024, 1536, 2048, 4096, 8192, 16384)
OWN_BUDGETS = (768, 1536, 8192)  # fewer for slack, whose runs take longer
QUEUED = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)  # times 1,024 tokens, for each second of the TTFT limit
WINDOWS = ((0, 0.5), (64, 0.0), (64, 0.5))  # with the KV usage from which each applies
CAPS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
TIMEOUTS = (0.25, 0.5, 0.75)
OVERLOADS = (1, 1.25, 1.5, 2, 3)  # times capacity


class Search(NamedTuple):
    aim: Aim
    after: str | None = None  # the rivals' search whose winner it begins with
    capped: bool = False  # by the gateway


SEARCHES = {
    "rivals": {
        "none": Search(Aim(shedding="none")),
        "retries": Search(Aim(retries=2), "none"),
        "99": Search(Aim(0.99), "none"),
        "90": Search(Aim(), "retries"),
        "tokens": Search(Aim(by_tokens=True), "90"),
        "cap": Search(Aim(), "none", capped=True),
    },
    "slack": {
        "retries": Search(Aim(retries=2)),
        "99": Search(Aim(0.99)),
        "none": Search(Aim(shedding="none")),
        "90": Search(Aim()),
        "tokens": Search(Aim(by_tokens=True)),
        "size-blind": Search(Aim(shedding="size-blind")),
    },
}
ROWS = {  # slack's search, and the rivals' searches of which the best counts, so that no cap is held against them
    "90%, `--retries 2`": ("retries", ["retries", "none"]),
    "99%": ("99", ["99"]),
    "90%, `shedding: none`": ("none", ["none"]),
    "90%": ("90", ["90", "none"]),
    "90%, rival with a static cap": ("90", ["cap", "90", "none"]),
    "90% of tokens": ("tokens", ["tokens"]),
    "90%, size-blind": ("size-blind", ["90", "none"]),
}


class Found(NamedTuple):
    setup: TuningCase
    tuned: float  # its capacity on the first half, if that was searched
    reported: list[float]  # on the second, for each seed


def knobs(key: str, search: Search) -> list[Knob]:
    """A rival's."""
    case = CASES[key]
    turns = [knob("budget", BUDGETS), choice(*({"policy": name} for name in PUBLISHED))]
    if case.shares_prefixes:
        turns.append(choice(*({"window": size, "threshold": usage} for size, usage in WINDOWS)))
    if search.aim.shedding != "none":
        turns.insert(0, knob("queued", [*(round(size * 1024 * (case.slo.ttft or 1)) for size in QUEUED), 0]))
    if search.capped:
        turns[:0] = knob("inflight", CAPS), lambda s, near: knob("wait", TIMEOUTS)(s, near) if s.inflight else []
    return turns


def find(traces: Path, kept: Kept, key: str, side: str, name: str, seeds: int, budget: int | None = None) -> Found:
    search, start = SEARCHES[side][name], CASES[key].start
    trial = Trial(key, traces, kept, search.aim)
    if side == "slack" and budget:
        setup, rung = TuningCase("slack", budget), rung_of(2 * start)
    elif side == "slack":
        setup, rung = trial.best(TuningCase("slack", OWN_BUDGETS[1]), rung_of(2 * start), [knob("budget", OWN_BUDGETS)])
    else:
        first = (
            find(traces, kept, key, side, search.after, seeds) if search.after else Found(TuningCase("lmetric"), 0, [])
        )
        setup, rung = trial.best(first.setup, rung_of(first.tuned or start), knobs(key, search))
    reports = (replace(trial, half="report", seed=seed + 1) for seed in range(seeds))
    found = Found(
        setup,
        0.0 if side == "slack" and budget else trial.load(rung),
        [trial.load(report.highest(setup, rung, 4)) for report in reports],
    )
    kept.put(f"{side}|{key}|{name}", found)
    return found


def overload(traces: Path, kept: Kept, key: str, found: Found) -> None:
    """Goodput at the highest overload, as a share of the most at any."""
    trial = Trial(key, traces, kept, SEARCHES["slack"]["retries"].aim, "report", 1)

    def goodput(load: float) -> float:
        summary = trial.run(found.setup, load, Conditions())
        return summary.goodput_rps if summary else 0.0

    if loads := [times * found.reported[0] for times in OVERLOADS if found.reported[0]]:
        rates = [kept.get(trial.name(found.setup, f"goodput at {load:.4g}"), partial(goodput, load)) for load in loads]
        kept.put(f"slack|{key}|overload", rates[-1] / max(rates))


def table(kept: Kept, keys: tuple[str, ...]) -> Iterator[str]:
    """What has not been measured is left blank."""

    def results(side: str, name: str) -> list[Found | None]:
        stored = (kept.results.get(f"{side}|{key}|{name}") for key in keys)
        return [Found(TuningCase(*each[0]), *each[1:]) if each else None for each in stored]

    def line(title: str, cells: list[str], last: str = "") -> str:
        return f"| {' | '.join([title, *cells, last])} |"

    def shown(side: list[Found | None], text: Callable[[Found], str]) -> list[str]:
        return [text(found) if found else "" for found in side]

    yield line("Simulated", [CASES[key].name for key in keys], "Geometric mean")
    yield "|" + "---|" * (len(keys) + 2)
    for row, (name, rival_names) in ROWS.items():
        options = zip(*(results("rivals", each) for each in rival_names), strict=True)
        rivals = [max(filter(None, each), key=_capacity) if all(each) else None for each in options]
        ours = results("slack", name)
        for title, side in (("best published", rivals), ("`slack`", ours)):
            yield line(f"{row}: {title}", shown(side, lambda found: f"{_capacity(found):.3g}"))
            yield line("(settings; first half)", shown(side, lambda found: f"{found.setup}; {found.tuned:.3g}"))
        ratios = [_ratio(*pair) for pair in zip(ours, rivals, strict=True)]
        overall = f"**{geometric_mean(filter(None, ratios)):.2f}**" if all(ratios) else ""
        yield line(f"**{row}: ratio**", ["" if ratio is None else f"**{ratio:.2f}**" for ratio in ratios], overall)
    shares = (kept.results.get(f"slack|{key}|overload") for key in keys)
    title = f"`slack`'s goodput at {OVERLOADS[-1]} times capacity, `--retries 2`, of its peak"
    yield line(title, ["" if share is None else f"{share:.0%}" for share in shares])
    seeds = {len(each.reported) for side in SEARCHES for name in SEARCHES[side] for each in results(side, name) if each}
    counts = " or ".join(map(str, sorted(seeds))) or "0"
    yield f"\nSeeds for each figure: {counts}. Capacities are found to within {STEP - 1:.0%}."


def _capacity(found: Found) -> float:
    return mean(found.reported)


def _ratio(ours: Found | None, rival: Found | None) -> float | None:
    return _capacity(ours) / _capacity(rival) if ours and rival and _capacity(rival) else None


NAMES = list({**SEARCHES["rivals"], **SEARCHES["slack"], "overload": None})


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
@click.option("--case", "keys", type=click.Choice(list(CASES)), multiple=True, default=list(CASES))
@click.option("--row", "names", type=click.Choice(NAMES), multiple=True, default=NAMES)
@click.option("--side", type=click.Choice(["both", *SEARCHES, "neither"]), default="both", help="Whom to run.")
@click.option("--keep", type=click.Path(dir_okay=False, path_type=Path), help="A JSON file of runs, not to repeat.")
@click.option("--afresh", is_flag=True, help="First forget this side's runs of these cases, as after a change of code.")
@click.option("--seeds", type=click.IntRange(min=1), default=1)
@click.option("--budget", type=click.IntRange(min=1), help="slack's token budget, in place of a search for it.")
def main(
    traces: Path,
    keys: tuple[str, ...],
    names: tuple[str, ...],
    side: str,
    keep: Path | None,
    afresh: bool,
    seeds: int,
    budget: int | None,
) -> None:
    gc.set_threshold(100_000)
    kept, sides = Kept(keep), [each for each in SEARCHES if side in (each, "both")]
    if afresh:
        kept.forget(lambda name: name.startswith(tuple(f"{each}|{key}|" for each in sides for key in keys)))
    for name, each, key in ((name, each, key) for name in names for each in sides for key in keys):
        if name in SEARCHES[each]:
            found = find(traces, kept, key, each, name, seeds, budget)
            click.echo(f"{name}, {key}: {found.setup}: {found.tuned:.3g}, then {_capacity(found):.3g}", err=True)
        elif (each, name) == ("slack", "overload"):
            overload(traces, kept, key, find(traces, kept, key, each, "retries", seeds, budget))
    click.echo("\n".join(table(kept, keys)))


if __name__ == "__main__":
    main()
