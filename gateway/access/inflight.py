"""Each tenant's requests that have been let in and have not ended, here and at the other gateways."""

from collections import Counter

from gateway.core.peers import PEER_LIFE


class Inflight:
    def __init__(self) -> None:
        self.own: Counter[str] = Counter()
        self._others: dict[str, tuple[float, dict[str, int]]] = {}  # by gateway: when it last told, and what

    def count(self, tenant: str, now: float) -> int:
        others = (counts.get(tenant, 0) for heard, counts in self._others.values() if now - heard < PEER_LIFE)
        return self.own[tenant] + sum(others)

    def begin(self, tenant: str) -> None:
        self.own[tenant] += 1

    def end(self, tenant: str) -> None:
        self.own[tenant] -= 1
        if self.own[tenant] <= 0:
            del self.own[tenant]

    def hear(self, gateway: str, counts: dict[str, int], now: float) -> None:
        self._others = {name: told for name, told in self._others.items() if now - told[0] < PEER_LIFE}
        self._others[gateway] = now, counts
