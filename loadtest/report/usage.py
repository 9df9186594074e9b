"""Who used what: records summed into tokens and cost."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from math import fsum

from gateway.config.pools import PriceConfig
from gateway.core.errors import InputError
from gateway.core.record import Record

Cell = str | int | float | None
Prices = Callable[[str | None, str | None], PriceConfig | None]  # by model and pool
Group = tuple[str | None, ...]
Tariff = tuple[str | None, str | None]  # model, pool

COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")
ESTIMATES = ("estimated_requests", "estimated_input_tokens", "estimated_output_tokens")
COSTS = ("cost", "estimated_cost")


def _day(record: Record) -> str | None:
    try:
        return None if record.time is None else datetime.fromtimestamp(record.time, UTC).date().isoformat()
    except (ValueError, OverflowError, OSError):
        raise InputError(f"a row's time, {record.time}, is not in seconds since 1970") from None


DIMENSIONS: dict[str, Callable[[Record], str | None]] = {
    "tenant": lambda record: record.tenant,
    "key": lambda record: record.key_id,
    "model": lambda record: record.model,
    "pool": lambda record: record.pool,
    "day": _day,
}


class Bill:
    """Tokens are summed whole and priced at the end, so the cost does not depend on the order of the rows."""

    def __init__(self, records: Iterable[Record], by: Sequence[str], prices: Prices | None = None) -> None:
        self.columns = (*by, *COUNTS, *ESTIMATES, *(COSTS if prices else ()))
        self._prices = prices
        self._sums: dict[Group, dict[Tariff, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        self._simulated = self._cache_unknown = 0
        for record in records:
            if record.charged:
                group = tuple(DIMENSIONS[name](record) for name in by)
                self._add(record, self._sums[group][record.model, record.pool])

    def _add(self, record: Record, sums: Counter[str]) -> None:
        kind = "estimated_" if record.estimated else ""
        sums["requests"] += 1
        sums[kind + "input_tokens"] += record.input_tokens or 0
        sums[kind + "output_tokens"] += record.output_tokens or 0
        if record.estimated:
            sums["estimated_requests"] += 1
        else:
            sums["cached_tokens"] += min(record.cached_tokens or 0, record.input_tokens or 0)
            self._cache_unknown += record.cached_tokens is None
        self._simulated += record.simulated

    def rows(self) -> list[list[Cell]]:
        rows: list[list[Cell]] = []
        for group in sorted(self._sums, key=lambda group: [name or "" for name in group]):
            tariffs = self._sums[group]
            counts = [sum(sums[name] for sums in tariffs.values()) for name in (*COUNTS, *ESTIMATES)]
            rows.append([*group, *counts, *self._costs(tariffs)])
        return rows

    def notes(self) -> list[str]:
        notes = [] if self._sums else ["no request in these logs matches and was charged"]
        if self._cache_unknown:
            flag = "vLLM reports them with --enable-prompt-tokens-details"
            notes.append(f"cached tokens are unknown for {self._cache_unknown:,} of the requests; {flag}")
        if self._simulated:
            notes.append(f"{self._simulated:,} of the requests were simulated")
        if self._prices:
            tariffs = {tariff for tariffs in self._sums.values() for tariff in tariffs}
            if unpriced := sorted({model or "-" for model, pool in tariffs if not self._prices(model, pool)}):
                notes.append(f"the cost leaves out what has no price: {', '.join(unpriced)}")
        return notes

    def _costs(self, tariffs: dict[Tariff, Counter[str]]) -> list[Cell]:
        if not self._prices:
            return []
        priced = [(sums, price) for tariff, sums in tariffs.items() if (price := self._prices(*tariff))]
        costs = (fsum(_cost(sums, kind, price) for sums, price in priced) for kind in ("", "estimated_"))
        return [round(cost, 12) if priced else None for cost in costs]


def _cost(sums: Counter[str], kind: str, price: PriceConfig) -> float:
    cached = sums[kind + "cached_tokens"]
    new, output = sums[kind + "input_tokens"] - cached, sums[kind + "output_tokens"]
    cached_price = price.input if price.cached is None else price.cached
    return (new * price.input + cached * cached_price + output * price.output) / 1e6
