"""Running totals of requests in bounded space, which can be added up over gateways or over time."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil, log

import msgspec

from gateway.core.record import Record

Bins = dict[int, int]  # bin k counts latencies near BIN_RATIO ** k milliseconds

BIN_RATIO = 1.02
_LOG_RATIO = log(BIN_RATIO)
_SHORTEST_MS = 0.01


class Tally(msgspec.Struct):
    offered: int = 0
    good: int = 0
    refused: int = 0
    offered_tokens: int = 0
    good_tokens: int = 0
    ttft: Bins = {}
    tpot: Bins = {}
    max_gap: Bins = {}

    def add(self, record: Record, good: bool) -> None:
        tokens = (record.input_tokens or 0) + (record.output_tokens or 0)
        self.offered += 1
        self.good += good
        self.refused += record.outcome == "refused"
        self.offered_tokens += tokens
        self.good_tokens += tokens * good
        if record.outcome == "ok" and record.ttft_ms is not None:  # the others are timed from the first output
            _count(self.ttft, record.ttft_ms)
            _count(self.tpot, record.tpot_ms)
            _count(self.max_gap, record.max_gap_ms)


def _count(bins: Bins, milliseconds: float | None) -> None:
    if milliseconds is not None:
        index = round(log(max(milliseconds, _SHORTEST_MS)) / _LOG_RATIO)
        bins[index] = bins.get(index, 0) + 1


class Percentiles(msgspec.Struct):
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None

    @classmethod
    def of(cls, parts: Iterable[Bins]) -> "Percentiles":
        """Milliseconds, to within 1%."""
        merged: Counter[int] = Counter()
        for bins in parts:
            merged.update(bins)
        return cls(*(_quantile(merged, share) for share in (0.5, 0.95, 0.99)))


def _quantile(bins: Counter[int], share: float) -> float | None:
    rank = ceil(share * bins.total())
    for index in sorted(bins):
        rank -= bins[index]
        if rank <= 0:
            return round(BIN_RATIO**index, 2)
    return None


class Figures(msgspec.Struct):
    """Latencies are those of whole responses."""

    requests: int
    attainment: float | None
    token_attainment: float | None
    refused_share: float | None
    offered_rps: float | None
    goodput_rps: float | None
    ttft_ms: Percentiles
    tpot_ms: Percentiles
    max_gap_ms: Percentiles

    @staticmethod
    def of(tallies: Sequence[Tally], seconds: float) -> "Figures":
        offered, good = sum(t.offered for t in tallies), sum(t.good for t in tallies)
        return Figures(
            requests=offered,
            attainment=_ratio(good, offered),
            token_attainment=_ratio(sum(t.good_tokens for t in tallies), sum(t.offered_tokens for t in tallies)),
            refused_share=_ratio(sum(t.refused for t in tallies), offered),
            offered_rps=_ratio(offered, seconds),
            goodput_rps=_ratio(good, seconds),
            ttft_ms=Percentiles.of(t.ttft for t in tallies),
            tpot_ms=Percentiles.of(t.tpot for t in tallies),
            max_gap_ms=Percentiles.of(t.max_gap for t in tallies),
        )


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None
