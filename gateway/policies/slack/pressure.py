"""How much a pool's replicas are wanted by requests that can still be good, and what that leaves for late ones."""

from math import exp, inf

MEMORY = 4.0  # seconds over which the use of the pool's time is averaged
MOMENT = 0.1  # seconds for which a held request marks the pool as contended
HEAVY_LOSS = 0.05  # the share lost at which any more work is taken to crowd out others
PRICE = 4.0  # requests crowded out by a request's worth of work then, since they leave misses behind them too
LOAD_MEMORY, LOAD_SPAN = 10.0, 3  # seconds, and E2E limits, over the longer of which the offered load is averaged
LASTING = 12  # times as long, over which a burst is told from an overload
EASY, STRAINED = 0.8, 1.0  # offered loads between which the pool goes from catching up to falling behind
FULL = 0.85  # the offered load that fills a replica, whose steps take the rest
FLOOD = 4  # times as many requests as another tenant has waiting
FLOW, EBB = 8.0, 1 / 3  # arrivals over which their pace is judged, and the share of the usual at which it has ebbed
LEAST_SPARE = 0.01  # of the pool's time, so that late requests always probe for room
GRACE = 4.0  # seconds of late work that each replica is trusted to clear while few are late, as after one burst
MANY_LATE = 0.08  # the share at which that trust is gone


class Backlog:
    """Requests that wait, and their seconds of a replica's time."""

    def __init__(self) -> None:
        self.requests, self.work = 0, 0.0
        self._tenants: dict[str | None, tuple[int, float]] = {}  # the same of each

    def before(self, work: float, tenant: str | None, *, waits: bool) -> float:
        """The most work that is served before a tenant's last request, as tenants take turns."""
        own = self._tenants.get(tenant, (0, 0.0))[1] - waits * work
        others = len(self._tenants) - (tenant in self._tenants)
        return min(own + others * (own + work), self.work - waits * work)

    def dwarfs(self, tenant: str | None) -> bool:
        """Whether other tenants have far more waiting, so that the pressure is their doing."""
        own, others = self._tenants.get(tenant, (0, 0.0))[0], len(self._tenants) - (tenant in self._tenants)
        return self.requests - own > FLOOD * others * max(own, 1)

    def add(self, sign: int, work: float, tenant: str | None) -> None:
        requests, own = self._tenants.pop(tenant, (0, 0.0))
        if requests + sign:
            self._tenants[tenant] = requests + sign, own + sign * work
        self.requests += sign
        self.work = self.work + sign * work if self.requests else 0.0


class Proportion:
    """Of recent requests: those of so many seconds, or so many if they come faster."""

    def __init__(self, seconds: float, requests: int, calm: int) -> None:
        self.value = 0.0
        self._seconds, self._keep, self._calm = seconds, 1 - 1 / requests, calm
        self._part = self._whole = 0.0

    def add(self, counts: bool) -> None:
        self._part, self._whole = self._part * self._keep + counts, self._whole * self._keep + 1
        self.value = self._part / (self._whole + self._calm)

    def age(self, seconds: float) -> None:
        keep = exp(-seconds / self._seconds)
        self._part, self._whole = self._part * keep, self._whole * keep
        self.value = self._part / (self._whole + self._calm)


class Offered:
    """Seconds of work that arrive in a second, averaged over a given memory."""

    def __init__(self) -> None:
        self.load = self.rate = 0.0
        self._work = self._requests = self._span = 0.0

    def add(self, work: float, requests: int, elapsed: float, memory: float, least_span: float) -> None:
        keep = exp(-elapsed / memory)
        self._work, self._requests = self._work * keep + work, self._requests * keep + requests
        self._span = self._span * keep + memory * (1 - keep)
        span = self._span if self._span > least_span else least_span
        self.load, self.rate = self._work / span, self._requests / span


