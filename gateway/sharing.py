"""What gateways tell each other: their requests in flight, what tenants have spent, and where Responses are."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct, msgpack

from gateway.access.access import Access, Spending
from gateway.access.budgets import Account
from gateway.core.dispatcher import Dispatcher
from gateway.core.peers import FULL_INTERVAL, REPORT_INTERVAL, Report
from gateway.loop_clock import LoopClock
from gateway.proxy.stored import Holder, StoredResponses

if TYPE_CHECKING:
    from gateway.fleet.link import RedisLink

# A message that changes shape takes a new topic, which older gateways in a rollout ignore.
LOAD = "load.1"
SPENDING = "spending.1"
STANDING = "standing.1"
STORED = "stored.2"
ALONE_INTERVAL = 0.05  # with nobody listening, reports only need to make this gateway known


class Standing(Struct):
    """One gateway's totals for tenants with `max_inflight` or a budget."""

    gateway: str
    inflight: dict[str, int]
    spent: list[tuple[Account, int]]  # the counts that have changed


class Sharing:
    def __init__(
        self, link: "RedisLink", dispatcher: Dispatcher, access: Access, stored: StoredResponses, clock: LoopClock
    ) -> None:
        self._link, self._dispatcher, self._access, self._clock = link, dispatcher, access, clock
        reports, spendings = msgpack.Decoder(Report), msgpack.Decoder(Spending)
        link.on(LOAD, lambda payload: dispatcher.peers.hear(reports.decode(payload), clock.now()))
        link.on(SPENDING, lambda payload: access.hear(spendings.decode(payload), monotonic()))
        standings = msgpack.Decoder(Standing)
        link.on(STANDING, lambda payload: self._hear_standing(standings.decode(payload)))
        access.budgets.on_spent = self._tell_standing  # the tenant's next request may already be on its way to another
        self._told_inflight: dict[str, int] = {}
        self._told_at = 0.0
        places = msgpack.Decoder(tuple[str, Holder])
        link.on(STORED, lambda payload: stored.remember(*places.decode(payload)))
        stored.on_stored = lambda response_id, holder: link.send(STORED, msgpack.encode((response_id, holder)))

    async def run(self) -> None:
        link, dispatcher = self._link, self._dispatcher
        while True:
            if link.up and (report := dispatcher.report(self._clock.now())):
                link.send(LOAD, msgpack.encode(report))
            if spending := self._access.report():
                link.send(SPENDING, msgpack.encode(spending))
            self._tell_standing()
            await asyncio.sleep(REPORT_INTERVAL if len(dispatcher.peers) else ALONE_INTERVAL)

    def _tell_standing(self) -> None:
        budgets, inflight, now = self._access.budgets, dict(self._access.inflight.own), monotonic()
        news = budgets.untold or inflight != self._told_inflight
        if self._link.up and (news or (inflight and now - self._told_at >= FULL_INTERVAL)):
            self._link.send(STANDING, msgpack.encode(Standing(budgets.gateway, inflight, list(budgets.untold.items()))))
            budgets.untold, self._told_inflight, self._told_at = {}, inflight, now

    def _hear_standing(self, standing: Standing) -> None:
        self._access.inflight.hear(standing.gateway, standing.inflight, monotonic())
        self._access.budgets.merge(standing.spent)
