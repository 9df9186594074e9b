"""One replica as the gateway sees it: its own requests, other gateways', and what a scrape adds."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from gateway.core.job import Job
from gateway.core.prefix import PrefixIndex
from gateway.core.timeline import Timeline

ASSUMED_CACHE = 500_000  # tokens, for a replica that does not report its KV size
SCRAPE_LIFE = 10.0  # seconds after which a scrape says nothing


class Load(NamedTuple):
    """An engine's own gauges."""

    running: float
    waiting: float
    kv_usage: float | None = None  # 0 to 1


class Replica:
    def __init__(self, name: str) -> None:
        self.name = name
        self.models: frozenset[str] = frozenset()
        self.kv_tokens: int | None = None
        self.max_model_len: int | None = None
        self.usable = True
        self.draining = False
        self.eased = -inf  # when it came back into rotation
        self.jobs: dict[Job, None] = {}  # this gateway's, in flight
        self.timeline = Timeline()
        self.prefixes = PrefixIndex(ASSUMED_CACHE)
        self.load: Load | None = None  # the last scrape
        self.waiting = self.running = 0.0  # that scrape, corrected by what was sent and has ended since
        self.stranger_tokens = self.strangers_waiting = 0.0
        self._scraped_at = -inf
        self._most_known = 0  # requests known to be there at once since the last scrape
        self._unexplained = 0
        self._sharers: dict[int, tuple[int, int]] = {}  # a cached prefix's last hash: (requests on it, its tokens)
        self._shared_tokens = 0

    def update(
        self, models: Iterable[str], kv_tokens: int | None, max_model_len: int | None, prefix_caching: bool = True
    ) -> None:
        self.models, self.kv_tokens, self.max_model_len = frozenset(models), kv_tokens, max_model_len
        self.prefixes.capacity = (kv_tokens or ASSUMED_CACHE) if prefix_caching else 0

    def forget(self) -> None:
        """The engine has restarted: its cache is empty."""
        self.prefixes.clear()
        self._drop_scrape()

    @property
    def inflight(self) -> int:
        """Requests on it, whoever sent them."""
        return len(self.timeline) + self.timeline.strangers

    @property
    def kv_used(self) -> float:
        """KV tokens in use, with a prefix that several requests share counted once."""
        return self.timeline.context - self._shared_tokens + self.stranger_tokens

    def uncached(self, job: Job) -> int:
        """Tokens of this prompt that it would have to compute. The last one always is."""
        cached = int(self.prefixes.match(job.blocks) * job.block_tokens)
        return max(job.prompt_tokens - cached, 1)

    def take(self, job: Job, now: float) -> None:
        matched = self.prefixes.match(job.blocks)
        job.shared = job.blocks[matched - 1] if matched else None
        if job.shared is not None:
            count, tokens = self._sharers.get(job.shared) or (0, max(job.prompt_tokens - job.new_tokens, 0))
            self._sharers[job.shared] = (count + 1, tokens)
            self._shared_tokens += tokens if count else 0
        self.prefixes.add(job.blocks, job.block_tokens)
        self.timeline.send(job, now)
        self._most_known = max(self._most_known, len(self.timeline))
        if self.waiting:
            self.waiting += 1
        else:
            self.running += 1

    def release(self, job: Job, now: float, output_tokens: int | None) -> None:
        if job.shared is not None:
            count, tokens = self._sharers.pop(job.shared)
            if count > 1:
                self._sharers[job.shared] = (count - 1, tokens)
                self._shared_tokens -= tokens
        self.timeline.end(job, now, output_tokens)
        if self.waiting >= 1:
            self.waiting -= 1
        else:
            self.running = max(self.running - 1, 0.0)

    def scraped(self, load: Load, now: float) -> None:
        timeline = self.timeline
        self.load, self._scraped_at = load, now
        self.waiting, self.running = load.waiting, load.running
        # A gauge lags a step behind and counts choices, so only a surplus that two scrapes agree on is strangers'.
        extra_choices = timeline.sequences - len(timeline)
        surplus = max(round(load.running + load.waiting) - self._most_known - extra_choices, 0)
        timeline.strangers = min(surplus, self._unexplained)
        self._unexplained, self._most_known = surplus, len(timeline)
        self.stranger_tokens = self.strangers_waiting = 0.0
        if timeline.strangers:
            self.strangers_waiting = min(max(load.waiting - len(timeline.starting), 0.0), timeline.strangers)
            self.stranger_tokens = max((load.kv_usage or 0.0) * (self.kv_tokens or 0) - self.kv_used, 0.0)
        else:
            timeline.stretch = 1.0
        timeline.changes += 1

    def expire_scrape(self, now: float) -> None:
        if self.load and now - self._scraped_at > SCRAPE_LIFE:
            self._drop_scrape()

    def _drop_scrape(self) -> None:
        self.load, self.waiting, self.running = None, 0.0, float(len(self.timeline))
        self.stranger_tokens = self.strangers_waiting = 0.0
        self._unexplained = self.timeline.strangers = 0
        self.timeline.stretch = 1.0
