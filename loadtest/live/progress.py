"""Progress on standard error: one line that is rewritten on a terminal, and a line now and then in a log."""

import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from math import inf, isfinite
from time import monotonic
from typing import Self

import click

from gateway.core.record import Record
from loadtest.live.answer import printable
from loadtest.workload.model import Workload

QUIET_S = 2.0  # most work is over at once, and needs no progress

Watch = Callable[[Sequence[Record]], None]  # is given a run's records as they end, and is called often even if none has


@dataclass(slots=True)
class Counts:
    sent: int = 0
    ok: int = 0
    refused: int = 0
    failed: int = 0

    def add(self, outcome: str) -> None:
        self.ok += outcome == "ok"
        self.refused += outcome == "refused"
        self.failed += outcome not in ("ok", "refused")

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


class StatusLine:
    """With no label it shows nothing."""

    def __init__(self, label: str | None) -> None:
        self.label = label
        self._terminal = sys.stderr.isatty()
        self._began, self._shown = monotonic(), -inf

    def clear(self) -> None:
        if self._terminal and self.label is not None:
            click.echo("\r\x1b[K", err=True, nl=False)

    def _due(self) -> bool:
        return self.label is not None and monotonic() - self._shown >= (0.25 if self._terminal else 5.0)

    def _write(self, text: str) -> None:
        self._shown, line = monotonic(), printable(f"{self.label}, {text}")
        if self._terminal:
            click.echo(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", err=True, nl=False)
        else:
            click.echo(line, err=True)


class ProgressLine(StatusLine):
    """Of one run."""

    def __init__(self, label: str | None, workload: Workload) -> None:
        super().__init__(label)
        timed = isfinite(workload.duration_s)
        self._of_seconds = f"/{workload.duration_s:,.0f}" if timed else ""
        self._of_requests = "" if workload.concurrency and timed else f"/{len(workload.requests):,}"

    def show(self, counts: Counts, elapsed_s: float | None = None) -> None:
        """`elapsed_s` is for a run in virtual time."""
        if self._due():
            elapsed_s = monotonic() - self._began if elapsed_s is None else elapsed_s
            in_flight = counts.sent - counts.ok - counts.refused - counts.failed
            self._write(
                f"{elapsed_s:,.0f}{self._of_seconds} s: {counts.sent:,}{self._of_requests} sent, "
                f"{in_flight:,} in flight, {counts.ok:,} ok, {counts.refused:,} refused, {counts.failed:,} failed"
            )


class Countdown(StatusLine):
    """A context for a search, with its time left. Work is in any unit, and `total` may be revised on the way."""

    def __init__(self, label: str | None = None, total: float = 1.0) -> None:
        super().__init__(label)
        self.total, self.done = total, 0.0
        self.note = ""  # such as the best so far

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def advance(self, work: float = 1.0) -> None:
        self.done += work
        if self.done and (spent_s := monotonic() - self._began) > QUIET_S and self._due():
            share = min(self.done / (self.total or self.done), 0.99)
            left_s = max(spent_s * (1 / share - 1), 1)
            left = f"{left_s:.0f} s" if left_s < 90 else f"{left_s / 60:,.0f} min"
            self._write(f"{share:.0%}, about {left} left" + (self.note and f": {self.note}"))
