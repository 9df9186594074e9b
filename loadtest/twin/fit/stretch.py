"""Records cut into stretches: runs of traffic on one replica, each of which can be replayed by itself."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import ceil
from typing import NamedTuple

from gateway.core.errors import InputError
from gateway.core.record import Record
from loadtest.twin.sequence import Blocks, chain_blocks

STRETCH_ROWS = 400
MOST_ROWS = 6000  # scored, over all stretches; more would slow the fit without improving it
LEAD_IN_ROWS = 2000
MOST_TOKENS = 1 << 24
PARTS = 4  # one stretch in this many is held out


class Row(Record, kw_only=True):
    scenario: str | None = None
    repeat: int | None = None  # with `arm`, tells the runs of a study apart

    @property
    def run(self) -> str | None:
        return self.scenario or (None if self.repeat is None else f"{self.arm} #{self.repeat}")


class RequestTiming(NamedTuple):
    """Milliseconds. A streamed response has the first two, and any other the last."""

    ttft: float | None = None
    tpot: float | None = None
    e2e: float | None = None


class Sent(NamedTuple):
    """One sequence as its replica met it."""

    at: float
    until: float
    prompt: int
    output: int
    blocks: Blocks
    cached: int
    whole: bool  # else it was aborted at `until`
    first: float | None
    measured: RequestTiming  # empty if it only adds load


@dataclass(frozen=True)
class Stretch:
    name: str
    sent: list[Sent]

    @property
    def scored(self) -> int:
        return sum(any(request.measured) for request in self.sent)


def cut(rows: Sequence[Row]) -> list[Stretch]:
    """A stretch for each named scenario; traffic without a name is cut by time."""
    by_clock = all(row.time is not None for row in rows)  # a log's arrival_s starts again at each restart
    runs: dict[tuple[str | None, str | None], list[Sent]] = defaultdict(list)
    for row in rows:
        start = row.time if by_clock and row.time is not None else row.arrival_s
        runs[row.run, row.replica].extend(_sent(row, start))
    stretches: list[Stretch] = []
    for (scenario, replica), sent in runs.items():
        sent.sort(key=lambda request: request.at)
        whole = scenario and len(runs) > 1 and len(sent) <= MOST_ROWS // PARTS
        stretches += _windows(" ".join(filter(None, (scenario, replica))), sent, len(sent) if whole else None)
    stretches = [stretch for stretch in stretches if stretch.scored]
    total = sum(stretch.scored for stretch in stretches)
    if len(stretches) < 2 or total < 8:
        raise InputError(
            f"too few served requests to fit: {total} have input_tokens, output_tokens and e2e_ms, and 8 must. "
            + ("Measure more" if total else "A trace has no timings; use the records of a load test or a request log")
        )
    return stretches[:: ceil(total / MOST_ROWS)]


def split(stretches: list[Stretch], hold_out: Sequence[str]) -> tuple[list[Stretch], list[Stretch]]:
    """The stretches to fit and those to check. A calibration's closed loops are fitted, and its open loops checked."""
    names = [stretch.name for stretch in stretches]
    held = [any(fnmatchcase(name, pattern) for pattern in hold_out) for name in names]
    if hold_out and len(set(held)) < 2:
        raise InputError(f"--hold-out must match some but not all of: {', '.join(names)}")
    if not hold_out:
        held = [not name.startswith("closed-") for name in names]
    if len(set(held)) < 2:
        held = [index % PARTS == min(PARTS - 2, len(names) - 1) for index in range(len(names))]
    fitted = [stretch for stretch, out in zip(stretches, held, strict=True) if not out]
    return fitted, [stretch for stretch, out in zip(stretches, held, strict=True) if out]


def _windows(name: str, sent: list[Sent], size: int | None) -> Iterable[Stretch]:
    """Each window is replayed among the requests that overlap it, which load the engine but are not scored."""
    size = size or min(STRETCH_ROWS, max(2, ceil(len(sent) / (2 * PARTS))))
    for start in range(0, len(sent), size):
        own = sent[start : start + size]
        before = sent[max(0, start - LEAD_IN_ROWS) : start]
        opened = min((request.at for request in before if request.until > own[0].at), default=own[0].at)
        closed = max(request.until for request in own)
        lead_in = [request._replace(measured=RequestTiming()) for request in before if request.until > opened]
        after = sent[start + size : start + size + LEAD_IN_ROWS]
        lead_out = [request._replace(measured=RequestTiming()) for request in after if request.at < closed]
        label = name if len(own) == len(sent) else f"{name} from {own[0].at - sent[0].at:.0f} s".strip()
        yield Stretch(label, lead_in + own + lead_out)


def _sent(row: Row, start: float) -> list[Sent]:
    """Nothing for a request that no engine is known to have worked on, and one for each choice of any other."""
    ended_ms = row.e2e_ms if row.outcome == "ok" else row.ttft_ms and (row.total_ms or row.e2e_ms)
    held_ms = (row.queue_ms or 0.0) + (row.lag_ms or 0.0)
    if row.input_tokens is None or row.output_tokens is None or not ended_ms or ended_ms <= held_ms:
        return []
    if not (0 < row.input_tokens <= MOST_TOKENS and row.output_tokens <= MOST_TOKENS and 0 < row.choices <= 1024):
        return []
    measured = RequestTiming()
    if row.outcome == "ok" and row.choices == 1 and (row.attempts or 1) == 1:
        if row.ttft_ms is None or not row.stream:
            measured = RequestTiming(e2e=ended_ms - held_ms)
        elif row.ttft_ms > held_ms:
            measured = RequestTiming(row.ttft_ms - held_ms, row.tpot_ms if (row.tpot_ms or 0.0) > 0 else None)
    hash_ids = row.hash_ids if row.cached_tokens is None else None  # a known hit beats a modelled one
    request = Sent(
        at=start + held_ms / 1000,
        until=start + ended_ms / 1000,
        prompt=row.input_tokens,
        output=max(1, round(row.tokens_per_choice)),
        blocks=chain_blocks(hash_ids or (), max(row.block_tokens, 1), row.input_tokens),
        cached=min(max(row.cached_tokens or 0, 0), row.input_tokens),
        whole=row.outcome == "ok",
        first=start + row.ttft_ms / 1000 if row.ttft_ms else None,
        measured=measured,
    )
    return [request] * row.choices
