"""The share of mutmut's small changes to the core and the policies that their direct tests notice."""

import subprocess
import sys
from collections import Counter
from random import Random

import click

TARGET = 0.85
MUTMUT = [sys.executable, "-m", "mutmut"]


def verdicts() -> dict[str, str]:
    listing = subprocess.run([*MUTMUT, "results", "--all", "true"], capture_output=True, text=True, check=True).stdout
    return dict(line.strip().split(": ") for line in listing.splitlines() if "__mutmut_" in line)


@click.command()
@click.option("--sample", type=click.IntRange(min=1), help="Try only this many, drawn at random.")
@click.option("--seed", default=0, show_default=True)
@click.option("--jobs", default=1, show_default=True, help="Mutants tried at once.")
def main(sample: int | None, seed: int, jobs: int) -> None:
    """List the mutants that survive, for `mutmut show NAME`, and fail below the target."""
    run = [*MUTMUT, "run", "--max-children", str(jobs)]
    subprocess.run([*run, "gateway.core.errors.*"], check=True)  # mutmut lists mutants only after some run
    names = sorted(verdicts())
    chosen = Random(seed).sample(names, min(sample, len(names))) if sample else names
    subprocess.run([*run, *(chosen if sample else ["*"])], check=True)
    found = verdicts()
    for name in sorted(chosen):
        if found[name] != "killed":
            click.echo(f"{found[name]}: {name}")
    counts = Counter(found[name] for name in chosen)
    score = (counts["killed"] + counts["timeout"]) / len(chosen)
    click.echo(f"{score:.1%} of {len(chosen)} mutants, out of {len(names)}, were killed or hung: {dict(counts)}")
    sys.exit(score < TARGET)


if __name__ == "__main__":
    main()
