"""The README's plot of simulated goodput against load: python -m benchmarks.curve --traces DIR > FILE.svg"""

from pathlib import Path

import click

from benchmarks.tuning import Aim, Kept, Trial, TuningCase
from loadtest.report.axes import Axis
from loadtest.report.charts import Series, line_chart, standalone
from loadtest.twin.conditions import Conditions

SPEEDS = (10, 16, 21.5, 32, 64.5)  # the third is slack's capacity, and the last three times that
ARMS = {  # as benchmarks.capacity found them for callers that retry
    "slack": TuningCase("slack", 8192),
    "lmetric, engine tuned": TuningCase("lmetric", 1536, queued=16384),
    "lmetric, engine defaults": TuningCase("lmetric", 8192),
}


def point(traces: Path, setup: TuningCase, speed: float) -> tuple[float, float]:
    summary = Trial("azure-conv", traces, Kept(None), Aim(retries=2), "report", 1).run(setup, speed, Conditions())
    assert summary
    click.echo(f"{setup} at {speed:g}x: {summary.goodput_rps:.1f}/s, {summary.served_share:.0%} served", err=True)
    return summary.offered_rps, summary.goodput_rps


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
def main(traces: Path) -> None:
    series = [Series(name, [point(traces, arm, speed) for speed in SPEEDS], "both") for name, arm in ARMS.items()]
    click.echo(standalone(line_chart(series, Axis("Offered requests/s (simulated)"), Axis("Good requests/s"))))


if __name__ == "__main__":
    main()
