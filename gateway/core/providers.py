"""The backends of external pools. Nothing is known of one but what this gateway has sent it, and how it answered."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

from gateway.core.names import PoolSpec
from gateway.core.request import Request

TRIES = 2  # of one request at one provider
ERROR_LIMIT, ERROR_PAUSE = 3, 2.0  # failures in a row, and the seconds for which it is then left alone
LONGEST_PAUSE = 600.0


@dataclass(slots=True, eq=False)
class Provider:
    name: str
    pool: str
    inflight: int = 0
    errors: int = 0
    closed_until: float = -inf

    def failed(self, now: float, retry_after: float | None = None) -> None:
        """Only a success clears the count, so after a pause one more failure brings another."""
        self.errors += retry_after is None
        if retry_after is not None or self.errors >= ERROR_LIMIT:
            pause = ERROR_PAUSE if retry_after is None else min(retry_after, LONGEST_PAUSE)
            self.closed_until = max(self.closed_until, now + pause)


class Providers:
    def __init__(self) -> None:
        self.by_name: dict[str, Provider] = {}
        self.serving: dict[Request, Provider] = {}
        self._pools: Mapping[str, PoolSpec] = {}

    def configure(self, pools: Mapping[str, PoolSpec]) -> None:
        before, self.by_name, self._pools = self.by_name, {}, pools
        for pool, spec in pools.items():
            for name in spec.providers:
                self.by_name[name] = before.get(name) or Provider(name, pool)
                self.by_name[name].pool = pool

    def of(self, pool: str) -> list[Provider]:
        return [self.by_name[name] for name in self._pools[pool].providers] if pool in self._pools else []

    def pick(self, pool: str, request: Request, now: float) -> Provider | None:
        spec, placement = self._pools[pool], request.placement
        if request.api not in spec.apis:
            return None
        able = [
            provider
            for provider in self.of(pool)
            if now >= provider.closed_until
            and provider.inflight < (spec.max_inflight or inf)
            and placement.bounced.count(provider.name) < TRIES
            and placement.pinned in (None, provider.name)
        ]
        return min(able, key=lambda provider: (provider.name in placement.bounced, provider.inflight), default=None)

    def take(self, request: Request, provider: Provider) -> None:
        self.serving[request] = provider
        provider.inflight += 1

    def release(self, request: Request, *, whole: bool) -> None:
        provider = self.serving.pop(request)
        provider.inflight -= 1
        if whole:
            provider.errors = 0
