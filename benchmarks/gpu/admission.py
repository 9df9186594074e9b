"""One replica with the whole GPU, where only admission can differ. The twin predicts each run before it is made."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import click

from benchmarks.capacity import CAPS, TARGET, TIMEOUTS
from benchmarks.cases import CASES, Case
from benchmarks.fronts import Front, bench, cell, in_front
from gateway.core.settings import Settings
from loadtest.studies.summary import Summary, summarize
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate
from loadtest.workload.spec import WorkloadSpec

MIDDLE_S = 1770  # of either trace; the cap is tuned on rows before it
TUNING_S = 900
STEP = 1.03


@dataclass(frozen=True)
class Plan:
    case: Case
    rows: int  # the same at each speed, and half as many at the lightest
    light: float
    knee: float  # where the twin expects the direct run to give way
    above: float  # the last load, as a multiple of the knee
    search: bool  # whether to move the knee to where the direct run is seen to miss the target


PLANS = {
    "azure-conv": Plan(CASES["azure-conv"], 700, light=2.0, knee=2.75, above=1.42, search=True),
    "mooncake-conv": Plan(CASES["mooncake-conv"], 70, light=0.3, knee=0.5, above=1.5, search=False),
}


@dataclass
class Admission:
    plan: Plan
    traces: Path
    peers: Path
    out: Path
    fronts: dict[str, Front] = field(init=False)

    def __post_init__(self) -> None:
        slack = Settings(slo=self.plan.case.slo)
        self.fronts = {"direct": "direct", "slack": slack, "vllm-router": "vllm-router", "static cap": self._tune_cap()}

    def run(self, url: str) -> None:
        plan = self.plan
        knee = self._find_knee(url)
        loads = [(knee, plan.rows), (round(knee * plan.above, 2), plan.rows), (plan.light, plan.rows // 2)]
        for speed, rows in loads:
            for name in self.fronts:
                if (name, speed) != ("direct", knee):
                    self._measure(url, name, speed, rows)

    def _find_knee(self, url: str) -> float:
        speed = self.plan.knee
        for steps_left in (2, 1, 0):
            attainment = self._measure(url, "direct", speed, self.plan.rows).attainment
            if attainment < TARGET or not self.plan.search or not steps_left:
                break
            speed = round(speed * STEP, 2)
        return speed

    def _measure(self, url: str, name: str, speed: float, rows: int) -> Summary:
        case, front = self.plan.case, self.fronts[name]
        settings = front if isinstance(front, Settings) else Settings(policy="round-robin", slo=case.slo)
        predicted = self._predict(settings, MIDDLE_S, speed, rows)
        folder = self.out / f"{case.name}-{speed}-{name}".replace(" ", "-").lower()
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
