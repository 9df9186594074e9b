"""An engine's room for more: its KV cache, and the limit on sequences that it does not publish."""

from math import inf

from gateway.core.gauges import Load
from gateway.policies.slack.timeline import Timeline

SLOTS_DOUBLE = 30.0  # seconds in which a limit on sequences doubles unless it is met again
LEAST_SEQUENCES = 8  # with fewer, the error in prompts' sizes drowns what each sequence takes
STATE_GAIN = 0.3  # that figure follows the last three scrapes or so


class Room:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline, self._replica, self._gauges = timeline, timeline.replica, timeline.replica.gauges
        self.state_tokens = 0.0  # KV that a sequence takes beyond its tokens: block rounding, a hybrid model's state
        self.bypass_tokens = self.bypass_waiting = 0.0  # of requests that no gateway has told of
        self.bypassed_at = -inf  # when there last were any
        self._slots, self._slots_at, self._stuck = inf, 0.0, False

    @property
    def kv_used(self) -> float:
        """KV tokens in use, with a prefix that several requests share counted once."""
        timeline, theirs = self._timeline, self.bypass_tokens if self._gauges.bypassing else 0.0
        return timeline.context - self._replica.shared_tokens + self.state_tokens * timeline.sequences + theirs

    def has_slots(self, sequences: int, now: float) -> bool:
        """Whether the engine would run that many more at once, as far as it has shown."""
        wanted = self._timeline.sequences + self._gauges.bypassing + sequences
        return wanted <= self._slots or wanted <= self._slots * (1 + ((now - self._slots_at) / SLOTS_DOUBLE) ** 2)

    def read(self, load: Load, now: float) -> None:
        timeline, replica, gauges = self._timeline, self._replica, self._gauges
        timeline.advance(now)
        timeline.changes += 1
        if gauges.bypassing:
            self.bypassed_at = now
        extra = 0.0  # KV in use beyond the prompts and outputs of known requests
        if load.kv_usage is not None and replica.kv_tokens:
            extra = load.kv_usage * replica.kv_tokens - (timeline.context - replica.shared_tokens)
            if not gauges.surplus and not timeline.starting and timeline.sequences >= LEAST_SEQUENCES:
                self.state_tokens += STATE_GAIN * (max(extra / timeline.sequences, 0.0) - self.state_tokens)
        self.bypass_waiting = min(max(load.waiting - len(timeline.starting), 0.0), gauges.bypassing)
        self.bypass_tokens = max(extra - self.state_tokens * timeline.sequences, 0.0)
        # An engine that leaves every new request waiting and prefills none, twice in a row, is full.
        # Only a stream shows that it has not begun.
        stuck = load.running > 0 and load.waiting >= len(timeline.starting) and any(t.stream for t in timeline.starting)
        if stuck and self._stuck:
            self._slots, self._slots_at = load.running, now
        elif load.running > self._slots:
            self._slots = load.running
        self._stuck = stuck
        timeline.still_waiting(round(load.waiting) - gauges.surplus, now)
