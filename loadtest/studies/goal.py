"""What a load point has to meet: a share of good requests, or each limit at a percentile."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import inf

from gateway.core.record import Record
from gateway.core.slo import Slo
from loadtest.percentile import percentile
from loadtest.studies.measure import Measurement
from loadtest.studies.summary import judge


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
        margins = (
            1 - held_ms / 1000 / getattr(slo, name)
            for slo, records in _by_slo(run).items()
            for name, held_ms in self._held_ms(slo, records).items()
        )
        return min(margins, default=run.result.attainment - self.attainment)

    def held_ms(self, run: Measurement) -> dict[str, float]:
        """Of the requests that have no class with an SLO of its own."""
        return self._held_ms(run.subject.slo, _by_slo(run)[run.subject.slo])

    def _held_ms(self, slo: Slo, records: Sequence[Record]) -> dict[str, float]:
        """Each limited latency at the percentile, where a request that was not served is infinitely late."""
        if not self.percentile or not records:
            return {}
        latencies = {
            name: sorted((getattr(r, f"{name}_ms") or 0.0) if r.outcome == "ok" else inf for r in records)
            for name, limit in asdict(slo).items()
            if limit
        }
        return {name: percentile(values, self.percentile) for name, values in latencies.items()}


def _by_slo(run: Measurement) -> defaultdict[Slo, list[Record]]:
    settings = run.subject.settings
    groups: defaultdict[Slo, list[Record]] = defaultdict(list)
    for record, _ in judge(run.records, settings):
        groups[settings.slo_for(record.model, record.service_class)].append(record)
    return groups
