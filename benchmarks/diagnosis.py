"""How often the diagnosis names a planted cause, and how often it finds a fault where none was planted."""

from collections import Counter

import click

from benchmarks.planted import plant
from gateway.diagnosis.rules import diagnose
from gateway.diagnosis.symptoms import Symptoms


@click.command()
@click.option("--first", default=940_000, show_default=True, help="The first seed. The rules were not set on these.")
@click.option("--runs", default=90, show_default=True)
def main(first: int, runs: int) -> None:
    right = Counter[tuple[str, str]]()
    for seed in range(first, first + runs):
        for kind in ("planted", "healthy"):
            cause, plot = plant(seed, planted=kind == "planted")
            records, readings = plot.run(seed)
            symptoms = Symptoms.of(records)
            for source, found in (("with gauges", diagnose(symptoms, readings)), ("records alone", diagnose(symptoms))):
                correct = (found.cause, found.culprit) == (cause, plot.culprit)
                right[kind, source] += correct
                if not correct:
                    click.echo(f"seed {seed}, {source}: {cause} was called {found.cause}. {' '.join(found.evidence)}")
    for (label, source), many in right.items():
        click.echo(f"{label}, {source}: {many} of {runs} right")


if __name__ == "__main__":
    main()
