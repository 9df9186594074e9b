"""The last few minutes in short steps, for the dashboard."""

from collections import Counter, defaultdict, deque

import msgspec

from gateway.core.record import Record
from gateway.experiment.switchback.tally import Figures, Tally

STEP = 2.0
STEPS = 150
RECENT_STEPS = 15


class Step(msgspec.Struct):
    """The requests that ended in the moments before `time`, and the load then."""

    time: float
    figures: Figures
    refusals: dict[str, int]
    misses: dict[str, int]  # why the others were not good
    sent: dict[str, dict[str, int]]  # by model and pool
    queued: int
    inflight: int


class Trend:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=STEPS)
        self._recent: deque[tuple[Tally, float]] = deque(maxlen=RECENT_STEPS)  # with their seconds
        self._open_step()

    def add(self, record: Record, verdict: str) -> None:
        self._tally.add(record, verdict == "good")
        if record.model and record.pool and record.replica:
            self._sent[record.model][record.pool] += 1
        if verdict == "refused":
            self._refusals[record.reason or "other"] += 1
        elif verdict != "good":
            self._misses[verdict] += 1

    def close_step(self, now: float, seconds: float, queued: int, inflight: int) -> None:
        figures = Figures.of([self._tally], seconds)
        sent = {model: dict(pools) for model, pools in self._sent.items()}
        self.steps.append(Step(now, figures, dict(self._refusals), dict(self._misses), sent, queued, inflight))
        self._recent.append((self._tally, seconds))
        self._open_step()

    def recent(self) -> Figures:
        return Figures.of([tally for tally, _ in self._recent], sum(seconds for _, seconds in self._recent))

    def _open_step(self) -> None:
        self._tally = Tally()
        self._refusals: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._sent: defaultdict[str, Counter[str]] = defaultdict(Counter)
