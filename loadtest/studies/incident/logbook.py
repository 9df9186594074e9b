"""Logs in one pass: 72 bytes of each request for exact counts, and a bounded sample for the diagnosis."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from math import inf, nan
from pathlib import Path
from struct import Struct
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gateway.core.errors import InputError
from gateway.core.slo import Slo
from gateway.diagnosis.symptoms import Symptoms, code_of
from loadtest.workload.logs import LogFilter, Logs

LEAD_S = 3600.0  # read at most this far ahead of the window, to know what is usual
LAST_TIME = 2.5e11  # before the year 10000
COLUMNS = ("time", "ttft", "tpot", "e2e", "gap", "prompt", "cached", "output")  # NaN where unknown
_ROW = np.dtype([*((name, "f8") for name in COLUMNS), ("tag", "i8")])
_pack = Struct(f"={len(COLUMNS)}dq").pack

Key = TypeVar("Key", bound=Hashable)


class Tag(NamedTuple):
    """What many rows have in common."""

    tenant: str | None
    model: str | None
    replica: str | None
    outcome: str
    reason: str | None
    verdict: str | None  # `good`, why it missed, or None if it does not count as offered
    slo: str | None
    policy: str | None
    simulated: bool
    retried: bool


@dataclass(frozen=True)
class Entries:
    """Some of a logbook's rows, in order of arrival. Only their places are copied."""

    table: NDArray[np.void]
    tags: Sequence[Tag]
    places: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.table[column][self.places]

    def between(self, start: float, end: float) -> "Entries":
        """Without those at `end`."""
        low, high = np.searchsorted(self["time"], (start, end))
        return replace(self, places=self.places[low:high])

    def cut(self, edges: Sequence[float]) -> list["Entries"]:
        parts = np.split(self.places, np.searchsorted(self["time"], edges))
        return [replace(self, places=part) for part in parts[1:-1]]

    def where(self, holds: Callable[[Tag], object]) -> "Entries":
        tags, kept = self["tag"], np.zeros(len(self.tags), bool)
        present = np.bincount(tags).nonzero()[0].tolist()
        kept[present] = [bool(holds(self.tags[tag])) for tag in present]
        return replace(self, places=self.places[kept[tags]])

    def counts(self) -> Iterator[tuple[Tag, int]]:
        counts = np.bincount(self["tag"])
        return ((self.tags[tag], int(counts[tag])) for tag in counts.nonzero()[0].tolist())

    def by(self, key: Callable[[Tag], Key]) -> dict[Key, "Entries"]:
        """The largest group first."""
        numbers: dict[Key, int] = {}
        groups = np.array([numbers.setdefault(key(tag), len(numbers)) for tag in self.tags])[self["tag"]]
        ends = np.bincount(groups, minlength=len(numbers)).cumsum()
        parts = zip(numbers, np.split(self.places[groups.argsort(kind="stable")], ends[:-1]), strict=True)
        largest_first = sorted(parts, key=lambda part: -len(part[1]))
        return {name: replace(self, places=part) for name, part in largest_first if len(part)}


class Logbook:
    """`window` has the rows that were asked for, and `known` also those that led up to them."""

    def __init__(self, paths: Sequence[Path], wanted: LogFilter, slo: Slo | None) -> None:
        self.paths, self.wanted, self.slo = paths, wanted, slo
        self.own = Symptoms()
        self.fleet = Symptoms() if wanted.tenants else self.own  # one tenant may suffer by another's load
        self.since = -inf if wanted.start is None else wanted.start
        lead_s = min(LEAD_S, (wanted.end or inf) - self.since)
        logs = Logs(paths, replace(wanted, start=wanted.start and wanted.start - lead_s, tenants=()))
        self._untimed = 0
        self.known = self._read(logs)
        self.window = self.known.between(self.since, inf)
        self.notes = logs.notes + [f"Left out {self._untimed:,} rows that have no `time`."] * bool(self._untimed)

    def _read(self, logs: Logs) -> Entries:
        rows, slo, tenants = bytearray(), self.slo, self.wanted.tenants
        numbers: dict[tuple[Any, ...], int] = {}
        for row in logs:
            if row.time is None:
                self._untimed += 1
                continue
            if not 0 < row.time < LAST_TIME:
                raise InputError(f"a row's time, {row.time}, is not in seconds since 1970")
            row.choices = max(row.choices, 1)
            verdict = self.fleet.add(row, slo)
            if tenants:
                if row.tenant not in tenants:
                    continue
                self.own.add(row, slo)
            reason = None if row.outcome == "ok" else code_of(row)
            retried = (row.client_attempts or 1) > 1
            tag = row.tenant, row.model, row.replica, row.outcome, reason, verdict, row.slo, row.policy
            tpot = row.tpot_ms
            rows += _pack(
                row.time,
                nan if row.ttft_ms is None else row.ttft_ms,
                nan if tpot is None else tpot,
                nan if row.e2e_ms is None else row.e2e_ms,
                nan if row.max_gap_ms is None else row.max_gap_ms,
                row.input_tokens or 0,
                nan if row.cached_tokens is None else row.cached_tokens,
                row.output_tokens or 0,
                numbers.setdefault((*tag, row.simulated, retried), len(numbers)),
            )
        table = np.frombuffer(rows, _ROW)
        return Entries(table, [Tag(*tag) for tag in numbers], table["time"].argsort(kind="stable"))
