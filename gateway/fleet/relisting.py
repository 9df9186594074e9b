"""Listing the models again when a client names an unknown one, in case an adapter was just loaded."""

import asyncio
from collections.abc import Collection
from time import monotonic

from gateway.fleet.server import Server

GAP = 0.02  # between rounds, for each server, so that requests for unknown models cannot flood the fleet
LONGEST_WAIT = 0.5  # for the round to start, and again for its answers


class Relisting:
    def __init__(self, servers: Collection[Server]) -> None:
        self._servers = servers
        self._coming: asyncio.Task[None] | None = None
        self._not_before = 0.0

    def next_round(self) -> asyncio.Future[None]:
        """One that starts after this call. Callers share it."""
        if self._coming is None:
            self._coming = asyncio.create_task(self._round())
        return asyncio.shield(self._coming)

    async def _round(self) -> None:
        await asyncio.sleep(self._not_before - monotonic())
        self._coming = None
        self._not_before = monotonic() + min(GAP * len(self._servers), LONGEST_WAIT)
        await asyncio.gather(*(server.list_models(LONGEST_WAIT) for server in self._servers if server.answering))
