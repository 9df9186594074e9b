"""What the engines say of themselves during a run: token counters, cache hits and KV use."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct

from gateway.fleet.scrape import Scrape


class TimedScrape(NamedTuple):
    time_s: float  # from the start of the run
    replica: str
    page: Scrape


class EngineUse(Struct, kw_only=True):
    """Over the measured window, for the whole fleet. What the engines do not report is None."""

    prompt_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    cache_hit_rate: float | None = None
    kv_headroom: float | None = None  # free on the fullest replica at its fullest


def engine_use(readings: Sequence[TimedScrape], start_s: float, end_s: float) -> EngineUse:
    by_replica: dict[str, list[TimedScrape]] = defaultdict(list)
    for reading in readings:
        by_replica[reading.replica].append(reading)
    spans = [(_nearest(each, start_s), _nearest(each, end_s)) for each in by_replica.values()]

    def rate(counter: Callable[[Scrape], float | None]) -> float | None:
        rates = [each for first, last in spans if (each := _growth(first, last, counter)) is not None]
        return sum(rates) if rates and len(rates) == len(spans) else None

    hits, queries = rate(lambda page: page.cached_tokens), rate(lambda page: page.asked_tokens)
    usage = [r.page.kv_usage for r in readings if r.time_s >= start_s and r.page.kv_usage is not None]
    return EngineUse(
        prompt_tokens_per_s=rate(lambda page: page.prompt_tokens),
        output_tokens_per_s=rate(lambda page: page.generation_tokens),
        cache_hit_rate=min(hits / queries, 1.0) if hits is not None and queries else None,
        kv_headroom=max(1 - max(usage), 0.0) if usage else None,
    )


def _nearest(readings: Sequence[TimedScrape], time_s: float) -> TimedScrape:
    return min(readings, key=lambda reading: abs(reading.time_s - time_s))


def _growth(first: TimedScrape, last: TimedScrape, counter: Callable[[Scrape], float | None]) -> float | None:
    """A counter that fell was reset by a restart, and gives no rate."""
    before, after = counter(first.page), counter(last.page)
    if before is None or after is None or after < before or last.time_s <= first.time_s:
        return None
    return (after - before) / (last.time_s - first.time_s)
