"""One replica as the gateway sees it: its own requests, other gateways', and what a scrape adds."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from gateway.core.gauges import Gauges, Load
from gateway.core.job import Job
from gateway.core.prefix import PrefixIndex
from gateway.core.timeline import Timeline

if TYPE_CHECKING:
    from gateway.core.outlook import Outlook

CACHE_SHARE = 0.9  # of the KV cache that holds prompts; outputs take the rest
ASSUMED_CACHE = 500_000  # tokens, for a replica that does not report its KV size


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
        self.gauges = Gauges(self.timeline)
        self.outlook: Outlook | None = None  # kept here for `slack`, so that it leaves with the replica
        self._sharers: dict[int, tuple[int, int]] = {}  # a cached prefix's last hash: (requests on it, its tokens)
        self._shared_tokens = 0

    def update(
        self, models: Iterable[str], kv_tokens: int | None, max_model_len: int | None, prefix_caching: bool = True
    ) -> None:
        self.models, self.kv_tokens, self.max_model_len = frozenset(models), kv_tokens, max_model_len
        self.prefixes.capacity = CACHE_SHARE * (kv_tokens or ASSUMED_CACHE) if prefix_caching else 0

    def forget(self) -> None:
        """The engine has restarted: its cache is empty."""
        self.prefixes.clear()
        self.gauges.drop()

    @property
    def load(self) -> Load | None:
        """The last scrape."""
        return self.gauges.load

    @property
    def inflight(self) -> int:
        """Requests on it, whoever sent them."""
        return self.timeline.requests + self.timeline.strangers

    @property
    def kv_used(self) -> float:
        """KV tokens in use, with a prefix that several requests share counted once."""
        state = self.gauges.state_tokens * self.timeline.sequences
        return self.timeline.context - self._shared_tokens + state + self.gauges.stranger_tokens

    def uncached(self, job: Job) -> int:
        """Tokens of this prompt that it would have to compute."""
        return _tokens_after(job, self.prefixes.match(job.blocks))

    def take(self, job: Job, now: float) -> None:
        matched = self.prefixes.match(job.blocks)
        if not job.remote:
            job.new_tokens = _tokens_after(job, matched)
        job.shared = job.blocks[matched - 1] if matched else None
        if job.shared is not None:
            count, tokens = self._sharers.get(job.shared) or (0, max(job.prompt_tokens - job.new_tokens, 0))
            self._sharers[job.shared] = (count + 1, tokens)
            self._shared_tokens += tokens if count else 0
        self.prefixes.add(job.blocks, job.block_tokens)
        self.timeline.send(job, now)
        self.gauges.sent()

    def release(self, job: Job, now: float, output_tokens: int | None) -> None:
        if job.shared is not None:
            count, tokens = self._sharers.pop(job.shared)
            if count > 1:
                self._sharers[job.shared] = (count - 1, tokens)
                self._shared_tokens -= tokens
        self.timeline.end(job, now, output_tokens)
        self.gauges.ended()

    def scraped(self, load: Load, now: float) -> None:
        self.timeline.advance(now)
        extra_kv = None
        if load.kv_usage is not None and self.kv_tokens:
            extra_kv = load.kv_usage * self.kv_tokens - (self.timeline.context - self._shared_tokens)
        self.gauges.read(load, extra_kv, now)


def _tokens_after(job: Job, cached_blocks: int) -> int:
    """The last token is always computed."""
    return max(job.prompt_tokens - int(cached_blocks * job.block_tokens), 1)
