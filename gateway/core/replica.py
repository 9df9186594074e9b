"""One replica as the gateway sees it: its own requests, other gateways', and what a scrape adds."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from math import inf

from gateway.core.gauges import Gauges
from gateway.core.names import DEFAULT_POOL
from gateway.core.prefix import PrefixIndex
from gateway.core.request import Request

CACHE_SHARE = 0.9  # of the KV cache that holds prompts; outputs take the rest
ASSUMED_CACHE = 500_000  # tokens, for a replica that does not report its KV size


class Replica:
    """A policy may rely on `url`, `inflight`, `waiting`, `kv_usage` and `cached_tokens`."""

    def __init__(self, name: str, on_models: Callable[[], None]) -> None:
        self.name = name
        self.pool = DEFAULT_POOL
        self.models: frozenset[str] = frozenset()  # what it serves, and the models that its pool stands for
        self.kv_tokens: int | None = None
        self.host_tokens = 0  # of the host's cache tier, which copies the GPU's too; set before `update`
        self.reload_s = 0.0  # to load one token from it
        self.max_model_len: int | None = None
        self.usable = True
        self.draining = False
        self.eased = -inf  # when it came back into rotation
        self.requests: dict[Request, None] = {}  # this gateway's, in flight
        self.carried: dict[Request, int] = {}  # every gateway's that give it work, with the blocks each found cached
        self.sequences = 0  # their choices
        self.pending = 0  # their uncached tokens that are not prefilled yet
        self.shared_tokens = 0  # of their prompts, those that lie in another's KV
        self.prefixes = PrefixIndex(ASSUMED_CACHE)
        self.gauges = Gauges()
        self._on_models = on_models
        self._promised: dict[Request, int] = {}  # not prefilled yet: where its blocks begin that are only expected
        self._sharers: dict[int, tuple[int, int]] = {}  # a cached prefix's last hash: (requests on it, its tokens)

    @property
    def url(self) -> str:
        return self.name

    @property
    def inflight(self) -> int:
        """Requests on it, whoever sent them."""
        return len(self.carried) + self.gauges.bypassing

    @property
    def waiting(self) -> int:
        """Requests in the engine's own queue."""
        return round(self.gauges.waiting)

    @property
    def kv_usage(self) -> float:
        """The share of its KV cache in use at the last scrape; 0 if it does not say."""
        return self.gauges.load.kv_usage or 0.0 if self.gauges.load else 0.0

    def cached_tokens(self, request: Request) -> int:
        """Tokens of this prompt that it probably holds."""
        tokens = int(self.prefixes.match(request.blocks) * request.block_tokens)
        return tokens if tokens < request.prompt_tokens else request.prompt_tokens

    def uncached(self, request: Request) -> int:
        """The last token is always computed."""
        return request.prompt_tokens - self.cached_tokens(request) or 1

    def update(
        self, models: Iterable[str], kv_tokens: int | None, max_model_len: int | None, prefix_caching: bool = True
    ) -> None:
        before = self.models
        self.models, self.kv_tokens, self.max_model_len = frozenset(models), kv_tokens, max_model_len
        room = max(kv_tokens or ASSUMED_CACHE, self.host_tokens)
        self.prefixes.capacity = CACHE_SHARE * room if prefix_caching else 0
        if self.models != before:
            self._on_models()

    def join(self, pool: str) -> None:
        if pool != self.pool:
            self.pool = pool
            self._on_models()

    def forget(self) -> None:
        """The engine has restarted: its cache is empty."""
        self.prefixes.clear()
        self.gauges.drop(len(self.carried))

    def take(self, request: Request) -> None:
        new_tokens = request.placement.new_tokens
        matched = self.carried[request] = self._promised[request] = self.prefixes.match(request.blocks)
        if matched:
            edge = request.blocks[matched - 1]
            count, tokens = self._sharers.get(edge) or (0, max(request.prompt_tokens - new_tokens, 0))
            self._sharers[edge] = (count + 1, tokens)
            self.shared_tokens += tokens if count else 0
        self.prefixes.add(request.blocks, request.block_tokens)
        self.pending += new_tokens
        self.sequences += request.choices
        self.gauges.sent(self.sequences)

    def prefilled(self, request: Request) -> None:
        if self._promised.pop(request, None) is not None:
            self.pending -= request.placement.new_tokens

    def still_pending(self, request: Request) -> None:
        """It was taken for prefilled too soon."""
        self._promised[request] = self.carried[request]
        self.pending += request.placement.new_tokens

    def release(self, request: Request, *, whole: bool) -> None:
        if matched := self.carried.pop(request):
            edge = request.blocks[matched - 1]
            count, tokens = self._sharers.pop(edge)
            if count > 1:
                self._sharers[edge] = (count - 1, tokens)
                self.shared_tokens -= tokens
        if not whole and request in self._promised:
            self._roll_back(request)
        self.prefilled(request)
        self.sequences -= request.choices
        self.gauges.ended()

    def _roll_back(self, request: Request) -> None:
        """It never filled its blocks. Those that others here have too are now theirs to fill."""
        blocks = request.blocks
        start = kept = self._promised[request]
        for other in self.carried:
            theirs, most = other.blocks, min(len(blocks), len(other.blocks))
            if start < most and theirs[start] == blocks[start]:
                kept = max(kept, bisect_left(range(most), True, start, key=lambda at: theirs[at] != blocks[at]))
                if other in self._promised:
                    self._promised[other] = min(self._promised[other], start)
        self.prefixes.discard(blocks[kept:])
