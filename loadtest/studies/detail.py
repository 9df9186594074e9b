"""The shape of one run, small enough to store for its charts: distributions, slices of time, load on each replica."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gateway.core.record import Record
from loadtest.percentile import percentile
from loadtest.studies.summary import Standard, output_rate, summarize
from loadtest.workload.model import end_s

STEPS = 120
MOST_SLICES, SLICE_REQUESTS = 16, 20


class TimeBin(Struct):
    """The requests that arrived in one part of the window."""

    offered_rps: float
    goodput_rps: float
    output_tokens_per_s: float
    e2e_p95_ms: float | None


class Detail(Struct, kw_only=True):
    served_share: float = 0.0
    ttft_ms: list[float] = []  # evenly spaced percentiles, from 0 to 100
    tpot_ms: list[float] = []
    slices: list[TimeBin] = []
    step_s: float = 1.0
    queued: list[float] = []  # at the gateway; like the next two, the mean in each step
    starting: list[float] = []  # at a replica, with no token yet
    inflight: dict[str, list[float]] = {}
    repeats: list["Detail"] = []  # of several runs: the distributions above are then of all, and nothing else is set
    curves: dict[str, list[tuple[float, float]]] = {}  # an autoscaling study's

    @property
    def runs(self) -> list["Detail"]:
        return self.repeats or [self]


def detail(records: Sequence[Record], slo: Standard, window_s: float, carried: Sequence[Record] = ()) -> Detail:
    """Requests `carried` over from a warm-up are not judged, but they load the replicas."""
    if not records:
        return Detail()
    step_s = max(window_s, *map(end_s, records), 1e-3) / STEPS
    present = [*carried, *records]
    sent = [record for record in present if record.outcome != "refused"]
    by_replica: dict[str, list[Record]] = defaultdict(list)
    for record in sent:
        by_replica[record.replica or ""].append(record)
    if len(by_replica) > 1:
        by_replica.pop("", None)  # requests that ended before a replica was named
    return replace(
        _distributions(records),
        slices=_slices(records, present, slo, window_s),
        step_s=step_s,
        queued=_occupancy(((record.arrival_s, _left_queue(record)) for record in present), step_s),
        starting=_occupancy(((_left_queue(r), r.arrival_s + r.ttft_ms / 1000) for r in sent if r.ttft_ms), step_s),
        inflight={
            name: _occupancy(((_left_queue(record), end_s(record)) for record in by_replica[name]), step_s)
            for name in sorted(by_replica)
        },
    )


def of_repeats(details: Sequence[Detail], records: Sequence[Record]) -> Detail:
    """`records` are those of all the repeats."""
    return replace(_distributions(records), repeats=list(details)) if len(details) > 1 else details[0]


def _distributions(records: Sequence[Record]) -> Detail:
    whole = [record for record in records if record.outcome == "ok"]
    return Detail(
        served_share=len(whole) / max(sum(record.outcome not in ("invalid", "cancelled") for record in records), 1),
        ttft_ms=_percentiles(record.ttft_ms for record in whole),
        tpot_ms=_percentiles(record.tpot_ms for record in whole),
    )


def _left_queue(record: Record) -> float:
    return end_s(record) if record.outcome == "refused" else record.arrival_s + (record.queue_ms or 0.0) / 1000


def _percentiles(values: Iterable[float | None]) -> list[float]:
    ordered = sorted(value for value in values if value is not None)
    return [round(percentile(ordered, percent), 2) for percent in range(101)] if ordered else []


def _slices(records: Sequence[Record], present: Sequence[Record], slo: Standard, window_s: float) -> list[TimeBin]:
    count = min(max(len(records) // SLICE_REQUESTS, 1), MOST_SLICES)
    length_s = max(window_s, 1e-3) / count
    arrived: dict[int, list[Record]] = defaultdict(list)
    for record in records:
        arrived[min(int(record.arrival_s / length_s), count - 1)].append(record)
    slices = []
    for index in sorted(arrived):
        part = summarize(arrived[index], slo, length_s)
        tokens_per_s = output_rate(present, index * length_s, (index + 1) * length_s)
        slices.append(TimeBin(part.offered_rps, part.goodput_rps, tokens_per_s, part.e2e_ms.p95))
    return slices


def _occupancy(spans: Iterable[tuple[float, float]], step_s: float) -> list[float]:
    """The mean number of spans open in each step, in one pass over them."""
    partial, change = [0.0] * (STEPS + 2), [0] * (STEPS + 2)
    for start, end in spans:
        for time_s, sign in ((start, 1), (max(end, start), -1)):
            step, into = divmod(min(max(time_s / step_s, 0.0), STEPS), 1)
            partial[int(step)] += sign * (1 - into)
            change[int(step) + 1] += sign
    means, open_spans = [], 0
    for step in range(STEPS):
        open_spans += change[step]
        means.append(abs(round(open_spans + partial[step], 2)))
    return means
