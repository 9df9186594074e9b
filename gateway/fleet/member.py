"""One replica as the fleet knows it: a whole server, or one data-parallel rank of a server."""

import logging
from dataclasses import dataclass, field

import msgspec

from gateway.core.replica import Replica
from gateway.fleet.backend import Backend
from gateway.fleet.health import Health, Liveness
from gateway.fleet.offloading import host_tier
from gateway.fleet.scrape import Card, Scrape, context_limit

log = logging.getLogger(__name__)


class ReplicaStatus(msgspec.Struct, kw_only=True):
    """A row of /admin/status. What the replica does not report is None."""

    name: str
    pool: str
    state: str
    usable: bool
    reason: str | None
    models: list[str]
    inflight: int
    resident_sessions: int
    running: float | None
    waiting: float | None
    kv_usage: float | None
    kv_tokens: int | None
    max_model_len: int | None
    cache_hit_rate: float | None


@dataclass(slots=True, eq=False)
class Member:
    backend: Backend
    replica: Replica
    health: Health = field(default_factory=Health)
    progress: Liveness = field(default_factory=Liveness)
    cards: list[Card] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)  # models that list its pool, and its own name for each
    page: Scrape = field(default_factory=Scrape)  # empty while /metrics is missing
    kv_tokens: int | None = None
    idle_scrapes: int = 0  # in a row that showed no work
    idle_server_scrapes: int = 0  # the same of all ranks together
    leaving: bool = False  # no longer listed; removed once its requests end
    _announced: tuple[str, str | None] = ("starting", None)

    @property
    def serving(self) -> bool:
        return self.replica.usable and not self.replica.draining

    @property
    def state(self) -> str:
        return "draining" if self.replica.draining else self.health.state

    @property
    def models(self) -> list[str]:
        return [card["id"] for card in self.cards]

    def join(self, pool: str, names: dict[str, str]) -> None:
        self.replica.join(pool)
        if names != self.names:
            self.names = names
            self._describe()

    def offered(self) -> list[Card]:
        """Its cards, under every name by which callers can reach them."""
        cards = {card["id"]: card for card in self.cards}
        names = {name: name for name in cards} | self.names
        return [cards[own] | {"id": name} for name, own in names.items() if own in cards]

    def listed(self, cards: list[Card]) -> None:
        self.cards = cards
        self._describe()

    def scraped(self, page: Scrape, now: float, server: Scrape | None = None) -> None:
        if page.has_load and self.page.has_load and page.progress != self.page.progress:
            self.progress.advance(now)
            self.progress.generated = now
        self.idle_scrapes = self.idle_scrapes + 1 if page.idle else 0
        self.idle_server_scrapes = self.idle_server_scrapes + 1 if (server or page).idle else 0
        self.page = page
        if page.kv_tokens:
            self.kv_tokens = int(page.kv_tokens)
            self.replica.host_tokens, self.replica.reload_s, _ = host_tier(page)
            self._describe()

    def announce(self) -> None:
        """Log each change of state once."""
        state, reason = self.state, self.health.reason
        if (state, reason) == self._announced:
            return
        self._announced = (state, reason)
        if state == "up":
            log.info("replica %s is up, serving %r", self.replica.name, self.models)
        elif state == "draining":
            log.info("replica %s is draining", self.replica.name)
        else:
            log.warning("replica %s is %s: %s", self.replica.name, state, reason)

    def status(self, resident_sessions: int) -> ReplicaStatus:
        page = self.page
        return ReplicaStatus(
            name=self.replica.name,
            pool=self.replica.pool,
            state=self.state,
            usable=self.serving,
            reason=self.health.reason,
            models=self.models,
            resident_sessions=resident_sessions,
            inflight=len(self.replica.requests),
            running=page.running,
            waiting=page.waiting,
            kv_usage=page.kv_usage,
            kv_tokens=self.kv_tokens,
            max_model_len=context_limit(self.cards),
            cache_hit_rate=min(page.cached_tokens / page.asked_tokens, 1.0) if page.asked_tokens else None,
        )

    def _describe(self) -> None:
        prefix_caching = self.page.cache_config.get("enable_prefix_caching") != "False"
        models = [card["id"] for card in self.offered()]
        self.replica.update(models, self.kv_tokens, context_limit(self.cards), prefix_caching)
