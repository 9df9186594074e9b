"""What gateways tell each other: their requests in flight, what tenants have spent, and where Responses are."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import msgpack

from gateway.access.access import Access, Spending
from gateway.core.dispatcher import Dispatcher
from gateway.core.peers import REPORT_INTERVAL, Report
from gateway.proxy.stored import Holder, StoredResponses

if TYPE_CHECKING:
    from gateway.fleet.link import RedisLink

# A message that changes shape takes a new topic, which older gateways in a rollout ignore.
LOAD = "load.1"
SPENDING = "spending.1"
STORED = "stored.1"
ALONE_INTERVAL = 0.05  # with nobody listening, reports only need to make this gateway known


class Sharing:
    def __init__(self, link: "RedisLink", dispatcher: Dispatcher, access: Access, stored: StoredResponses) -> None:
        self._link, self._dispatcher, self._access = link, dispatcher, access
        reports, spendings = msgpack.Decoder(Report), msgpack.Decoder(Spending)
        link.on(LOAD, lambda payload: dispatcher.peers.hear(reports.decode(payload), monotonic()))
        link.on(SPENDING, lambda payload: access.hear(spendings.decode(payload), monotonic()))
        places = msgpack.Decoder(tuple[str, Holder])
        link.on(STORED, lambda payload: stored.remember(*places.decode(payload)))
        stored.on_stored = lambda response_id, holder: link.send(STORED, msgpack.encode((response_id, holder)))

    async def run(self) -> None:
        link, dispatcher = self._link, self._dispatcher
        while True:
            if link.up and (report := dispatcher.report(monotonic())):
                link.send(LOAD, msgpack.encode(report))
            if spending := self._access.report():
                link.send(SPENDING, msgpack.encode(spending))
            await asyncio.sleep(REPORT_INTERVAL if len(dispatcher.peers) else ALONE_INTERVAL)
