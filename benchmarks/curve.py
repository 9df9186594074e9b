"""The README's plot of simulated goodput against load: python -m benchmarks.curve --traces DIR > FILE.svg"""

from dataclasses import replace
from pathlib import Path

import click

from benchmarks.cases import CASES
from gateway.core.settings import Settings
from loadtest.report.axes import Axis
from loadtest.report.charts import Series, line_chart, standalone
from loadtest.studies.summary import summarize
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate

CASE = CASES["azure-conv"]
SPEEDS = (5, 10, 12, 14, 16, 19, 23, 28)
SLACK = Settings(slo=CASE.slo)
ARMS = {
    "slack": SLACK,
    "slack, size-blind": replace(SLACK, shedding="size-blind"),
    "lmetric, best static cap": replace(SLACK, policy="lmetric", max_inflight=128, queue_timeout=0.5),
    "lmetric": replace(SLACK, policy="lmetric"),
}


def point(traces: Path, settings: Settings, speed: float) -> tuple[float, float]:
    workload = CASE.workload(traces, "report", speed, seed=1)
    summary = summarize(simulate(workload, parse_fleet(CASE.fleet), settings, 1), settings, workload.duration_s)
    return summary.offered_rps, summary.goodput_rps


@click.command(help=__doc__)
@click.option("--traces", type=click.Path(exists=True, file_okay=False, path_type=Path), required=True)
def main(traces: Path) -> None:
    series = [Series(name, [point(traces, arm, speed) for speed in SPEEDS], "both") for name, arm in ARMS.items()]
    click.echo(standalone(line_chart(series, Axis("Offered requests/s (simulated)"), Axis("Good requests/s"))))


if __name__ == "__main__":
    main()
