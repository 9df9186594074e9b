"""Replicas that hold our requests and do nothing, which /health does not show.

One is frozen when nothing has advanced for the stall timeout, and it reports no work or fails /health_generate.
A long prefill and a long response that is not streamed are work, and pass both tests.
"""

import asyncio
from collections.abc import Callable, Collection
from math import inf
from time import monotonic

from gateway.background import Background
from gateway.core.request import Request
from gateway.fleet.member import Member
from gateway.fleet.probe import Prober, ProbeResult
from gateway.fleet.trial import trial

FRESH = 0.4  # progress as recent as this spares a pass over thousands of streams
RESCUE_AFTER = 2.0  # of quiet on a replica that is down; one that shuts down gracefully keeps advancing
RECHECK = 1.0
MOST_PATIENCE = 5.0


class Stalls:
    def __init__(
        self,
        timeout: float,
        changed: Callable[[], None],
        background: Background,
        abandon: Callable[[Request, str], None],
    ) -> None:
        self.timeout = timeout
        self._changed, self._background, self._abandon = changed, background, abandon
        self._since = background.clock.since
        self._examining: dict[Member, asyncio.Task[None]] = {}

    def check(self, member: Member, prober: Prober, others: Collection[Member], now: float) -> None:
        stalled = self._since(_stalled_since(member, now))
        if stalled > RESCUE_AFTER and member.health.state == "down":
            for request in _rescuable(member, others):
                self._abandon(request, "replica_dead")
        if stalled > self.timeout:
            self._begin(member, prober)

    def stream_stalled(self, member: Member, prober: Prober, now: float) -> None:
        """That stream is gone by the next check, but it was held for the whole timeout."""
        _stalled_since(member, now)
        member.progress.stream_stalled = now
        if self._since(member.progress.advanced) > self.timeout - FRESH:
            self._begin(member, prober)

    def forget(self, member: Member) -> None:
        if examination := self._examining.pop(member, None):
            examination.cancel()

    def _begin(self, member: Member, prober: Prober) -> None:
        if member not in self._examining or self._examining[member].done():
            self._examining[member] = self._background.start("stall", lambda: self._examine(member, prober))

    async def _examine(self, member: Member, prober: Prober) -> None:
        advanced = member.progress.advanced
        patience = min(max(self.timeout / 4, 1.0), MOST_PATIENCE)
        if member.health.state == "frozen":  # this examination has been restarted
            await self._await_thaw(member, prober, patience)
            return
        evidence = await self._evidence(member, prober, patience)
        _stalled_since(member, monotonic())
        if not evidence or member.progress.advanced > advanced:
            await asyncio.sleep(RECHECK)
            return
        member.health.froze(f"nothing advanced for {self.timeout:g} s and {evidence}")
        self._changed()
        for request in _held(member):
            if not request.progress.events:
                self._abandon(request, "replica_frozen")
        await self._await_thaw(member, prober, patience)

    async def _evidence(self, member: Member, prober: Prober, patience: float) -> str | None:
        anywhere = any(request.progress.any_rank for request in _held(member))
        if (member.idle_server_scrapes if anywhere else member.idle_scrapes) >= 2:
            return "it reports no work"
        answer = await _health_generate(member, prober, patience)
        if answer.failed:
            return f"/health_generate failed ({answer})"
        # An engine that froze at work shows its last gauges for ever, and older ones have no /health_generate.
        progress = member.progress
        long_ago = progress.advanced < progress.stream_stalled and self._since(progress.stream_stalled) > self.timeout
        if answer.status != 200 and long_ago:
            return "a stream stalled before that"
        return None

    async def _await_thaw(self, member: Member, prober: Prober, patience: float) -> None:
        while member.health.state == "frozen":
            answer = await _health_generate(member, prober, patience)
            if not answer.failed:  # a client's request that was sent on trial would wait a whole stall timeout
                answer = await trial(member.backend, member.models[0], prober, patience + 1)
            if answer.failed:
                await asyncio.sleep(RECHECK)
                continue
            if answer.status != 200:  # it takes none of the trials, so only real requests can tell
                await asyncio.sleep(self.timeout)
            member.health.thawed()
            member.progress.advance(monotonic())
            self._changed()


def _held(member: Member) -> list[Request]:
    """The requests that wait on the engine. One whose client has stopped reading waits on the client."""
    return [request for request in member.replica.requests if not request.weightless and not request.progress.paused]


def _stalled_since(member: Member, now: float) -> float:
    progress = member.progress
    if not member.replica.requests:
        progress.hold(None)
        return inf
    if now - progress.advanced < FRESH:
        return inf
    held = _held(member)
    progress.advance(max((request.progress.last_event for request in held if request.progress.events), default=0.0))
    progress.hold(held[0].placement.sent if held else None)
    return progress.stalled_since


def _rescuable(member: Member, others: Collection[Member]) -> list[Request]:
    elsewhere = {model for other in others if other.serving for model in other.replica.models}
    return [
        r for r in member.replica.requests if not r.progress.events and not r.placement.pinned and r.model in elsewhere
    ]


async def _health_generate(member: Member, prober: Prober, patience: float) -> ProbeResult:
    return await prober.ask(member.backend, f"/health_generate?timeout_s={patience:g}", patience + 1)
