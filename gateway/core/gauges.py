"""What a replica's own gauges add to the gateway's view: other people's requests, and limits it does not publish."""

from math import inf
from typing import NamedTuple

from gateway.core.timeline import Timeline

SCRAPE_LIFE = 10.0  # seconds after which a scrape says nothing
SLOTS_DOUBLE = 30.0  # seconds in which a limit on sequences doubles unless it is met again


class Load(NamedTuple):
    running: float
    waiting: float
    kv_usage: float | None = None  # 0 to 1


class Gauges:
    """A gauge lags a step behind, so a finding counts only when two scrapes in a row agree on it."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.state_tokens = 0.0  # KV that a sequence takes beyond its tokens: block rounding, a hybrid model's state
        self._slots, self._slots_at = inf, 0.0
        self._most_known = 0  # sequences known to be there at once since the last scrape
        self.drop()

    def drop(self) -> None:
        self.load: Load | None = None
        self.waiting, self.running = 0.0, float(self._timeline.requests)  # corrected by what was sent and ended since
        self.stranger_tokens = self.strangers_waiting = 0.0
        self._read_at = -inf
        self._surplus = self._timeline.strangers = 0
        self._timeline.stretch = 1.0
        self._stuck = False

    def expire(self, now: float) -> None:
        if self.load and now - self._read_at > SCRAPE_LIFE:
            self.drop()

    def has_slots(self, sequences: int, now: float) -> bool:
        """Whether the engine would run that many more at once, as far as it has shown."""
        wanted = self._timeline.sequences + self._timeline.strangers + sequences
        return wanted <= self._slots or wanted <= self._slots * (1 + ((now - self._slots_at) / SLOTS_DOUBLE) ** 2)

    def sent(self) -> None:
        self._most_known = max(self._most_known, self._timeline.sequences)
        if self.waiting:
            self.waiting += 1
        else:
            self.running += 1

    def ended(self) -> None:
        if self.waiting >= 1:
            self.waiting -= 1
        else:
            self.running = max(self.running - 1, 0.0)

    def read(self, load: Load, extra_kv: float | None, now: float) -> None:
        """`extra_kv` is the KV in use, in tokens, beyond the prompts and outputs of known requests."""
        timeline = self._timeline
        self.load, self._read_at = load, now
        self.waiting, self.running = load.waiting, load.running
        self._find_strangers(load, extra_kv or 0.0)
        self._find_slots(load, now)
        if extra_kv is not None and not self._surplus and not timeline.starting and timeline.sequences >= 8:
            self.state_tokens += 0.3 * (max(extra_kv / timeline.sequences, 0.0) - self.state_tokens)
        timeline.changes += 1

    def _find_strangers(self, load: Load, extra_kv: float) -> None:
        timeline = self._timeline
        surplus = max(round(load.running + load.waiting) - self._most_known, 0)
        timeline.strangers = min(surplus, self._surplus)
        self._surplus, self._most_known = surplus, timeline.sequences
        self.stranger_tokens = self.strangers_waiting = 0.0
        if timeline.strangers:
            self.strangers_waiting = min(max(load.waiting - len(timeline.starting), 0.0), timeline.strangers)
            self.stranger_tokens = max(extra_kv - self.state_tokens * timeline.sequences, 0.0)
        else:
            timeline.stretch = 1.0

    def _find_slots(self, load: Load, now: float) -> None:
        """An engine that leaves every new request waiting, and prefills none, is full."""
        stuck = load.running > 0 and load.waiting >= max(len(self._timeline.starting), 1)
        if stuck and self._stuck:
            self._slots, self._slots_at = load.running, now
        elif load.running > self._slots:
            self._slots = load.running
        self._stuck = stuck
