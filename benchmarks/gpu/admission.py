"""One replica with the whole GPU, where only admission can differ. The twin predicts each run before it is made."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import click

from benchmarks.capacity import CAPS, TIMEOUTS
from benchmarks.cases import CASES
from benchmarks.fronts import Front, bench, cell, in_front
from gateway.core.settings import Settings
from loadtest.studies.summary import Summary, summarize
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate
from loadtest.workload.spec import WorkloadSpec

MIDDLE_S = 1770  # of either trace; the cap is tuned on rows before it
TUNING_S = 900
CASE = CASES["mooncake-conv"]
ROWS = 70  # the same at each speed, and half as many at the lightest
LIGHT, KNEE, ABOVE = 0.3, 0.5, 0.75  # speeds; at the knee the twin expects the direct run to give way


@dataclass
class Admission:
    traces: Path
    peers: Path
    out: Path
    fronts: dict[str, Front] = field(init=False)

    def __post_init__(self) -> None:
        slack = Settings(slo=CASE.slo)
        self.fronts = {"direct": "direct", "slack": slack, "vllm-router": "vllm-router", "static cap": self._tune_cap()}

    def run(self, url: str) -> None:
        columns = "Attainment (by tokens) | TTFT p50 / p95 | TPOT p50 / p95"
        click.echo(f"| Load | Through | {columns} | Twin: {columns} |\n" + "|---" * 8 + "|")
        for speed, rows in ((KNEE, ROWS), (ABOVE, ROWS), (LIGHT, ROWS // 2)):
            for name in self.fronts:
                self._measure(url, name, speed, rows)

    def _measure(self, url: str, name: str, speed: float, rows: int) -> None:
        front = self.fronts[name]
        settings = front if isinstance(front, Settings) else Settings(policy="round-robin", slo=CASE.slo)
        predicted = self._predict(settings, MIDDLE_S, speed, rows)
        folder = self.out / f"{CASE.name}-{speed}-{name}".replace(" ", "-").lower()
        load = ["--trace", self._trace, "--start", f"{MIDDLE_S}s", "--limit", rows, "--speed", speed]
        with in_front(front, [url], folder, self.peers) as urls:
            measured = bench(urls, folder / "run", *load, "--slo", CASE.slo, "--max-model-len", 131072)
        cells = [f"{CASE.name} {speed:g}x", name, cell(measured), *latencies(measured)]
        cells += [cell(predicted), *latencies(predicted)]
        click.echo("| " + " | ".join(cells) + " |")

    def _predict(self, settings: Settings, start_s: float, speed: float, rows: int) -> Summary:
        workload = WorkloadSpec(trace=self._trace, start_s=start_s, limit=rows, speed=speed).build()
        return summarize(simulate(workload, parse_fleet(["llama-8b-h100"]), settings), settings, workload.duration_s)

    def _tune_cap(self) -> Settings:
        base = Settings(policy="least-inflight", slo=CASE.slo)

        def attainment(settings: Settings) -> float:
            return sum(self._predict(settings, TUNING_S, speed, 2 * ROWS).attainment for speed in (KNEE, ABOVE))

        waits = [share * (base.slo.ttft or 1.0) for share in TIMEOUTS]
        best = max((replace(base, max_inflight=c, queue_timeout=wait) for c in CAPS for wait in waits), key=attainment)
        click.echo(f"{CASE.name}: static cap {best.max_inflight}, queue timeout {best.queue_timeout} s", err=True)
        return best

    @property
    def _trace(self) -> Path:
        return self.traces / str(CASE.trace)


def latencies(summary: Summary) -> list[str]:
    ttft, tpot = summary.ttft_ms, summary.tpot_ms
    return [f"{ttft.p50 or 0:.0f} / {ttft.p95 or 0:.0f}", f"{tpot.p50 or 0:.0f} / {tpot.p95 or 0:.0f}"]
