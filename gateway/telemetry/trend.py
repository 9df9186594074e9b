"""The last few minutes in short steps, for the dashboard."""

from collections import Counter, defaultdict, deque
from typing import NamedTuple

import msgspec

from gateway.core.record import Record
from gateway.diagnosis.symptoms import code_of
from gateway.experiment.switchback.tally import Figures, Tally

STEP = 2.0
STEPS = 150
RECENT_STEPS = 15
MOST_ENDS = 200  # kinds in a step; further ones keep their reason and lose their model and tenant
UNCOUNTED = ("invalid", "left")  # the verdicts of requests that attainment leaves out

Audience = tuple[str, str]  # a model, and a class if that has its own SLO; "" is none
End = tuple[str, str, str | None, str | None]  # verdict, code, model and tenant; "" is none, and None is not kept


class Step(msgspec.Struct):
    """The requests that ended in the moments before `time`, and the load then."""

    time: float
    figures: Figures
    refusals: dict[str, int]
    misses: dict[str, int]  # why the others were not good
    sent: dict[str, dict[str, int]]  # by model and pool
    queued: int
    inflight: int
    unstreamed: int  # whole answers that have no TTFT or TPOT


class StepCounts(NamedTuple):
    offered: dict[Audience, int]
    good: dict[Audience, int]
    ends: Counter[End]  # of those that were not good


class Trend:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=STEPS)
        self._counts: deque[StepCounts] = deque(maxlen=STEPS)
        self._recent: deque[tuple[dict[Audience, Tally], float]] = deque(maxlen=RECENT_STEPS)  # with their seconds
        self._open_step()

    def add(self, record: Record, verdict: str | None, model: str, service_class: str) -> None:
        """`verdict` is None if the request does not count as offered."""
        if verdict:
            self._tallies[model, service_class].add(record, verdict == "good")
            if record.model and record.pool and record.replica:
                self._sent[record.model][record.pool] += 1
        if record.outcome == "ok":
            self._unstreamed += not record.stream
            if verdict and verdict != "good":
                self.note(verdict, verdict, model, record.tenant)
        else:
            uncounted = "invalid" if record.outcome == "invalid" else "left"
            self.note(verdict or uncounted, code_of(record), model, record.tenant)

    def note(self, verdict: str, code: str, model: str = "", tenant: str | None = None) -> None:
        """A request that was not good."""
        end: End = verdict, code, model, tenant or ""
        self._ends[end if end in self._ends or len(self._ends) < MOST_ENDS else (verdict, code, None, None)] += 1

    def close_step(self, now: float, seconds: float, queued: int, inflight: int) -> None:
        tallies, refusals, misses = dict(self._tallies), Counter[str](), Counter[str]()
        for (verdict, code, *_), count in self._ends.items():
            if verdict == "refused":
                refusals[code] += count
            elif verdict not in UNCOUNTED:
                misses[verdict] += count
        figures = Figures.of([*tallies.values()], seconds)
        sent = {model: dict(pools) for model, pools in self._sent.items()}
        self.steps.append(Step(now, figures, dict(refusals), dict(misses), sent, queued, inflight, self._unstreamed))
        offered = {audience: tally.offered for audience, tally in tallies.items()}
        good = {audience: tally.good for audience, tally in tallies.items()}
        self._counts.append(StepCounts(offered, good, self._ends))
        self._recent.append((tallies, seconds))
        self._open_step()

    def recent(self, audience: Audience | None = None) -> Figures:
        if audience:
            tallies = [step[audience] for step, _ in self._recent if audience in step]
        else:
            tallies = [tally for step, _ in self._recent for tally in step.values()]
        return Figures.of(tallies, sum(seconds for _, seconds in self._recent))

    def counts(self) -> StepCounts:
        """Of all steps together."""
        offered, good, ends = Counter[Audience](), Counter[Audience](), Counter[End]()
        for step in self._counts:
            offered.update(step.offered)
            good.update(step.good)
            ends.update(step.ends)
        return StepCounts(offered, good, ends)

    def _open_step(self) -> None:
        self._tallies: defaultdict[Audience, Tally] = defaultdict(Tally)
        self._ends: Counter[End] = Counter()
        self._sent: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._unstreamed = 0
