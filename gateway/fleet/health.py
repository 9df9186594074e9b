"""Whether a replica should get requests. No I/O, and the time is passed in.

    starting  never answered yet
    up        in rotation
    silent    a probe is overdue and nothing else is heard; back with the first answer
    failing   answers probes but fails requests; back on trial after a pause
    frozen    holds requests and does no work; back once it generates again
    down      refuses connections, fails /health or stays silent; back with the first good probe

`silent` and `failing` are only suspicions: such a replica still serves while a model has no better one.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf
from typing import Literal

State = Literal["starting", "up", "silent", "failing", "frozen", "down"]

ERROR_LIMIT = 3  # in a row
FIRST_PAUSE = 2.0
LONGEST_PAUSE = 8.0


@dataclass(slots=True)
class Health:
    state: State = "starting"
    reason: str | None = None
    errors: int = 0
    doubts: int = 0  # failures that the request may have caused; they become errors only by evidence
    pause: float = FIRST_PAUSE
    until: float = 0.0  # when a failing replica may be tried again

    def answered(self, now: float) -> None:
        if self.state in ("starting", "down"):
            self.errors, self.doubts, self.pause = 0, 0, FIRST_PAUSE
        elif self.state == "frozen" or (self.state == "failing" and now < self.until):
            return
        self._enter("up")

    def overdue(self) -> None:
        if self.state == "up":
            self._enter("silent", "a probe is overdue")

    def unreachable(self, reason: str, *, inconclusive: bool = False) -> None:
        """A frozen replica that only fails to answer is still the same process, and has yet to prove itself."""
        if self.state == "starting":
            self.reason = reason
        elif not (inconclusive and self.state == "frozen"):
            self._enter("down", reason)

    def succeeded(self) -> None:
        self.errors, self.doubts, self.pause = 0, 0, FIRST_PAUSE
        if self.state in ("failing", "silent"):
            self._enter("up")

    def failed(self, now: float) -> None:
        """Only a success clears the count, so one error ends a trial."""
        self.errors += 1
        if self.errors >= ERROR_LIMIT and self.state in ("up", "silent"):
            self._enter("failing", f"{self.errors} requests in a row failed")
            self.until = now + self.pause
            self.pause = min(2 * self.pause, LONGEST_PAUSE)

    def doubted(self) -> bool:
        """Whether it would now be failing, if the doubts were borne out."""
        self.doubts += 1
        return self.errors + self.doubts >= ERROR_LIMIT and self.state in ("up", "silent")

    def confirm(self, doubts: int, now: float) -> None:
        for _ in range(min(doubts, self.doubts)):
            self.doubts -= 1
            self.failed(now)

    def froze(self, reason: str) -> None:
        self._enter("frozen", reason)

    def thawed(self) -> None:
        if self.state == "frozen":
            self._enter("up")

    def _enter(self, state: State, reason: str | None = None) -> None:
        self.state, self.reason = state, reason


def in_rotation(replicas: Mapping[str, tuple[State, Collection[str]]], draining: Collection[str] = ()) -> set[str]:
    """Of replicas given as name: (state, models), those that are up, and the suspects that some model depends on."""
    chosen = {name for name, (state, _) in replicas.items() if state == "up"}
    for suspicion in ("failing", "silent"):  # a quick error is better than no answer
        covered = {model for name in chosen if name not in draining for model in replicas[name][1]}
        for name, (state, models) in replicas.items():
            if state == suspicion and not covered.issuperset(models):
                chosen.add(name)
    return chosen


@dataclass(slots=True)
class Liveness:
    """How long a replica has held our requests with nothing advancing."""

    advanced: float = 0.0
    generated: float = 0.0  # when its counters last moved
    held_since: float | None = None  # outlives single requests, whose clients may give up before the stall timeout
    stream_stalled: float = 0.0  # when a stream last timed out between two outputs

    def advance(self, when: float) -> None:
        self.advanced = max(self.advanced, when)

    def hold(self, oldest: float | None) -> None:
        """`oldest` is since when the longest-held request has been there, or None if it holds none."""
        if oldest is None or self.held_since is None:
            self.held_since = oldest

    @property
    def stalled_since(self) -> float:
        return inf if self.held_since is None else max(self.held_since, self.advanced)
