"""What a check found."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gateway.fleet.scrape import Scrape

Level = Literal["ok", "warn", "fail"]


class Finding(NamedTuple):
    level: Level
    check: str
    found: str
    change: str = ""  # every warning and failure has one


@dataclass
class Examined:
    """One server, and what the fleet's other servers are held against."""

    url: str
    models: list[str] = field(default_factory=list)
    listed: set[str] = field(default_factory=set)  # adapters too
    context: int | None = None
    page: Scrape = field(default_factory=Scrape)
    findings: list[Finding] = field(default_factory=list)

    @property
    def cache_dtype(self) -> str | None:
        return self.page.cache_config.get("cache_dtype")

    @property
    def kv_tokens(self) -> int | None:
        """Of the smallest data-parallel rank, since a request lives on one."""
        return min((int(rank.kv_tokens) for rank in self.page.ranks.values() if rank.kv_tokens), default=None)
