"""What a slice of a trace is like: its rate, burstiness, lengths and shared prefixes."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

from loadtest.workload.formats import ReadOptions
from loadtest.workload.model import Arrival, TooManyRequestsError
from loadtest.workload.published import SESSIONS, holds_sessions, read_published
from loadtest.workload.rows import UNKNOWN
from loadtest.workload.scripts import Script
from loadtest.workload.trace import Scan, TraceSlice, has_times, read_trace, scan_trace

MOST_HELD = 250_000  # requests; a longer slice is described as it streams past
MAX_BLOCKS = 2_000_000  # remembered for the reusable share; the rows after that are not part of it


@dataclass(frozen=True)
class LengthSpread:
    mean: float
    p50: int
    p95: int
    p99: int
    max: int


@dataclass(frozen=True)
class Description:
    """What the file cannot tell is None."""

    format: str
    requests: int
    duration_s: float | None
    input_tokens: int
    output_tokens: int
    rate_rps: float | None
    peak_rps: int | None  # in the busiest second
    gap_cv: float | None  # the gaps' deviation over their mean; 1 for Poisson arrivals
    longest_gap_s: float | None
    input_lengths: LengthSpread
    output_lengths: LengthSpread
    reusable_share: float | None  # of blocks: in a leading run that an earlier row also had
    context: int | None
    beyond_context: int | None
    drawn: int
    estimated: bool
    notes: tuple[str, ...]


class Census:
    """Takes requests one at a time, so that it can describe a file too large to hold."""

    def __init__(self, requests: Iterable[Arrival], speed: float, context: int | None) -> None:
        self.inputs: Counter[int] = Counter()
        self.outputs: Counter[int] = Counter()
        self.by_second: Counter[int] = Counter()
        self.speed, self.context, self.beyond_context = speed, context, 0
        self.estimated = False
        self.blocks = self.reused_blocks = 0
        self.first = self.last = 0.0
        self.in_order, self.longest_gap, self.squared_gaps = True, 0.0, 0.0
        self._prefixes: set[int] = set()
        for request in requests:
            self._add(request)

    def _add(self, request: Arrival) -> None:
        self._add_arrival(request.arrival_s / self.speed)
        if UNKNOWN in (request.input_tokens, request.output_tokens):
            return
        self.inputs[request.input_tokens] += 1
        self.outputs[request.output_tokens] += 1
        if self.context and request.input_tokens + request.output_tokens > self.context:
            self.beyond_context += 1
        self.estimated |= request.body is not None
        if request.hash_ids and len(self._prefixes) < MAX_BLOCKS:
            self._add_blocks(request)

    def _add_arrival(self, time: float) -> None:
        if not self.by_second:
            self.first = self.last = time
        self.by_second[int(time)] += 1
        gap = time - self.last
        if gap < 0:
            self.in_order, self.first = False, min(self.first, time)
            return
        self.last = time
        self.squared_gaps += gap * gap
        if gap > self.longest_gap:
            self.longest_gap = gap

    def _add_blocks(self, request: Arrival) -> None:
        prefixes = list(accumulate(request.hash_ids, lambda head, block: hash((head, block)), initial=0))[1:]
        self.reused_blocks += sum(prefix in self._prefixes for prefix in prefixes)
        self.blocks += max(len(prefixes), request.input_tokens // request.block_tokens)
        self._prefixes.update(prefixes)

    def description(self, format: str, timed: bool, drawn: int, notes: tuple[str, ...]) -> Description:
        count = self.by_second.total()
        duration_s = round(self.last - self.first, 6) if timed else None
        has_gaps = duration_s and self.in_order
        return Description(
            format=format,
            requests=count,
            duration_s=duration_s,
            input_tokens=_total(self.inputs),
            output_tokens=_total(self.outputs),
            rate_rps=round(count / duration_s, 6) if duration_s else None,
            peak_rps=max(self.by_second.values()) if timed else None,
            gap_cv=self._gap_cv(count - 1) if has_gaps else None,
            longest_gap_s=round(self.longest_gap, 6) if has_gaps else None,
            input_lengths=_lengths(self.inputs),
            output_lengths=_lengths(self.outputs),
            reusable_share=round(self.reused_blocks / self.blocks, 4) if self.blocks else None,
            context=self.context,
            beyond_context=self.beyond_context if self.context else None,
            drawn=drawn,
            estimated=self.estimated,
            notes=notes,
        )

    def _gap_cv(self, gaps: int) -> float:
        mean = (self.last - self.first) / gaps
        return round(math.sqrt(max(0.0, self.squared_gaps / gaps / mean**2 - 1)), 3)


def describe(path: Path, part: TraceSlice, options: ReadOptions, speed: float, context: int | None) -> Description:
    def tally_all(scan: Scan) -> Census:
        return Census(chain.from_iterable(scan), speed, context)

    if holds_sessions(path):
        return _of_sessions(read_published(path), context)
    timed = has_times(path, options)
    try:
        trace = read_trace(path, part if part.limit else replace(part, most=MOST_HELD), options)
    except TooManyRequestsError:
        if part.limit:
            raise
    else:
        tally = Census(trace.requests, speed, context)
        return tally.description(trace.format, timed, trace.drawn, trace.notes)
    tally, scan = scan_trace(path, part, options, tally_all)
    if not tally.inputs:
        raise scan.nothing_found()
    notes = scan.notes
    if unknown := tally.by_second.total() - tally.inputs.total():
        notes += (f"The token figures leave out {unknown:,} rows of unknown length.",)
    return tally.description(scan.rows.sheet.format.name, timed, 0, notes)


def _of_sessions(scripts: Sequence[Script], context: int | None) -> Description:
    turns = [turn for script in scripts for turn in script.turns]
    tally = Census((Arrival(0.0, turn.input_tokens, turn.output_tokens) for turn in turns), 1.0, context)
    notes = [f"It has {len(scripts):,} session{'s' * (len(scripts) > 1)}."]
    if context:
        short = sum(script.fitting(context) < len(script.turns) for script in scripts)
        notes.append(f"{short:,} would end at a turn beyond the context.")
    repeated = sum(turn.repeated for turn in turns if turn.base is not None)
    found = tally.description(SESSIONS, False, 0, (" ".join(notes),))
    return replace(found, reusable_share=round(repeated / found.input_tokens, 4))


def _total(lengths: Counter[int]) -> int:
    return sum(length * count for length, count in lengths.items())


def _lengths(lengths: Counter[int]) -> LengthSpread:
    ordered, count = sorted(lengths), lengths.total()
    ranks = list(accumulate(lengths[length] for length in ordered))
    p50, p95, p99 = (ordered[bisect_left(ranks, share * count)] for share in (0.5, 0.95, 0.99))
    return LengthSpread(round(_total(lengths) / count, 1), p50, p95, p99, ordered[-1])
