"""Records cut into stretches: runs of traffic on one replica, each of which can be replayed by itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from math import ceil
from typing import NamedTuple

from gateway.core.errors import InputError
from loadtest.twin.sequence import Blocks, chain_blocks
from loadtest.workload.records import RunRecord

STRETCH_ROWS = 200
MOST_ROWS = 6000  # scored, over all stretches; more would slow the fit without improving it
MOST_STRETCHES = 100
MOST_SEQUENCES = 400_000  # a request has one for each choice
LEAD_IN_ROWS = 2000
QUEUED_S = 5.0  # a request with a later first token is taken to have met a backlog
BACKLOG_ROWS = 1500  # further into one, the lead-in would not reach its beginning
MOST_TOKENS = 1 << 24
PARTS = 4  # one stretch in this many is held out
REQUEST_WORK = 6  # in a replay, where a step of the engine is 1
_GOLDEN = (5**0.5 - 1) / 2


class Row(RunRecord, kw_only=True):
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
    hash_ids: Sequence[int]
    block_tokens: int
    cached: int
    whole: bool  # else it was aborted at `until`
    first: float | None
    measured: RequestTiming  # empty if it only adds load

    @property
    def waited(self) -> float:
        """For its first token, where that was seen."""
        return 0.0 if self.first is None else self.first - self.at

    @property
    def work(self) -> int:
        """To replay it, roughly."""
        return REQUEST_WORK + self.prompt // 2048 + len(self.hash_ids) // 8


@dataclass(frozen=True)
class Stretch:
    name: str
    sent: list[Sent]
    run: int = 0
    places: Sequence[int] = ()  # of `sent`, in that run

    @property
    def scored(self) -> int:
        return sum(any(request.measured) for request in self.sent)

    @cached_property
    def fixed_work(self) -> int:
        """Of a replay, beside its steps."""
        return sum(2 + len(each.hash_ids) // 8 for each in self.sent)

    @cached_property
    def events(self) -> list[tuple[float, bool, int]]:
        """In order: a time, whether it is an abort or an arrival, and whose."""
        arrivals = [(each.at, False, index) for index, each in enumerate(self.sent)]
        return sorted(arrivals + [(each.until, True, index) for index, each in enumerate(self.sent) if not each.whole])

    @cached_property
    def blocks(self) -> list[Blocks]:
        return [chain_blocks(each.hash_ids, each.block_tokens, each.prompt) for each in self.sent]


class BareStretch(NamedTuple):
    """A stretch before it is given its surroundings."""

    name: str
    run: int
    sent: list[Sent]  # the whole run's
    own: range
    scored: int


def cut(rows: Sequence[Row]) -> list[Stretch]:
    """A stretch for each named scenario; traffic without a name is cut by time."""
    by_clock = all(row.time is not None for row in rows)  # a log's arrival_s starts again at each restart
    runs: dict[tuple[str | None, str | None], list[Sent]] = defaultdict(list)
    sequences = 0
    for row in rows:
        if request := _sent(row, row.time if by_clock and row.time is not None else row.arrival_s):
            if (sequences := sequences + row.choices) > MOST_SEQUENCES:
                break
            runs[row.run, row.replica] += [request] * row.choices
    several = len({(row.run, row.replica) for row in rows}) > 1
    windows: list[BareStretch] = []
    for run, ((scenario, replica), sent) in enumerate(runs.items()):
        sent.sort(key=lambda request: request.at)
        whole = scenario and several and len(sent) <= MOST_ROWS // PARTS
        windows += _windows(" ".join(filter(None, (scenario, replica))), run, sent, len(sent) if whole else None)
    total = sum(window.scored for window in windows)
    if len(windows) < 2 or total < 8:
        raise InputError(
            f"too few served requests to fit: {total} have input_tokens, output_tokens and e2e_ms, and 8 must. "
            + ("Measure more" if total else "A trace has no timings; use the records of a load test or a request log")
        )
    return [_surrounded(each) for each in windows[:: ceil(max(total / MOST_ROWS, len(windows) / MOST_STRETCHES))]]


def affordable(stretches: Sequence[Stretch], most_work: int) -> list[Stretch]:
    """As many as take this much work together, spread evenly. At least one, with any that add little to it."""
    taken, replayed, total = set[int](), set[tuple[int, int]](), 0
    for index in sorted(range(len(stretches)), key=lambda index: index * _GOLDEN % 1):
        stretch = stretches[index]
        works = {(stretch.run, place): each.work for place, each in zip(stretch.places, stretch.sent, strict=True)}
        added = sum(work for key, work in works.items() if key not in replayed)
        if not taken:
            most_work = max(most_work, added * 5 // 4)
        if total + added <= most_work:
            taken.add(index)
            replayed.update(works)
            total += added
    return [stretches[index] for index in sorted(taken)]


def joined(stretches: Sequence[Stretch]) -> Iterator[tuple[Stretch, list[list[int]]]]:
    """One for each run, so that overlaps are replayed once; and where the scored requests of each now are."""
    for run in dict.fromkeys(stretch.run for stretch in stretches):
        parts = [dict(zip(each.places, each.sent, strict=True)) for each in stretches if each.run == run]
        scored = [{place: request for place, request in part.items() if any(request.measured)} for part in parts]
        sent = {place: request for part in parts + scored for place, request in part.items()}
        index = {place: index for index, place in enumerate(sorted(sent))}
        yield Stretch("", [sent[place] for place in index]), [[index[place] for place in part] for part in scored]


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


def _windows(name: str, run: int, sent: list[Sent], size: int | None) -> Iterator[BareStretch]:
    size = size or min(STRETCH_ROWS, max(2, ceil(len(sent) / (2 * PARTS))))
    clear = -1  # the last place before `start` that had no backlog
    for start in range(0, len(sent), size):
        own = range(start, min(start + size, len(sent)))
        reachable = start - max(clear, 0) <= BACKLOG_ROWS
        clear = next((place for place in reversed(own) if sent[place].waited <= QUEUED_S), clear)
        if reachable and (scored := sum(any(sent[place].measured) for place in own)):
            label = name if len(own) == len(sent) else f"{name} from {sent[start].at - sent[0].at:.0f} s".strip()
            yield BareStretch(label, run, sent, own, scored)


def _surrounded(window: BareStretch) -> Stretch:
    """Among the requests that overlap it, which load the engine but are not scored."""
    sent, own = window.sent, window.own
    before = range(max(0, own.start - LEAD_IN_ROWS), own.start)
    after = range(own.stop, min(own.stop + LEAD_IN_ROWS, len(sent)))
    began, closed = sent[own.start].at, max(sent[place].until for place in own)
    opened = min((sent[place].at for place in before if sent[place].until > began), default=began)
    lead_in = [at for at in before if sent[at].until > opened]
    if lead_in and max(sent[lead_in[0]].waited, sent[own.start].waited) > QUEUED_S:  # from where the backlog began
        clearest = min(range(lead_in[0], before.start - 1, -1), key=lambda at: sent[at].waited)
        lead_in = list(range(clearest, own.start))
    places = [*lead_in, *own, *(at for at in after if sent[at].at < closed)]
    requests = [sent[at] if at in own else sent[at]._replace(measured=RequestTiming()) for at in places]
    return Stretch(window.name, requests, window.run, places)


def _sent(row: Row, start: float) -> Sent | None:
    """Each of its choices, unless no engine is known to have worked on it."""
    ended_ms = row.e2e_ms if row.outcome == "ok" else row.ttft_ms and (row.total_ms or row.e2e_ms)
    held_ms = (row.queue_ms or 0.0) + (row.lag_ms or 0.0)
    if row.input_tokens is None or row.output_tokens is None or not ended_ms or ended_ms <= held_ms:
        return None
    if not (0 < row.input_tokens <= MOST_TOKENS and row.output_tokens <= MOST_TOKENS and 0 < row.choices <= 1024):
        return None
    measured = RequestTiming()
    if row.outcome == "ok" and row.choices == 1 and (row.attempts or 1) == 1:
        if row.ttft_ms is None or not row.stream:
            measured = RequestTiming(e2e=ended_ms - held_ms)
        elif row.ttft_ms > held_ms:
            measured = RequestTiming(row.ttft_ms - held_ms, row.tpot_ms if (row.tpot_ms or 0.0) > 0 else None)
    hash_ids = row.hash_ids if row.cached_tokens is None else None  # a known hit beats a modelled one
    return Sent(
        at=start + held_ms / 1000,
        until=start + ended_ms / 1000,
        prompt=row.input_tokens,
        output=max(1, round(row.tokens_per_choice)),
        hash_ids=hash_ids or (),
        block_tokens=max(row.block_tokens, 1),
        cached=min(max(row.cached_tokens or 0, 0), row.input_tokens),
        whole=row.outcome == "ok",
        first=start + row.ttft_ms / 1000 if row.ttft_ms else None,
        measured=measured,
    )
