"""What a load point has to meet: a share of good requests, or each limit at a percentile."""

from dataclasses import asdict, dataclass
from math import inf

from loadtest.studies.measure import Measurement
from loadtest.studies.summary import judge, percentile


@dataclass(frozen=True)
class Goal:
    attainment: float = 0.9
    percentile: float | None = None

    def __str__(self) -> str:
        return f"p{self.percentile:g} within the SLO" if self.percentile else f"{self.attainment * 100:g}% attainment"

    def margin(self, run: Measurement) -> float:
        """Zero or more if the run meets the goal."""
        if not self.percentile or not run.result.offered:
            return run.result.attainment - self.attainment
        limits = asdict(run.subject.settings.slo)
        return min(1 - held_ms / 1000 / float(limits[name]) for name, held_ms in self.held_ms(run).items())

    def held_ms(self, run: Measurement) -> dict[str, float]:
        """Each limited latency at the percentile, where a request that was not served is infinitely late."""
        slo = run.subject.settings.slo
        records = [record for record, _ in judge(run.records, slo)]
        if not self.percentile or not records:
            return {}
        latencies = {
            name: sorted((getattr(r, f"{name}_ms") or 0.0) if r.outcome == "ok" else inf for r in records)
            for name, limit in asdict(slo).items()
            if limit
        }
        return {name: percentile(values, self.percentile) for name, values in latencies.items()}
