"""One server at one URL: its health probe, model list and scrape, applied to the replicas that it holds."""

import asyncio
from collections.abc import Callable
from math import inf
from time import monotonic

from gateway.background import pause
from gateway.core.dispatcher import Dispatcher
from gateway.core.gauges import Load
from gateway.fleet.backend import Source
from gateway.fleet.member import Member
from gateway.fleet.probe import Prober, ProbeResult
from gateway.fleet.ranks import OLDEST, read_release
from gateway.fleet.scrape import Card, Scrape, read_models, read_page
from gateway.loop_clock import LoopClock

PROBE_INTERVAL = 0.5
PROBE_TIMEOUT = 10.0
LISTING_INTERVAL = 5.0
SCRAPE_INTERVAL = 0.5
SCRAPE_TIMEOUT = 3.0
NO_METRICS_INTERVAL = 3.0
OVERDUE = 1.0


class Server:
    def __init__(self, source: Source, dispatcher: Dispatcher, clock: LoopClock, changed: Callable[[], None]) -> None:
        self.source = source
        self.members: list[Member] = []
        self.cards: list[Card] = []
        self.engines: list[int] = []  # the data-parallel ranks on its /metrics
        self.release = OLDEST  # asked only where ranks are replicas
        self.looked_at = False  # its first probe has ended, or is overdue
        self.answering = False
        self.prober = Prober(clock)
        self._dispatcher, self._clock = dispatcher, clock
        self._changed = changed
        self._listed_at = self._heard_at = -inf
        self._asked_at = inf  # of the probe under way
        self._wake = asyncio.Event()

    async def watch(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._keep_probing())
                tasks.create_task(self._keep_scraping())
        finally:
            self.prober.hang_up()

    def adopt(self, member: Member) -> None:
        self.members.append(member)
        member.listed(self.cards)
        if self.answering:
            member.health.answered(monotonic())

    def probe_now(self) -> None:
        """On a new connection: an old one can outlive the listening socket."""
        self.prober.hang_up()
        self._wake.set()

    def check_silence(self) -> None:
        if self._clock.since(max(self._asked_at, self._last_heard)) > OVERDUE:
            self.looked_at = True
            for member in self.members:
                member.health.overdue()

    async def list_models(self, timeout: float = PROBE_TIMEOUT) -> ProbeResult:
        """A failed listing keeps the last one."""
        answer = await self.prober.ask(self.source.backend, "/v1/models", timeout)
        if answer.status == 200 and (cards := read_models(answer.body)):
            before = {card["id"] for card in self.cards}
            self.cards, self._listed_at = cards, monotonic()
            for member in self.members:
                member.listed(cards)
            if before != {card["id"] for card in cards}:
                self._changed()
        return answer

    async def _keep_probing(self) -> None:
        while True:
            self._wake.clear()
            self._asked_at = monotonic()
            await self._probe()
            self._asked_at = inf
            if not self.looked_at:
                self.looked_at = True
                self._changed()
            await pause(PROBE_INTERVAL, unless=self._wake)

    async def _probe(self) -> None:
        # SGLang's /health generates a token and takes a second.
        costly_health = bool(self.cards) and self.cards[0].get("owned_by") == "sglang"
        path = "/v1/models" if costly_health else "/health"
        answer = await self.prober.ask(self.source.backend, path, PROBE_TIMEOUT)
        if answer.failed:
            self._unreachable(f"{path}: {answer}", answer.inconclusive)
            return
        self._heard_at = monotonic()
        if not self.answering or self._heard_at - self._listed_at > LISTING_INTERVAL:
            listing = await self.list_models()
            if not self.cards:
                self._unreachable(_why_no_models(listing), inconclusive=False)
                return
            if self.source.ranks != 1:
                version = await self.prober.ask(self.source.backend, "/version", SCRAPE_TIMEOUT)
                self.release = self.release if version.failed else read_release(version.body)
        self.answering = True
        before = [member.health.state for member in self.members]
        for member in self.members:
            member.health.answered(monotonic())
        if before != [member.health.state for member in self.members]:
            self._changed()

    def _unreachable(self, reason: str, inconclusive: bool) -> None:
        if inconclusive and self.answering and self._last_heard > self._asked_at:
            return
        for member in self.members:
            member.health.unreachable(reason, inconclusive=inconclusive)
            if self.answering and not inconclusive:
                member.replica.forget()
        was_answering, self.answering = self.answering, False
        if was_answering:
            self._changed()

    @property
    def _last_heard(self) -> float:
        return max([self._heard_at, *(member.progress.advanced for member in self.members)])

    async def _keep_scraping(self) -> None:
        path = "/metrics"
        while True:
            answer = await self.prober.ask(self.source.backend, path, SCRAPE_TIMEOUT)
            if answer.status in (307, 308) and path == "/metrics":  # some releases mount it as a folder
                path = "/metrics/"
                continue
            if answer.status:
                self._heard_at = monotonic()
            self._scraped(read_page(answer.body) if answer.status == 200 else Scrape())
            await asyncio.sleep(NO_METRICS_INTERVAL if answer.status in (404, 405, 501) else SCRAPE_INTERVAL)

    def _scraped(self, page: Scrape) -> None:
        now = self._clock.now()
        if len(page.ranks) > len(self.engines):
            self.engines = sorted(page.ranks)
            self._changed()
        for member in self.members:
            own = page if member.backend.rank is None else page.ranks.get(member.backend.rank, Scrape())
            member.scraped(own, now, page)
            if own.has_load:
                self._dispatcher.scraped(member.replica, Load(own.running or 0, own.waiting or 0, own.kv_usage), now)


def _why_no_models(listing: ProbeResult) -> str:
    if listing.status in (401, 403):
        return f"/v1/models: {listing}; give the replica's key with --backend-api-key"
    if listing.status == 200:
        return "/v1/models lists no model"
    return f"/v1/models: {listing}; is this the root of an OpenAI-compatible server?"
