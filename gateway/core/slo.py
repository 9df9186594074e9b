"""The latency limits, and the one place that judges a record against them."""

from dataclasses import asdict, dataclass
from math import inf

from gateway.core.durations import format_duration, parse_duration
from gateway.core.errors import InputError
from gateway.core.record import Record


@dataclass(frozen=True, slots=True)
class Slo:
    """Limits in seconds. None is no limit, and an SLO without limits is false."""

    ttft: float | None = None
    tpot: float | None = None
    e2e: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Slo":
        """Read `ttft=1s,tpot=50ms,e2e=15s`, or any subset."""
        limits: dict[str, float] = {}
        for part in filter(str.strip, text.split(",")):
            name, _, value = part.partition("=")
            name = name.strip().lower()
            if name not in ("ttft", "tpot", "e2e") or name in limits:
                raise InputError(f"bad SLO limit {part!r}; write each at most once, as in ttft=1s,tpot=50ms,e2e=15s")
            try:
                limits[name] = parse_duration(value, need_unit=True)
            except InputError as error:
                raise InputError(f"SLO limit {name}: {error}") from None
            if not limits[name]:
                raise InputError(f"SLO limit {name} must be above zero")
        return cls(**limits)

    def __str__(self) -> str:
        return ",".join(f"{name}={format_duration(limit)}" for name, limit in asdict(self).items() if limit)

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
        elapsed = record.lasted_s
        if elapsed > (self.e2e or inf):
            return True
        if not record.stream:
            return False
        ttft = elapsed if record.ttft_ms is None else record.ttft_ms / 1000
        return ttft > (self.ttft or inf) or (record.tpot_ms or 0.0) / 1000 > (self.tpot or inf)


NO_LIMITS = Slo()
