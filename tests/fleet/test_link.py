import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from gateway.fleet.link import RedisLink
from gateway.fleet.redis_locator import RedisClients


class LosesACancellation:
    """As redis-py does before Python 3.12, if one comes just as its `wait_for` ends."""

    def __init__(self, link):
        self.link, self.publishing, self.subscribed = link, asyncio.Event(), False

    @asynccontextmanager
    async def pubsub(self):
        yield self

    async def subscribe(self, channel):
        pass

    async def get_message(self, timeout):
        if not self.subscribed:
            self.subscribed = True
            return {"type": "subscribe"}
        self.link.send("topic", b"")
        await self.publishing.wait()
        raise ConnectionError("the master has died")

    async def publish(self, channel, message):
        self.publishing.set()
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()


@pytest.mark.timeout(20)
async def test_link_ends_a_broken_conversation_though_a_cancellation_is_lost():
    link = RedisLink("redis://127.0.0.1:1")
    client = LosesACancellation(link)
    link._clients = RedisClients(client, client)
    with pytest.raises(ConnectionError, match="has died"):
        await link._converse()
