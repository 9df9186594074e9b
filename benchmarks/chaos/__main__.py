"""Harm replicas, gateways and Redis under load while clients cancel, and check every request: make chaos"""

from collections import Counter
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

import click

from benchmarks.chaos.run import FULL_RUN, run


@click.command(help=__doc__)
@click.option("--requests", type=click.IntRange(1), default=FULL_RUN, show_default=True)
@click.option("--clients", type=click.IntRange(1), default=64, show_default=True, help="Besides the agents.")
@click.option("--seed", type=click.IntRange(0), default=1, show_default=True)
def main(requests: int, clients: int, seed: int) -> None:
    folder = Path(mkdtemp(prefix="weir-chaos-"))
    result = run(requests, clients, seed, folder)
    click.echo(f"{len(result.endings):,} requests, of which {result.moved:,} moved to another replica")
    endings = Counter(map(str, result.endings.values()))
    for heading, counts in ("Faults", result.faults), ("Endings", endings), ("Whole, by pool", +result.pools):
        click.echo(f"{heading}: " + "; ".join(f"{count:,} {name}" for name, count in counts.most_common()))
    click.echo(f"Sessions at one gateway, at most: {result.resident:,} resident, {result.waiting:,} waiting")
    for sizes in zip(*result.resident_mb, strict=True):
        click.echo("A gateway's resident MB after each quarter: " + ", ".join(f"{size:.1f}" for size in sizes))
    if problems := result.problems():
        raise click.ClickException(f"{'; '.join(problems)}. The logs are in {folder}")
    rmtree(folder)
    click.echo(
        "Every request ended once, none failed without output, gauges are at zero and memory is within its bound."
    )


if __name__ == "__main__":
    main()
