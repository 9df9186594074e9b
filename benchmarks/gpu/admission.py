"""One replica with the whole GPU, where only admission can differ. The twin predicts each run before it is made."""

from collections import Counter
from dataclasses import dataclass, field, replace
from math import ceil
from pathlib import Path

import click

from benchmarks.capacity import CAPS, TIMEOUTS
from benchmarks.cases import CASES, Case
from benchmarks.fronts import Front, bench, cell, in_front
from benchmarks.tuning import TARGET
from gateway.core.settings import Settings
from loadtest.studies.summary import Summary, summarize
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate
from loadtest.workload.spec import WorkloadSpec

MIDDLE_S = 1770  # of either trace; the cap is tuned on rows before it
TUNING_S = 900
STEP, MOST_STEPS = 1.03, 2
UNADMITTED = ("direct", "vllm-router")


@dataclass(frozen=True)
class LoadPlan:
    case: Case
    rows: int  # the same at each speed, and half as many at the lightest
    light: float
    knee: float  # where the twin expects the direct run to give way
    above: float  # the last load, as a multiple of the knee
    search: bool  # whether to move the knee to where the runs without admission are seen to miss the target
    repeats: int  # of `slack` at the last load


PLANS = {
    "azure-conv": LoadPlan(CASES["azure-conv"], 700, light=2.0, knee=2.75, above=1.4, search=True, repeats=3),
    "mooncake-conv": LoadPlan(CASES["mooncake-conv"], 70, light=0.3, knee=0.5, above=1.5, search=False, repeats=1),
}


@dataclass
class Admission:
    plan: LoadPlan
    traces: Path
    peers: Path
    out: Path
    fronts: dict[str, Front] = field(init=False)
    runs: Counter[tuple[str, float]] = field(default_factory=Counter)  # made so far, by front and speed

    def __post_init__(self) -> None:
        slack = Settings(slo=self.plan.case.slo)
        self.fronts = {"direct": "direct", "slack": slack, "vllm-router": "vllm-router", "static cap": self._tune_cap()}

    def run(self, url: str) -> None:
        plan, columns = self.plan, "Attainment (by tokens) | TTFT p50 / p95 | TPOT p50 / p95"
        click.echo(f"| Load | Through | {columns} | Twin: {columns} |\n" + "|---" * 8 + "|")
        knee = self._find_knee(url)
        above = ceil(round(knee * plan.above * 100, 6)) / 100
        for speed, rows in ((knee, plan.rows), (above, plan.rows), (plan.light, plan.rows // 2)):
            for name in self.fronts:
                while self.runs[name, speed] < (plan.repeats if (name, speed) == ("slack", above) else 1):
                    self._measure(url, name, speed, rows)

    def _find_knee(self, url: str) -> float:
        speed = self.plan.knee
        for _ in range(MOST_STEPS if self.plan.search else 0):
            if all(self._measure(url, name, speed, self.plan.rows).attainment < TARGET for name in UNADMITTED):
                break
            speed = round(speed * STEP, 2)
        return speed

    def _measure(self, url: str, name: str, speed: float, rows: int) -> Summary:
        case, front = self.plan.case, self.fronts[name]
        settings = front if isinstance(front, Settings) else Settings(policy="round-robin", slo=case.slo)
        predicted = self._predict(settings, MIDDLE_S, speed, rows)
        self.runs[name, speed] += 1
        folder = self.out / f"{case.name}-{speed}-{name}-{self.runs[name, speed]}".replace(" ", "-").lower()
        load = ["--trace", self._trace, "--start", f"{MIDDLE_S}s", "--limit", rows, "--speed", speed]
        with in_front(front, [url], folder, self.peers) as urls:
            measured = bench(urls, folder / "run", *load, "--slo", case.slo, "--max-model-len", 131072)
        cells = [f"{case.name} {speed:g}x", name, *describe(measured), *describe(predicted)]
        click.echo("| " + " | ".join(cells) + " |")
        return measured

    def _predict(self, settings: Settings, start_s: float, speed: float, rows: int) -> Summary:
        workload = WorkloadSpec(trace=self._trace, start_s=start_s, limit=rows, speed=speed).build()
        return summarize(simulate(workload, parse_fleet(["llama-8b-h100"]), settings), settings, workload.duration_s)

    def _tune_cap(self) -> Settings:
        plan, base = self.plan, Settings(policy="least-inflight", slo=self.plan.case.slo)

        def attainment(settings: Settings) -> float:
            speeds = (plan.knee, plan.knee * plan.above)
            return sum(self._predict(settings, TUNING_S, speed, 2 * plan.rows).attainment for speed in speeds)

        waits = [share * (base.slo.ttft or 1.0) for share in TIMEOUTS]
        best = max((replace(base, max_inflight=c, queue_timeout=wait) for c in CAPS for wait in waits), key=attainment)
        click.echo(f"{plan.case.name}: static cap {best.max_inflight}, queue timeout {best.queue_timeout} s", err=True)
        return best

    @property
    def _trace(self) -> Path:
        return self.traces / str(self.plan.case.trace)


def describe(summary: Summary) -> list[str]:
    ttft, tpot = summary.ttft_ms, summary.tpot_ms
    return [cell(summary), f"{ttft.p50 or 0:.0f} / {ttft.p95 or 0:.0f}", f"{tpot.p50 or 0:.0f} / {tpot.p95 or 0:.0f}"]
