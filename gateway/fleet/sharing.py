"""What gateways tell each other: their requests in flight, and what tenants have spent."""

import asyncio
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import msgpack

from gateway.access.access import Access, Spending
from gateway.core.dispatcher import Dispatcher
from gateway.core.peers import REPORT_INTERVAL, Report

if TYPE_CHECKING:
    from gateway.fleet.link import RedisLink

# A message that changes shape takes a new topic, which older gateways in a rollout ignore.
LOAD = "load.1"
SPENDING = "spending.1"
ALONE_INTERVAL = 0.25  # with nobody listening, reports only need to make this gateway known


async def share(link: "RedisLink", dispatcher: Dispatcher, access: Access) -> None:
    reports, spendings = msgpack.Decoder(Report), msgpack.Decoder(Spending)
    link.on(LOAD, lambda payload: dispatcher.hear(reports.decode(payload), monotonic()))
    link.on(SPENDING, lambda payload: access.hear(spendings.decode(payload), monotonic()))
    while True:
        # While Redis is away nothing is collected, so the first report afterwards has every prompt's prefix.
        if link.up and (report := dispatcher.report(monotonic())):
            link.send(LOAD, msgpack.encode(report))
        if spending := access.report():
            link.send(SPENDING, msgpack.encode(spending))
        await asyncio.sleep(REPORT_INTERVAL if len(dispatcher.peers) else ALONE_INTERVAL)
