"""Any number of request logs as one: each request once, in constant memory."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf
from operator import attrgetter
from pathlib import Path

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import Record
from loadtest.workload.files import TornRows
from loadtest.workload.records import is_json_lines, read_log, skim_log

_IDENTITY = attrgetter(
    "request_id", "arrival_s", "tenant", "model", "outcome", "input_tokens", "output_tokens", "total_ms"
)


def parse_time(text: str) -> float:
    """UTC unless it names an offset."""
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"{text!r} is not an ISO time; write 2026-03-01 or 2026-03-01T09:30:00+01:00") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def is_request_log(path: Path) -> bool:
    """Whether a gateway wrote it, by its first row. A load tester's rows have a send lag, and the twin's no time."""
    first = next(read_log(path, TornRows()), None) if path.is_file() and is_json_lines(path) else None
    return bool(first and first.time and first.lag_ms is None and (first.lasted_s or first.outcome != "ok"))


@dataclass(frozen=True)
class LogFilter:
    start: float | None = None
    end: float | None = None  # left out, so that adjoining spans share no request
    tenants: tuple[str, ...] = ()
    models: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.start is not None and self.end is not None and self.start >= self.end:
            raise InputError("--to must be later than --from; a date stands for the midnight that begins it")

    def keeps(self, record: Record) -> bool:
        time = record.time
        return (
            (self.start is None or (time is not None and time >= self.start))
            and (self.end is None or (time is not None and time < self.end))
            and (not self.tenants or record.tenant in self.tenants)
            and (not self.models or record.model in self.models or record.requested_model in self.models)
        )


class Logs:
    """`notes` says what was left out, once they have been read. With `skim`, it may miss rows outside the times."""

    def __init__(self, paths: Iterable[Path], wanted: LogFilter, *, skim: bool = False) -> None:
        self._paths, self._wanted, self._skim = paths, wanted, skim
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Record]:
        try:
            with closing(sqlite3.connect("")) as seen:  # a temporary file, behind a small cache
                seen.execute("CREATE TABLE seen (time, row, PRIMARY KEY (time, row)) WITHOUT ROWID")
                for path in self._paths:
                    yield from self._read(path, seen)
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot keep the list of rows read ({error}); set TMPDIR to a folder with room") from None

    def _read(self, path: Path, seen: sqlite3.Connection) -> Iterator[Record]:
        repeats, torn, encode, cursor = 0, TornRows(), msgspec.json.Encoder().encode, seen.cursor()
        start, end = self._wanted.start or 0.0, self._wanted.end or inf
        for number, record in enumerate(skim_log(path, start, end) if self._skim else read_log(path, torn)):
            if not self._wanted.keeps(record):
                continue
            # Rows that lack an id or a time may be alike by chance, so their place in the file tells them apart.
            row = hash(_IDENTITY(record) if record.request_id and record.time else encode((number, record)))
            if cursor.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (record.time or 0.0, row)).rowcount:
                yield record
            else:
                repeats += 1
        self.notes += torn.notes
        if repeats:
            self.notes.append(f"{path}: rows that had been read before count once ({repeats:,} of them).")