class Pressure:
    """One priority's. Work is in seconds of one replica's time."""

    def __init__(self) -> None:
        self.held, self.late = Backlog(), Backlog()
        self.replicas = 1
        self.since = -inf  # when the present run of contention began
        self.contended = 0.0  # the share of recent time in which a request that could be good had to wait
        self.rate = 0.0  # requests a second that are sent in time
        self.strain = 0.0  # from 0 to 1, as the load offered outgrows the pool
        self._at = self._contended_until = self._cramped = -inf
        self._timely = self._served = 0.0  # shares of the pool's recent time
        # Losses come in runs, so they are followed closely. A few requests' worth of calm keeps one from counting much.
        self._lost, self._lateness = Proportion(10.0, 200, calm=10), Proportion(60.0, 600, calm=50)
        self._flow = 1.0  # the pace of the last few arrivals, as a share of the usual
        self._recent, self._lasting = Offered(), Offered()
        self._last_offered, self._memory = inf, LOAD_MEMORY

    @property
    def scarcity(self) -> float:
        """From 0, when no request that could have been good is lost or arrivals have stopped, to 1."""
        lost = self._lost.value
        return lost and min(lost / HEAVY_LOSS, 1.0) * min(self._flow / EBB, 1.0)

    @property
    def roomy(self) -> bool:
        """Whether the pool is well under its capacity, but for bursts."""
        return self._lasting.load < self.replicas * FULL * EASY

    def clears(self, seconds: float) -> float:
        """The late work that would be served within this time."""
        free = (1 - self.contended) * max(1 - self._timely, 0.0) + self._served
        load = min(self._recent.load, self._lasting.load) / self.replicas
        unused = FULL - load if self._at - self._cramped > LOAD_MEMORY else 0.0
        grace = min(GRACE, seconds) * (1 - self._lateness.value / MANY_LATE)
        return self.replicas * max(seconds * min(max(free, unused, LEAST_SPARE), 1.0), grace)

    def displaced(self, work: float) -> float:
        """Requests that this much late work is expected to crowd out. Under capacity, only those that wait now."""
        if not self._timely:
            return 0.0
        wanted = self.contended * (1.0 if self.held.requests else self.strain)
        return PRICE * self.scarcity * wanted * work * self.rate / (self._timely * self.replicas)

    def advance(self, now: float, replicas: int) -> None:
        if now <= self._at:
            return
        keep, free = exp((self._at - now) / MEMORY), exp(min(max(self._contended_until, self._at) - now, 0.0) / MEMORY)
        self.contended = self.contended * keep + free - keep
        self._timely, self._served, self.rate = self._timely * keep, self._served * keep, self.rate * keep
        self._lost.age(now - self._at)
        self._lateness.age(now - self._at)
        if self._recent.rate:
            self._flow *= exp((self._at - now) * self._recent.rate / FLOW)
        self._at, self.replicas = now, replicas
        if now - self._last_offered > MEMORY / LOAD_SPAN:
            self._weigh(0.0, 0)

    def offered(self, work: float, e2e: float) -> None:
        self._memory = max(LOAD_SPAN * e2e, LOAD_MEMORY)
        self._weigh(work, 1)
        self._flow = min(self._flow + 1 / FLOW, 1.0)

    def contend(self) -> None:
        if self._at > self._contended_until + MEMORY:
            self.since = self._at
        self._contended_until = self._at + MOMENT

    def cramp(self) -> None:
        """The cache, the slots or the pace held a request back, which the offered load does not show."""
        self._cramped = self._at

    def sent(self, work: float) -> None:
        self._lost.add(False)
        self._lateness.add(False)
        self._timely += work / self.replicas / MEMORY
        self.rate += 1 / MEMORY

    def went_late(self, *, lost: bool) -> None:
        """It is `lost` if an idle pool would have served it well."""
        self._lateness.add(True)
        if lost:
            self._lost.add(True)
            self.contend()

    def served_late(self, work: float) -> None:
        self._served += work / self.replicas / MEMORY

    def _weigh(self, work: float, requests: int) -> None:
        elapsed, self._last_offered = max(self._at - self._last_offered, 0.0), self._at
        self._recent.add(work, requests, elapsed, self._memory, self._memory / 2)
        self._lasting.add(work, requests, elapsed, LASTING * LOAD_MEMORY, self._memory / 2)
        excess = self._recent.load / self.replicas - EASY
        self.strain = min(excess / (STRAINED - EASY), 1.0) if excess > 0 else 0.0
