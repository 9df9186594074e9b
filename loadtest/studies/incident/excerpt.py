"""A window's requests as one trace, and the words that play it in the twin."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from math import inf, nextafter
from pathlib import Path

from gateway.core.record import Record
from gateway.diagnosis.causes import CommandWords, Diagnosis
from gateway.policies.loading import BUILT_IN as POLICIES
from loadtest.studies.incident.logbook import Logbook
from loadtest.studies.incident.moments import as_options, from_to
from loadtest.twin.profile import BUILT_IN
from loadtest.workload.logs import Logs

MOST_ROWS = 100_000
STAND_IN = "llama-8b-h100"


class Excerpt:
    """A run loads one model: the diagnosed one, or else the busiest. A window that is too long is cut at its fall."""

    def __init__(self, logbook: Logbook, found: Diagnosis, trace: Path) -> None:
        self._logbook, self._trace = logbook, trace
        self._fall = as_options(max(found.start, logbook.since), found.end) if found.start and found.end else []
        rows = logbook.window
        if len(rows) > MOST_ROWS:
            times = rows["time"]
            first = min(max(int(times.searchsorted(found.start or 0)) - MOST_ROWS // 5, 0), len(rows) - MOST_ROWS)
            rows = replace(rows, places=rows.places[first : first + MOST_ROWS])
        self._cut = len(rows) < len(logbook.window)
        self._start, self._end = float(rows["time"][0]), nextafter(float(rows["time"][-1]), inf)
        models = rows.where(lambda tag: tag.outcome != "invalid").by(lambda tag: tag.model) or {None: rows}
        self._model = found.model if found.model in models else next(iter(models))
        self._several, self._rows = len(models) > 1 and bool(self._model), models[self._model]
        self._profile = self._model if self._model in BUILT_IN else STAND_IN
        self.possible = bool(self._rows.where(lambda tag: tag.outcome == "ok"))

    def records(self) -> Iterator[Record]:
        return iter(
            Logs(self._logbook.paths, replace(self._logbook.wanted, start=self._start, end=self._end), skim=True)
        )

    @property
    def words(self) -> CommandWords:
        replicas = len(self._rows.by(lambda tag: tag.replica).keys() - {None}) or 1
        return CommandWords(
            workload=shlex.join(["--trace", str(self._trace), *["--trace-model", str(self._model)] * self._several]),
            fleet=f"--sim {self._profile}:{replicas}",
            log=shlex.join([*map(str, self._logbook.paths), *self._fall]),
        )

    @property
    def command(self) -> str:
        if not self.possible:
            return ""
        slo = next(iter(self._rows.by(lambda tag: tag.slo))) if self._logbook.slo is None else str(self._logbook.slo)
        policy = next((name for name in self._rows.by(lambda tag: tag.policy) if name in POLICIES), None)
        options = [*(["--slo", slo] if slo else ()), *(["--policy", policy] if policy else ())]
        return f"weir bench {self.words.workload} {self.words.fleet} {shlex.join(options)}".strip()

    @property
    def note(self) -> str:
        if not self.possible:
            return "Nothing was served, so the answers' lengths are unknown and the window cannot be replayed."
        notes = [
            f"It plays {MOST_ROWS:,} of the rows, from {from_to(self._start, self._end)} UTC." * self._cut,
            "The other tenants' load is left out." * bool(self._logbook.wanted.tenants),
            f"{STAND_IN} stands in for your replicas, also in the next step; `weir fit` makes their own profile."
            * (self._profile != self._model),
        ]
        return " ".join(filter(None, notes))
