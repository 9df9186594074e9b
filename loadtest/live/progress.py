"""A run's progress on standard error: one line that is rewritten on a terminal, and a line now and then in a log."""

import shutil
import sys
from dataclasses import astuple, dataclass
from math import inf, isfinite
from time import monotonic

import click

from loadtest.live.answer import printable
from loadtest.workload.model import Workload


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


class ProgressLine:
    def __init__(self, label: str | None, workload: Workload) -> None:
        self._label = label
        self._terminal = sys.stderr.isatty()
        self._began, self._shown = monotonic(), -inf
        timed = isfinite(workload.duration_s)
        self._of_seconds = f"/{workload.duration_s:,.0f}" if timed else ""
        self._of_requests = "" if workload.concurrency and timed else f"/{len(workload.requests):,}"

    def show(self, counts: Counts, elapsed_s: float | None = None) -> None:
        """`elapsed_s` is for a run in virtual time."""
        now = monotonic()
        if self._label is None or now - self._shown < (0.25 if self._terminal else 5.0):
            return
        self._shown = now
        elapsed_s = now - self._began if elapsed_s is None else elapsed_s
        in_flight = counts.sent - counts.ok - counts.refused - counts.failed
        line = printable(
            f"{self._label}, {elapsed_s:,.0f}{self._of_seconds} s: {counts.sent:,}{self._of_requests} sent, "
            f"{in_flight:,} in flight, {counts.ok:,} ok, {counts.refused:,} refused, {counts.failed:,} failed"
        )
        if self._terminal:
            click.echo(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", err=True, nl=False)
        else:
            click.echo(line, err=True)

    def clear(self) -> None:
        if self._terminal and self._label is not None:
            click.echo("\r\x1b[K", err=True, nl=False)
