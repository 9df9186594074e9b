"""Connections that are opened shortly before they are needed, so that a burst of requests only has to be written."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakSet

from gateway.fleet.backend import Backend
from gateway.proxy.upstream import ConnectionPool, Upstream

CONNECT_TIMEOUT_S = 30.0


class Connections(ConnectionPool):
    def __init__(self) -> None:
        super().__init__()
        self.opening: dict[asyncio.Task[None], Backend] = {}
        self._unused: WeakSet[Upstream] = WeakSet()

    def take(self, backend: Backend, *, fresh: bool) -> Upstream:
        upstream = super().take(backend, fresh=fresh)
        if upstream in self._unused:
            self._unused.remove(upstream)
            upstream.idle_since = 0.0  # it has not gone stale, so if it is cut, that is the server's failure
        return upstream

    def expect(self, requests: Iterable[Backend]) -> None:
        opening = Counter(self.opening.values())
        for backend, wanted in Counter(requests).items():
            for _ in range(wanted - opening[backend] - len(self._idle.get(backend, ()))):
                task = asyncio.create_task(self._open(backend))
                self.opening[task] = backend
                task.add_done_callback(self.opening.pop)

    async def _open(self, backend: Backend) -> None:
        upstream, name = Upstream(self, backend), backend.server_name if backend.tls else None
        with suppress(OSError):  # the request will try for itself, and record why it could not
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                await asyncio.get_running_loop().create_connection(
                    lambda: upstream, backend.host, backend.port, ssl=backend.tls, server_hostname=name
                )
            self._unused.add(upstream)
            self.keep(upstream)
