"""Makes budgets outlast a restart: in Redis, and in the state file when there is no Redis or it does not answer.

    weir:budgets.1:PERIOD     a sorted set: "GATEWAY TENANT" -> tokens

Every gateway holds all the counts and writes back those that are lacking, so an emptied Redis loses nothing while one
gateway lives. No request waits for any of this.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from gateway.access.budgets import Account, Budgets, Counts
from gateway.access.state_file import read_state, write_state
from gateway.background import Background

if TYPE_CHECKING:
    from gateway.fleet.link import RedisLink

SAVE_INTERVAL = 0.5
COMPARE_INTERVAL = 10.0  # between two readings of all counts, which make up for any lost report
REDIS_LIFE = 35 * 86400  # seconds from a period's last write

log = logging.getLogger(__name__)


class BudgetKeeper:
    def __init__(self, budgets: Budgets, path: Path, link: "RedisLink | None", background: Background) -> None:
        self._budgets, self._path, self._link, self._background = budgets, path, link, background
        self._needed = False
        self._compare_at = 0.0
        self._in_redis = True  # the last attempt worked
        self._connections = 0
        self._one_at_a_time = asyncio.Lock()

    def open(self) -> None:
        """Called once a tenant has a budget. Raises InputError if the file is of no use."""
        if not self._needed:
            self._budgets.merge(read_state(self._path).items())
            if not self._link:
                write_state(self._path, self._budgets.counts)
            self._needed = True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.save()  # so that the first request meets what was spent before
        self._background.start("budgets", self._keep_saving)
        try:
            yield
        finally:
            await self.save()

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_INTERVAL)
            await self.save()

    async def save(self) -> None:
        if not self._needed:
            return
        async with self._one_at_a_time:
            budgets, due = self._budgets, monotonic() >= self._compare_at
            fresh, budgets.unsaved = budgets.unsaved, {}
            compare_at = monotonic() + COMPARE_INTERVAL if due else self._compare_at
            self._compare_at = 0.0  # after a failure, all is compared next time
            with self._background.reporting("budgets"):
                await self._store(fresh, compare=due)
                self._compare_at = compare_at

    async def _store(self, fresh: Counts, compare: bool) -> None:
        if link := self._link:
            # A Redis that has been away may have come back empty.
            compare = compare or not (link.up and self._in_redis) or self._connections != link.connections
            self._connections = link.connections
            if await self._to_redis(link, fresh, compare):
                return
        if fresh or compare:
            await self._to_file()

    async def _to_redis(self, link: "RedisLink", counts: Counts, compare: bool) -> bool:
        try:
            if compare:
                counts = self._lacking_in(await self._from_redis(link))
            periods: dict[str, dict[str, int]] = {}
            for account, tokens in counts.items():
                periods.setdefault(_key(link, account.period), {})[f"{account.gateway} {account.tenant}"] = tokens
            for key, members in periods.items():
                client = await link.client()
                await client.zadd(key, members, gt=True)
                await client.expire(key, REDIS_LIFE)
            self._in_redis = True
        except link.ERRORS as error:
            if self._in_redis:
                log.warning("budgets are kept in %s until Redis takes them again (%s)", self._path, error)
            self._in_redis = False
        return self._in_redis

    async def _from_redis(self, link: "RedisLink") -> Counts:
        stored, client = {}, await link.client()
        for period in self._budgets.periods():
            async for member, tokens in client.zscan_iter(_key(link, period.name), count=1000):
                gateway, _, tenant = member.decode(errors="replace").partition(" ")
                stored[Account(period.name, tenant, gateway)] = int(tokens)
        return stored

    async def _to_file(self) -> None:
        """It is read first, so that one that has been damaged is left alone, and another gateway's counts stay."""
        if self._lacking_in(await asyncio.to_thread(read_state, self._path)):
            await asyncio.to_thread(write_state, self._path, dict(self._budgets.counts))

    def _lacking_in(self, stored: Counts) -> Counts:
        """Learn what is stored, and return what is not."""
        self._budgets.merge(stored.items())
        return {account: tokens for account, tokens in self._budgets.counts.items() if tokens > stored.get(account, 0)}


def _key(link: "RedisLink", period: str) -> str:
    return link.key(f"budgets.1:{period}")
