"""The latency limits, and the one place that judges a record against them."""

import re
from dataclasses import dataclass
from functools import lru_cache
from math import inf

from gateway.core.durations import format_duration, parse_duration
from gateway.core.errors import InputError
from gateway.core.record import Record

LIMITS = ("ttft", "tpot", "e2e")
_GROWTH = re.compile(r"(.*)/\s*1k\s*", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True, slots=True)
class Slo:
    """Limits in seconds. None is no limit, and an SLO without limits is false."""

    ttft: float | None = None
    tpot: float | None = None
    e2e: float | None = None
    ttft_per_1k: float | None = None  # added to the limit for each 1,000 prompt tokens
    e2e_per_1k: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Slo":
        """Read `ttft=1s+60ms/1k,tpot=50ms,e2e=15s`, or any subset."""
        limits: dict[str, float] = {}
        for part in filter(str.strip, text.split(",")):
            name, _, value = part.partition("=")
            name = name.strip().lower()
            if name not in LIMITS or name in limits:
                raise InputError(f"bad SLO limit {part!r}; write each at most once, as in ttft=1s,tpot=50ms,e2e=15s")
            base, plus, rest = value.partition("+")
            growth = _GROWTH.fullmatch(rest)
            if (plus and (not growth or name == "tpot")) or "/" in base:
                raise InputError(f"bad SLO limit {part!r}; ttft and e2e may grow with the prompt, as in 1s+60ms/1k")
            try:
                limits[name] = parse_duration(base, need_unit=True)
                if growth and (seconds := parse_duration(growth[1], need_unit=True)):
                    limits[f"{name}_per_1k"] = seconds
            except InputError as error:
                raise InputError(f"SLO limit {name}: {error}") from None
            if not limits[name]:
                raise InputError(f"SLO limit {name} must be above zero")
        return cls(**limits)

    def __str__(self) -> str:
        return ",".join(f"{name}={text}" for name in LIMITS if (text := self.text_of(name)))

    def text_of(self, name: str) -> str:
        """One limit as it is written, or nothing."""
        limit, growth = getattr(self, name), getattr(self, f"{name}_per_1k", None)
        return format_duration(limit) + (f"+{format_duration(growth)}/1k" if growth else "") if limit else ""

    def at(self, prompt_tokens: float | None) -> "Slo":
        """The fixed limits for a prompt of this size."""
        if not (self.ttft_per_1k or self.e2e_per_1k):
            return self
        size = (prompt_tokens or 0) / 1000
        ttft = self.ttft and self.ttft + size * (self.ttft_per_1k or 0.0)
        return Slo(ttft, self.tpot, self.e2e and self.e2e + size * (self.e2e_per_1k or 0.0))

    def __bool__(self) -> bool:
        return bool(self.ttft or self.tpot or self.e2e)

    def whole_limit(self, tokens: float) -> float:
        """Seconds allowed for a response of `tokens` a choice that is not streamed."""
        if self.e2e:
            return self.e2e
        return (self.ttft or inf) + ((self.tpot or inf) * (tokens - 1) if tokens > 1 else 0.0)

    def miss(self, record: Record) -> str | None:
        """Why a record is not good: its outcome, or the first limit it broke. None if it is good."""
        if record.outcome != "ok":
            return record.outcome
        if (fixed := self.at(record.input_tokens)) is not self:
            return fixed.miss(record)
        e2e = (record.e2e_ms or 0.0) / 1000
        if not record.stream:
            return "e2e" if e2e > self.whole_limit(record.tokens_per_choice) else None
        if self.ttft and (record.ttft_ms or 0.0) / 1000 > self.ttft:
            return "ttft"
        if self.tpot and (record.tpot_ms or 0.0) / 1000 > self.tpot:
            return "tpot"
        return "e2e" if self.e2e and e2e > self.e2e else None

    def counts(self, record: Record) -> bool:
        """Whether a record counts as offered: invalid ones never, cancelled ones only if already past a limit."""
        if record.outcome != "cancelled":
            return record.outcome != "invalid"
        if (fixed := self.at(record.input_tokens)) is not self:
            return fixed.counts(record)
        elapsed = record.lasted_s
        if elapsed > (self.e2e or inf):
            return True
        if not record.stream:
            return False
        ttft = elapsed if record.ttft_ms is None else record.ttft_ms / 1000
        return ttft > (self.ttft or inf) or (record.tpot_ms or 0.0) / 1000 > (self.tpot or inf)


NO_LIMITS = Slo()


@lru_cache(maxsize=1024)
def recorded(slo: Slo) -> str | None:
    """As a record has it."""
    return str(slo) or None
