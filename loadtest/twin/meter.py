"""What clients have seen of their streams. Those that get a token in each step share one count, so a step is O(1)."""

from bisect import bisect_right

from gateway.core.request import Progress


class StepMeter:
    """One replica's steps."""

    def __init__(self) -> None:
        self.steps = 0
        self.at = 0.0
        self._gaps: list[float] = []  # each is longer than any since
        self._gap_steps: list[int] = []

    def count(self, steps: int, at: float, gap: float) -> None:
        """`gap` is the one before the last of these steps, and none of the others is longer."""
        gaps = self._gaps
        while gaps and gaps[-1] <= gap:
            del gaps[-1], self._gap_steps[-1]
        self.steps += steps
        self.at = at
        gaps.append(gap)
        self._gap_steps.append(self.steps)

    def longest_gap(self, since: int) -> float:
        return self._gaps[bisect_right(self._gap_steps, since)] if since < self.steps else 0.0


class Cell(Progress, gc=False):
    """A request's progress: what it had at step `since`, and the steps of the meter that it has followed from there."""

    meter: StepMeter | None = None
    since: int = 0
    outputs: int = 0
    at: float = 0.0
    gap: float = 0.0

    @property  # type: ignore[misc]
    def events(self) -> int:  # type: ignore[override]
        return self.outputs + self.meter.steps - self.since if self.meter else self.outputs

    @property  # type: ignore[misc]
    def last_event(self) -> float:  # type: ignore[override]
        return self.meter.at if self.meter else self.at

    @property
    def max_gap(self) -> float:
        return max(self.gap, self.meter.longest_gap(self.since)) if self.meter else self.gap

    def output(self, at: float) -> None:
        if self.outputs and at - self.at > self.gap:
            self.gap = at - self.at
        self.outputs += 1
        self.at = at

    def follow(self, meter: StepMeter) -> None:
        """From the step just counted, in which it had an output."""
        self.output(meter.at)
        self.meter, self.since = meter, meter.steps

    def leave(self) -> None:
        if meter := self.meter:
            if (gap := meter.longest_gap(self.since)) > self.gap:
                self.gap = gap
            self.outputs += meter.steps - self.since
            self.at, self.meter = meter.at, None
