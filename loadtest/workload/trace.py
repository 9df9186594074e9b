"""A slice of a trace file, read in memory that grows with the slice and not with the file."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from operator import attrgetter
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from gateway.core.errors import InputError
from loadtest.workload.files import TornRows, locate, open_text
from loadtest.workload.formats import ReadOptions
from loadtest.workload.model import MAX_REQUESTS, Arrival, TooManyRequestsError
from loadtest.workload.rows import UNKNOWN, RecordRows, Rows, rows_of
from loadtest.workload.sheets import BadRowError, TornRowError, located, open_sheet

Result = TypeVar("Result")


@dataclass(frozen=True)
class TraceSlice:
    start_s: float = 0.0  # from the file's earliest row
    span_s: float = inf
    limit: int | None = None
    most: int = MAX_REQUESTS  # a longer slice is an error


@dataclass(frozen=True)
class Trace:
    format: str
    requests: list[Arrival]  # in order, the first at 0; all at 0 if the file has no times
    cut_short: bool  # by the slice's span: the file goes on after it
    drawn: int
    notes: tuple[str, ...]


class Scan:
    """One pass over a file. Rows may be in any order, so it takes the first as the earliest, and notes if it is not."""

    def __init__(self, path: Path, rows: Rows, part: TraceSlice, origin: float | None) -> None:
        self.path, self.rows, self.part, self.origin = path, rows, part, origin
        self.earliest, self.latest = inf, -inf
        self._torn = TornRows()
        self.end_s = part.start_s + part.span_s  # whoever reads the scan may bring this forward

    def __iter__(self) -> Iterator[list[Arrival]]:
        """The sessions in the slice, in the file's order, with times from the origin."""
        rows, sheet, start_s = self.rows, self.rows.sheet, self.part.start_s
        for row in sheet:
            try:
                time = rows.time(row)
                if time is None:
                    continue
                if self.origin is None:
                    self.origin = time
                if time < self.earliest:
                    self.earliest = time
                if time > self.latest:
                    self.latest = time
                offset = time - self.origin + 1e-7  # so that rounding moves no row across an edge
                if start_s <= offset < self.end_s:
                    fields = sheet.fields(row)
                    if rows.models.keeps(rows.model(fields)):
                        yield rows.requests(fields, time - self.origin)
            except BadRowError as error:
                if not sheet.is_filler(row):
                    self._bad_row(error)

    def _bad_row(self, error: BadRowError) -> None:
        if isinstance(error, TornRowError) and self.rows.sheet.format.logged:
            self._torn(f"{self.path}, line {self.rows.sheet.line}")
        elif self.rows.options.skip_bad_rows:
            self.rows.left_out["could not be read"] += 1
        else:
            raise error

    @property
    def notes(self) -> tuple[str, ...]:
        notes = [f"Left out {count:,} row{'s' * (count > 1)} that {why}." for why, count in self.rows.left_out.items()]
        if isinstance(self.rows, RecordRows) and len(self.rows.scenarios) > 1 and not self.rows.options.scenario:
            notes.append(f"The {len(self.rows.scenarios)} scenarios follow one another; --scenario picks one.")
        return (*self._torn.notes, *notes, *self.rows.notes, *self.rows.models.notes)

    def nothing_found(self) -> InputError:
        self.rows.models.check(self.path)
        if wanted := self.rows.options.scenario:
            known = self.rows.scenarios if isinstance(self.rows, RecordRows) else {}
            if wanted not in known:
                return InputError(f"{self.path} has no scenario {wanted!r}; it has {', '.join(known) or 'none'}")
        if self.part.start_s and self.latest >= self.earliest:
            span = self.latest - self.earliest
            return InputError(
                f"{self.path} has no requests in the slice from {self.part.start_s:g} s; it spans {span:,.1f} s"
            )
        return InputError(" ".join([f"{self.path} holds no requests.", *self.notes]))


def scan_trace(
    path: Path, part: TraceSlice, options: ReadOptions, read: Callable[[Scan], Result]
) -> tuple[Result, Scan]:
    """`read` is called a second time if the file's first row turns out not to be its earliest."""
    path, origin = locate(path), None
    while True:
        with open_text(path) as file:
            sheet = open_sheet(path, file, options)
            try:
                result = read(scan := Scan(path, rows_of(sheet, options), part, origin))
            except BadRowError as error:
                raise located(path, sheet.line, error) from None
        if scan.origin is None or scan.earliest >= scan.origin:
            return result, scan
        origin = scan.earliest


def has_times(path: Path, options: ReadOptions) -> bool:
    return scan_trace(path, TraceSlice(), options, lambda scan: bool(scan.rows.time_column))[0]


def read_trace(path: Path, part: TraceSlice, options: ReadOptions) -> Trace:
    """Studies ask for one slice many times, so the last is kept for as long as its file is unchanged."""
    status = locate(path).stat()
    return _read_trace(path, part, options, (status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=1)
def _read_trace(path: Path, part: TraceSlice, options: ReadOptions, _version: object) -> Trace:
    requests, scan = scan_trace(path, part, options, _collect)
    if not requests or (options.scenario and not getattr(scan.rows, "scenarios", None)):
        raise scan.nothing_found()
    drawn = _draw_unknown_lengths(path, requests)
    _align(requests)
    notes = scan.notes
    if drawn:
        notes += (f"Drew lengths from the served rows for {drawn:,} whose own are unknown (refused or failed).",)
    cut_short = scan.latest - scan.earliest >= part.start_s + part.span_s and len(requests) != part.limit
    return Trace(scan.rows.sheet.format.name, requests, cut_short, drawn, notes)


def _collect(scan: Scan) -> list[Arrival]:
    limit = scan.part.limit or scan.part.most + 1
    requests: list[Arrival] = []
    for session in scan:
        for turn, request in enumerate(session):
            requests.append(replace(request, follows=len(requests) - 1) if turn else request)
        if min(len(requests), limit) > scan.part.most:
            raise TooManyRequestsError(f"{scan.path} has")
        if len(requests) >= limit and not scan.rows.time_column:
            break
        if len(requests) >= 2 * limit:
            requests = sorted(requests, key=attrgetter("arrival_s"))[:limit]
            scan.end_s = requests[-1].arrival_s
    return sorted(requests, key=attrgetter("arrival_s"))[:limit]


def _draw_unknown_lengths(path: Path, requests: list[Arrival]) -> int:
    """The draw has a fixed seed: it completes the file, and every run and policy must get the same one."""
    served = [r for r in requests if UNKNOWN not in (r.input_tokens, r.output_tokens)]
    if not served:
        raise InputError(f"{path}: no request in the slice has both its lengths, so there are none to draw from")
    choose = random.Random(0).choice
    for index, request in enumerate(requests):
        if UNKNOWN in (request.input_tokens, request.output_tokens):
            like = choose(served)
            requests[index] = replace(
                request,
                input_tokens=request.input_tokens or like.input_tokens,
                output_tokens=request.output_tokens or like.output_tokens,
            )
    return len(requests) - len(served)


def _align(requests: list[Arrival]) -> None:
    """Starts the clock at the first request, and gives prompts that begin alike one block size.

    A gateway estimates `block_tokens` anew for each request, but a shared block must have one length to be shared.
    """
    first = requests[0].arrival_s
    sizes: dict[Sequence[int], int] = {}
    for index, request in enumerate(requests):
        size = sizes.setdefault(request.hash_ids[:1], request.block_tokens)
        requests[index] = replace(request, arrival_s=round(request.arrival_s - first, 6), block_tokens=size)
