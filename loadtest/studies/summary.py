"""What a run's records add up to. Plain Python, so that a load test loads no numeric library."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct, field

from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.diagnosis.symptoms import named_slo
from loadtest.percentile import percentile
from loadtest.workload.model import end_s

PROMPT_EDGES = (256, 1024, 2048, 4096, 16384, 65536)  # fixed, so that any two runs line up

Standard = Slo | Settings | None  # settings give each class its SLO, and with None each record names its own


class Latency(Struct):
    """Milliseconds, over whole responses."""

    p50: float | None = None
    p95: float | None = None
    p99: float | None = None


class Share(Struct):
    """How one part of the requests fared."""

    name: str
    offered: int
    attainment: float


class Summary(Struct, kw_only=True):
    requests: int = 0
    offered: int = 0  # the requests that count toward attainment
    good: int = 0
    window_s: float = 0.0
    attainment: float = 0.0
    token_attainment: float = 0.0
    goodput_rps: float = 0.0
    offered_rps: float = 0.0
    refused_share: float = 0.0
    served_share: float | None = None  # whole, whether good or not; older run folders lack it
    retried: int = 0  # requests that their caller sent more than once
    ttft_ms: Latency = field(default_factory=Latency)
    tpot_ms: Latency = field(default_factory=Latency)
    e2e_ms: Latency = field(default_factory=Latency)
    max_gap_ms: Latency = field(default_factory=Latency)
    good_input_tokens_per_s: float = 0.0
    good_output_tokens_per_s: float = 0.0
    output_tokens_per_s: float = 0.0  # of whole responses, good or not
    cache_hit_rate: float | None = None
    outcomes: dict[str, int] = {}
    misses: dict[str, int] = {}  # by outcome, or by the first limit broken
    reasons: dict[str, int] = {}  # of the requests that were not served
    by_prompt_size: list[Share] = []
    by_class: list[Share] = []
    by_model: list[Share] = []  # if there are several


class Judged(NamedTuple):
    record: Record
    miss: str | None


def judge(records: Iterable[Record], slo: Standard) -> list[Judged]:
    """The records that count as offered, each with the reason it is not good."""
    if isinstance(slo, Settings):
        held = ((record, slo.slo_for(record.model, record.service_class)) for record in records)
    else:
        held = ((record, named_slo(record.slo or "") if slo is None else slo) for record in records)
    return [Judged(record, limits.miss(record)) for record, limits in held if limits.counts(record)]


def summarize(records: Sequence[Record], slo: Standard, window_s: float) -> Summary:
    """`window_s` is the arrival window; for records pooled from several runs, the sum of their windows."""
    offered = judge(records, slo)
    good = [record for record, miss in offered if miss is None]
    whole = [record for record in records if record.outcome == "ok"]
    outcomes = Counter[str](record.outcome for record in records)
    return Summary(
        requests=len(records),
        offered=len(offered),
        good=len(good),
        window_s=window_s,
        attainment=ratio(len(good), len(offered)),
        token_attainment=ratio(sum(map(_tokens, good)), sum(_tokens(record) for record, _ in offered)),
        goodput_rps=ratio(len(good), window_s),
        offered_rps=ratio(len(offered), window_s),
        refused_share=ratio(outcomes["refused"], len(offered)),
        served_share=ratio(len(whole), len(offered)),
        retried=sum((record.client_attempts or 1) > 1 for record in records),
        ttft_ms=latency(record.ttft_ms for record in whole),
        tpot_ms=latency(record.tpot_ms for record in whole),
        e2e_ms=latency(record.e2e_ms for record in whole),
        max_gap_ms=latency(record.max_gap_ms for record in whole),
        good_input_tokens_per_s=ratio(sum(record.input_tokens or 0 for record in good), window_s),
        good_output_tokens_per_s=ratio(sum(record.output_tokens or 0 for record in good), window_s),
        output_tokens_per_s=output_rate(whole, 0.0, max(window_s, *map(end_s, whole), 0.0)),
        cache_hit_rate=cache_hit_rate(whole),
        outcomes=dict(outcomes),
        misses=dict(Counter(miss for _, miss in offered if miss)),
        reasons=dict(Counter(_reason(record) for record in records if record.outcome != "ok").most_common()),
        by_prompt_size=_by_prompt_size(offered),
        by_class=_by_class(offered),
        by_model=_by_model(offered),
    )


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def output_rate(records: Iterable[Record], start_s: float, stop_s: float) -> float:
    """Tokens a second that whole responses delivered in that time, each at an even pace from its first to its last."""
    tokens = 0.0
    for record in records:
        if record.outcome == "ok":
            last = record.arrival_s + (record.e2e_ms or 0.0) / 1000
            first = record.arrival_s + (record.ttft_ms or 0.0) / 1000
            inside = min(last, stop_s) - max(first, start_s)
            share = max(inside, 0.0) / (last - first) if last > first else start_s <= last <= stop_s
            tokens += (record.output_tokens or 0) * share
    return ratio(tokens, stop_s - start_s)


def cache_hit_rate(records: Iterable[Record]) -> float | None:
    """The share of prompt tokens found in a prefix cache. None if the server did not say."""
    known = [record for record in records if record.cached_tokens is not None]
    prompts = sum(record.input_tokens or 0 for record in known)
    return sum(record.cached_tokens or 0 for record in known) / prompts if prompts else None


def _tokens(record: Record) -> int:
    return (record.input_tokens or 0) + (record.output_tokens or 0)


def latency(values: Iterable[float | None]) -> Latency:
    ordered = sorted(value for value in values if value is not None)
    return Latency(*(round(percentile(ordered, percent), 3) for percent in (50, 95, 99))) if ordered else Latency()


def _reason(record: Record) -> str:
    detail = record.reason or (f"HTTP {record.status}" if record.status else None)
    return f"{record.outcome}: {detail}" if detail else record.outcome


def _share(name: str, part: Sequence[Judged]) -> Share:
    return Share(name, len(part), sum(miss is None for _, miss in part) / len(part))


def _short(tokens: int) -> str:
    return f"{tokens // 1024}k" if tokens >= 1024 else str(tokens)


PROMPT_SIZES = (*(f"≤{_short(edge)}" for edge in PROMPT_EDGES), f">{_short(PROMPT_EDGES[-1])}")
# As a reader sees them. The names above are those of summary.json.
_BANDS = (*map(" to ".join, pairwise(map(_short, (0, *PROMPT_EDGES)))), f"over {_short(PROMPT_EDGES[-1])}")
SIZE_BANDS = dict(zip(PROMPT_SIZES, _BANDS, strict=True))


def _by_prompt_size(offered: Sequence[Judged]) -> list[Share]:
    parts: dict[int, list[Judged]] = defaultdict(list)
    for judged in offered:
        parts[bisect_left(PROMPT_EDGES, judged.record.input_tokens or 0)].append(judged)
    return [_share(PROMPT_SIZES[index], parts[index]) for index in sorted(parts)]


def _by_class(offered: Sequence[Judged]) -> list[Share]:
    shares = _by_name(offered, lambda record: record.service_class or "default")
    return [] if [share.name for share in shares] == ["default"] else shares


def _by_model(offered: Sequence[Judged]) -> list[Share]:
    shares = _by_name((judged for judged in offered if judged.record.model), lambda record: record.model or "")
    return shares if len(shares) > 1 else []


def _by_name(offered: Iterable[Judged], name_of: Callable[[Record], str]) -> list[Share]:
    parts: dict[str, list[Judged]] = defaultdict(list)
    for judged in offered:
        parts[name_of(judged.record)].append(judged)
    return [_share(name, parts[name]) for name in sorted(parts)]
