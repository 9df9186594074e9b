"""Which pool a request goes to: its home by the model's weights, and the next when home would fail it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf

from gateway.core.names import DEFAULT_POOL, Aliases, ModelSpec, ranked
from gateway.core.policy import Context
from gateway.core.pool import Pool
from gateway.core.providers import Provider, Providers
from gateway.core.request import Refusal, Request

FAMILIES = 16_384  # subagents whose main session is remembered
GAIN, DEVIATIONS = 1 / 16, 4.0  # of the estimate of a pool's latency, which is TCP's of a round trip
UNKNOWN_LEAD = 0.5  # of a limit, left for a pool that has not been tried
MARGIN = 0.05  # of a limit, for the dispatcher's tick and the way back to the client
LEAST_STAY = 0.1  # of a limit, for which home may hold a request however slow the next pool is

NO_POOL = Refusal("no_pool", "This model has only external pools, and none may take this request.", 0, 400, False)
PROVIDER_BUSY = Refusal("provider_busy", "This model's external pool is full, rate-limited or failing.")
_PLAIN = ModelSpec()


@dataclass(slots=True)
class FirstTokenTimes:
    mean: float
    deviation: float

    def add(self, seconds: float) -> None:
        self.deviation += GAIN * (abs(seconds - self.mean) - self.deviation)
        self.mean += GAIN * (seconds - self.mean)


class Steering:
    def __init__(self, context: Context, find: Callable[[str, str], Pool | None]) -> None:
        self.providers = Providers()
        self.leaving: dict[Request, float] = {}  # those that wait and could overflow, with the time to do so
        self.blind_until = -inf  # answers are heard late until then
        self._context, self._find = context, find
        self._mains: OrderedDict[str, str] = OrderedDict()
        # By pool, and whether to the end or the first token.
        self._latencies: dict[tuple[str, bool], FirstTokenTimes] = {}
        self.configure()

    def configure(self) -> None:
        self.aliases = Aliases(self._context.settings.models)
        self.providers.configure(self._context.settings.pools)

    def splits(self, model: str) -> bool:
        return sum(map(bool, self._spec(model).pools.values())) > 1

    def is_external(self, pool: str) -> bool:
        pools = self._context.settings.pools
        return pool in pools and pools[pool].external

    def start(self, request: Request, now: float, holder: str | None) -> None:
        """`holder` is the pool of the replica that it is pinned to."""
        placement, spec = request.placement, self._spec(request.model)
        if placement.pinned:
            provider = self.providers.by_name.get(placement.pinned)
            home = provider.pool if provider else holder or DEFAULT_POOL
        elif spec.pools:
            pools = self._ranked(request, spec)
            placement.assigned = (pools or [*spec.pools])[0]
            home = next((pool for pool in pools if self._is_up(pool, request, now)), placement.assigned)
        else:
            others = (pool for pool in self._context.settings.pools if pool not in spec.overflow)
            home = next((pool for pool in others if self._find(pool, request.model)), DEFAULT_POOL)
        placement.pool = placement.home = home
        if spec.overflow and not placement.pinned:
            placement.overflow = tuple(pool for pool in spec.overflow if pool != home and self._takes(pool, request))

    def way_out(self, request: Request, now: float, *, down: bool) -> Provider | Pool | None:
        """Where it could go at once. The other weighted pools only stand in for one that is `down`."""
        placement, spec = request.placement, self._spec(request.model)
        listed = placement.pool in spec.pools or placement.pool in spec.overflow  # a reload may have changed that
        if (
            listed
            and self.is_external(placement.pool)
            and (provider := self.providers.pick(placement.pool, request, now))
        ):
            return provider
        if placement.pinned or placement.stays:
            return None
        weighted = self._ranked(request, spec) if down else []
        for name in (*weighted, *filter(spec.overflow.__contains__, placement.overflow)):
            if self.is_external(name):
                if provider := self.providers.pick(name, request, now):
                    return provider
            elif name != placement.pool and (pool := self._find(name, request.model)):
                untried = [replica for replica in pool.serving(request.model) if replica.name not in placement.tried]
                if untried and (name in weighted or (pool.with_room(untried, now) and not pool.late)):
                    return pool
        return None

    def refusal(self, request: Request, now: float) -> Refusal | None:
        """For one whose pool is external, and has not taken it."""
        pool = request.placement.pool
        if not self.is_external(pool):
            return None
        if not self._takes(pool, request):
            return NO_POOL
        opens = min((provider.closed_until for provider in self.providers.of(pool)), default=now)
        return PROVIDER_BUSY._replace(retry_after=max(opens - now, 1.0))

    def watch(self, request: Request) -> None:
        """It waits, and may do so for as long as the next pool would still be in time."""
        slo, pool = request.slo.at(request.prompt_tokens), request.placement.overflow[0]
        stay = min(self._stay(slo.ttft, (pool, False)), self._stay(slo.e2e, (pool, True)))
        self.leaving[request] = request.arrived + stay

    def due(self, now: float) -> Iterator[Request]:
        """The newest first, since they can still be good. Where one has had to stay, so do those like it."""
        stuck = set()
        for request, leave_at in reversed(list(self.leaving.items())):
            placement = request.placement
            if now >= leave_at or placement.hold.late or placement.hold.session or not placement.considered:
                kind = request.model, placement.overflow, placement.bounced
                if kind not in stuck and request in self.leaving:
                    yield request
                    if request in self.leaving:
                        stuck.add(kind)

    def answered(self, request: Request, now: float, *, whole: bool) -> None:
        key, seconds = (request.placement.pool, whole), now - request.placement.sent
        if now > self.blind_until:
            self._latencies.setdefault(key, FirstTokenTimes(seconds, seconds / DEVIATIONS)).add(seconds)

    def _stay(self, limit: float | None, key: tuple[str, bool]) -> float:
        latency = self._latencies.get(key)
        if not limit or (latency and latency.mean > limit):  # it would be late there too, so it keeps its chance here
            return inf
        lead = latency.mean + DEVIATIONS * latency.deviation + MARGIN * limit if latency else UNKNOWN_LEAD * limit
        return max(limit - lead, LEAST_STAY * limit)

    def _spec(self, model: str) -> ModelSpec:
        return self._context.settings.models.get(model, _PLAIN)

    def _ranked(self, request: Request, spec: ModelSpec) -> list[str]:
        return [pool for pool in ranked(spec.pools, self._family(request)) if self._takes(pool, request)]

    def _family(self, request: Request) -> str:
        """The main session, however deep a subagent is below it."""
        if not (request.session and request.parent):
            return request.session or str(self._context.random.random())
        main = self._mains[request.session] = self._mains.get(request.parent, request.parent)
        self._mains.move_to_end(request.session)
        if len(self._mains) > FAMILIES:
            self._mains.popitem(last=False)
        return main

    def _takes(self, pool: str, request: Request) -> bool:
        return not self.is_external(pool) or request.api in self._context.settings.pools[pool].apis

    def _is_up(self, name: str, request: Request, now: float) -> bool:
        if self.is_external(name):
            return bool(self.providers.pick(name, request, now))
        pool = self._find(name, request.model)
        return bool(pool and pool.serving(request.model))
