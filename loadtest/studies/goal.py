"""What a load point has to meet: a share of good requests, or each limit at a percentile."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from gateway.core.record import Record
from gateway.core.slo import LIMITS, Slo
from loadtest.percentile import percentile
from loadtest.studies.measure import Measurement
from loadtest.studies.summary import judge


@dataclass(frozen=True)
class Goal:
    attainment: float = 0.9
    percentile: float | None = None
    token_attainment: float | None = None
    agents: bool = False  # a session that waits for minutes misses with one turn only, so their time is held to it too

    @property
    def most_waiting(self) -> float:
        return 1 - (self.percentile / 100 if self.percentile else self.attainment)

    def __str__(self) -> str:
        text = f"p{self.percentile:g} within the SLO" if self.percentile else f"{self.attainment * 100:g}% attainment"
        text += f" and {self.token_attainment * 100:g}% by tokens" if self.token_attainment else ""
        return text + f" and at most {self.most_waiting * 100:.3g}% of their time held" * self.agents

    def margin(self, run: Measurement) -> float:
        """Zero or more if the run meets the goal."""
        margin = run.result.attainment - self.attainment
        if self.percentile:
            limited = (timings for by_name in _timings(run).values() for timings in by_name.values())
            used = (percentile(sorted(each.used for each in timings), self.percentile) for timings in limited)
            margin = min((1 - share for share in used), default=margin)
        if self.agents:
            margin = min(margin, self.most_waiting - (run.result.waiting_share or 0.0))
        return min(margin, run.result.token_attainment - self.token_attainment) if self.token_attainment else margin

    def held_ms(self, run: Measurement) -> dict[str, float]:
        """Each limited latency at the percentile, of the requests that have no class with an SLO of its own."""
        if not self.percentile:
            return {}
        by_name = _timings(run)[run.subject.slo]
        return {
            name: percentile(sorted(each.ms for each in by_name[name]), self.percentile)
            for name in LIMITS
            if name in by_name
        }


class Timing(NamedTuple):
    """A request that was not served is infinitely late."""

    ms: float
    used: float  # as a share of that request's own limit


def _timings(run: Measurement) -> defaultdict[Slo, defaultdict[str, list[Timing]]]:
    """By SLO and by the limit's name."""
    settings = run.subject.settings
    groups: defaultdict[Slo, defaultdict[str, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    for record, _ in judge(run.records, settings):
        slo = settings.slo_for(record.model, record.service_class)
        for name, limit in _limits(slo.at(record.input_tokens), record).items():
            ms = (getattr(record, f"{name}_ms") or 0.0) if record.outcome == "ok" else inf
            groups[slo][name].append(Timing(ms, ms / 1000 / limit))
    return groups


def _limits(slo: Slo, record: Record) -> dict[str, float]:
    if record.stream:
        return {name: limit for name in LIMITS if (limit := getattr(slo, name))}
    limit = slo.whole_limit(record.tokens_per_choice)
    return {"e2e": limit} if limit < inf else {}
