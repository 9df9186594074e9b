"""A bounded summary of any number of records, which is the same in whatever order they come."""

from collections.abc import Iterable
from functools import lru_cache
from math import inf
from operator import attrgetter
from zlib import crc32

from msgspec import Struct

from gateway.core.record import Record
from gateway.core.slo import Slo
from gateway.diagnosis.reuse import FirstSights, traced_tokens

SAMPLE_SIZE = 2000
_GOLDEN, _BITS = 0x9E3779B97F4A7C15, (1 << 64) - 1

named_slo = lru_cache(maxsize=1024)(Slo.parse)


class Sampled(Struct, gc=False):
    """A request of the sample. Moments are on the records' clock, and lengths of time in seconds."""

    rank: int
    miss: str | None
    outcome: str
    code: str  # its reason, or what stands in for one
    slo: Slo
    model: str | None
    pool: str | None
    replica: str | None
    tenant: str | None
    arrived: float
    sent: float  # to a replica, or turned away
    first: float | None
    ended: float
    prompt: int
    cached: int | None
    output: float
    tpot: float | None
    lag: float | None
    traced: int  # tokens of its prompt that `FirstSights` was told of
    logged: bool  # by a gateway
    resent: bool  # a gateway's row of a caller's retry, which is no new demand
    weight: float = 1.0  # the requests that it stands for

    @property
    def computed(self) -> int:
        return max(self.prompt - (self.cached or 0), 0)

    @property
    def limits(self) -> Slo:
        return self.slo.at(self.prompt)


class _Stratum:
    """The `size` cases of lowest rank."""

    def __init__(self, size: int) -> None:
        self.size, self.count, self.bar = size, 0, inf
        self.cases: list[Sampled] = []

    def trim(self) -> None:
        if len(self.cases) > self.size:
            self.cases = sorted(self.cases, key=attrgetter("rank"))[: self.size]
            self.bar = self.cases[-1].rank

    def weighted(self) -> list[Sampled]:
        self.trim()
        for case in self.cases:
            case.weight = self.count / len(self.cases)
        return self.cases


class Symptoms:
    """Good, missed and invalid requests are sampled apart, so that a short incident in a long log stays in view."""

    def __init__(self, size: int = SAMPLE_SIZE) -> None:
        self._good, self._missed, self._invalid = self._strata = _Stratum(size), _Stratum(size), _Stratum(size // 8 + 1)
        self.sights = FirstSights(4 * size)

    @classmethod
    def of(cls, records: Iterable[Record], slo: Slo | None = None) -> "Symptoms":
        symptoms = cls()
        for record in records:
            symptoms.add(record, slo)
        return symptoms

    @classmethod
    def merged(cls, parts: Iterable["Symptoms"], size: int = SAMPLE_SIZE) -> "Symptoms":
        """For a sliding window, kept in steps. No part may have a smaller `size`."""
        whole = cls(size)
        for part in parts:
            whole.sights.merge(part.sights)
            for ours, theirs in zip(whole._strata, part._strata, strict=True):
                ours.count += theirs.count
                ours.cases += (case for case in theirs.cases if case.rank < ours.bar)
                ours.trim()
        return whole

    def add(self, record: Record, slo: Slo | None = None) -> str | None:
        """Without an `slo`, the record's own applies. Returns `good`, why it missed, or None if it does not count."""
        if slo is None:
            slo = named_slo(record.slo or "")
        miss, time = slo.miss(record), record.time or record.arrival_s
        if miss == "cancelled" and not slo.counts(record):
            return None
        stratum = self._good if miss is None else self._invalid if miss == "invalid" else self._missed
        stratum.count += 1
        # No str is hashed by Python, whose seed differs from run to run.
        name = crc32(record.request_id.encode(errors="replace")) if record.request_id else 0
        rank = hash((time, record.total_ms or 0.0, record.input_tokens or 0, name)) * _GOLDEN & _BITS
        if rank < stratum.bar:
            stratum.cases.append(_case(record, rank, miss, slo, time))
            if len(stratum.cases) > 2 * stratum.size:
                stratum.trim()
        if record.outcome == "ok" and (record.hash_ids or record.session):
            self.sights.add(record, time)
        return None if miss == "invalid" else miss or "good"

    def offered(self) -> list[Sampled]:
        """In order of arrival."""
        return sorted([*self._good.weighted(), *self._missed.weighted()], key=attrgetter("arrived", "rank"))

    def invalid(self) -> list[Sampled]:
        return sorted(self._invalid.weighted(), key=attrgetter("arrived", "rank"))


def code_of(record: Record) -> str:
    """Why it was not served, for `reasons.meaning`."""
    return record.reason or (f"http_{record.status}" if (record.status or 0) >= 400 else record.outcome)


def _case(record: Record, rank: int, miss: str | None, slo: Slo, time: float) -> Sampled:
    served, logged = record.outcome == "ok", record.route is not None and record.lag_ms is None
    ended, tpot_ms = time + record.lasted_s, record.tpot_ms if record.choices > 0 else None
    return Sampled(
        rank=rank,
        miss=miss,
        outcome=record.outcome,
        code=miss or "" if served else code_of(record),
        slo=slo,
        model=record.model,
        pool=record.pool,
        replica=record.replica,
        tenant=record.tenant,
        arrived=time,
        sent=ended if record.outcome == "refused" else min(time + (record.queue_ms or 0.0) / 1000, ended),
        first=None if record.ttft_ms is None else time + record.ttft_ms / 1000,
        ended=ended,
        prompt=record.input_tokens or 0,
        cached=record.cached_tokens,
        output=(record.output_tokens or 0) / max(record.choices, 1),
        tpot=tpot_ms / 1000 if served and tpot_ms else None,
        lag=record.lag_ms and record.lag_ms / 1000,
        traced=traced_tokens(record),
        logged=logged,
        resent=logged and (record.client_attempts or 1) > 1,
    )
