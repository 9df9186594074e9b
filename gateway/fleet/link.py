"""The connection to Redis: messages between gateways, sent and received in the background.

Messages describe the present, so one that cannot be delivered is dropped and never sent late.
"""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Callable
from time import monotonic

from redis.asyncio import Redis, RedisCluster
from redis.asyncio.client import PubSub

from gateway.background import cancel
from gateway.fleet.redis_locator import ERRORS, RedisClients, RedisLocator
from gateway.loop_clock import LoopClock

log = logging.getLogger(__name__)

RECONNECT_PAUSE = 0.5
DEAF_AFTER = 3.0  # a gateway hears its own reports, so silence means a broken connection
MASTER_INTERVAL = 1.0
MAX_UNSENT = 4096


class RedisLink:
    ERRORS = ERRORS

    def __init__(self, url: str, prefix: str = "weir", clock: LoopClock | None = None) -> None:
        self._clock = clock or LoopClock()
        self._locator = RedisLocator(url)
        self._clients: RedisClients | None = None
        self._locating = asyncio.Lock()
        self.up = False
        self.connections = 0  # times that it has come up
        self._prefix = prefix
        # Channels ignore the database number, which people use to keep fleets apart.
        self._channel = self.key(f"gateways:{self._locator.db}")
        self._sender = secrets.token_hex(8).encode()
        self._listeners: dict[bytes, Callable[[bytes], None]] = {}
        self._unsent: deque[bytes] = deque(maxlen=MAX_UNSENT)
        self._more = asyncio.Event()
        self._complained = False

    def key(self, name: str) -> str:
        return f"{self._prefix}:{name}"

    async def client(self) -> Redis | RedisCluster:
        """For keys. Ask again for each piece of work, since a failover replaces it."""
        return (await self._locate()).keys

    def on(self, topic: str, listener: Callable[[bytes], None]) -> None:
        """Call `listener` with what other gateways send. It raises ValueError for a payload it cannot read."""
        self._listeners[topic.encode()] = listener

    def send(self, topic: str, payload: bytes) -> None:
        if self.up:
            self._unsent.append(b"%b %b %b" % (self._sender, topic.encode(), payload))
            self._more.set()

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._converse()
                except self.ERRORS as error:
                    self._lost(error)
                await asyncio.sleep(RECONNECT_PAUSE if self._complained else 0)
        finally:
            self.up = False
            await self._locator.close()

    async def _locate(self) -> RedisClients:
        async with self._locating:
            self._clients = self._clients or await self._locator.locate()
            return self._clients

    async def _converse(self) -> None:
        clients = await self._locate()
        async with clients.messages.pubsub() as subscription:
            await subscription.subscribe(self._channel)
            work = [self._listen(subscription), self._publish(clients.messages)]
            tasks = list(map(asyncio.create_task, work + ([self._follow_master(clients)] if clients.sentinel else [])))
            try:
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                await cancel(tasks)
                errors = [error for task in tasks if not task.cancelled() and (error := task.exception())]
            raise errors[0]

    async def _follow_master(self, clients: RedisClients) -> None:
        while not await self._locator.has_moved(clients):
            await asyncio.sleep(MASTER_INTERVAL)
        raise ConnectionError("Sentinel names another master")

    async def _publish(self, client: Redis) -> None:
        while True:
            await self._more.wait()
            self._more.clear()
            while self._unsent:
                await client.publish(self._channel, self._unsent.popleft())

    async def _listen(self, subscription: PubSub) -> None:
        heard = monotonic()
        while (left := DEAF_AFTER - self._clock.since(heard)) > 0:
            if not (message := await subscription.get_message(timeout=left)):
                continue
            heard = monotonic()
            if message["type"] == "subscribe":
                self.up, self._complained = True, False
                self.connections += 1
                log.info("sharing state through Redis")
            elif message["type"] == "message":
                self._deliver(message["data"])
        raise TimeoutError(f"nothing heard for {DEAF_AFTER:g} s")

    def _deliver(self, message: bytes) -> None:
        try:
            sender, topic, payload = message.split(b" ", 2)
            if sender != self._sender and topic in self._listeners:
                self._listeners[topic](payload)
        except ValueError as error:
            log.debug("ignored a message from Redis: %s", error)

    def _lost(self, error: BaseException) -> None:
        excused = self.up and self._clock.waking  # the client library's time limits count a stall of the gateway's
        self.up, self._clients = False, None
        if excused:
            return
        self._unsent.clear()
        if not self._complained:
            self._complained = True
            log.warning("Redis is unavailable (%s); going on from scraped load and this gateway's own counts", error)
