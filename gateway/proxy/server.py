"""uvicorn with weir's protocol on every connection, one timer for all time limits, and the drain."""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import cast

import uvicorn
from starlette.types import ASGIApp

from gateway.config.reload import LiveConfig
from gateway.config.tls import server_context
from gateway.core.errors import InputError
from gateway.proxy.client import Client
from gateway.proxy.ending import fail
from gateway.proxy.proxy import DRAINING, Proxy

log = logging.getLogger(__name__)

SWEEP = 0.25  # one timer for all time limits costs less than one for each request
BACKLOG = 4096
LAST_WRITES = 1.0  # seconds that clients get to read their last bytes at shutdown


class HttpServer(uvicorn.Server):
    def __init__(self, proxy: Proxy, app: ASGIApp, live: LiveConfig, on_listening: Callable[[str], None]) -> None:
        """`app` answers every route that is not inference. `on_listening` is given the URL."""
        self.clients: set[Client] = set()
        self._proxy, self._live, self._on_listening = proxy, live, on_listening
        tls = server_context(live.config)
        config = uvicorn.Config(
            app,
            live.config.host,
            live.config.port,
            http=cast(type[asyncio.Protocol], partial(Client, proxy, self.clients)),
            ssl_context_factory=(lambda *_: tls) if tls else None,
            backlog=BACKLOG,
            workers=1,
            ws="none",
            lifespan="off",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
            log_level="critical",  # until it listens, since `startup` reports a failure in its own words
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        host, scheme = self.config.host, "https" if self.config.ssl else "http"
        try:
            await super().startup(sockets)
        except SystemExit as stopped:  # raised while uvicorn handles the OSError
            cause = getattr(stopped.__context__, "strerror", None) or stopped.__context__
            raise InputError(f"cannot listen on {host}:{self.config.port} ({cause}); change --host or --port") from None
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        self._sweep()
        host, port = f"[{host}]" if ":" in host else host, self.servers[0].sockets[0].getsockname()[1]
        self._on_listening(f"{scheme}://{host}:{port}")

    def handle_exit(self, sig: int, frame: object) -> None:
        """Unlike in uvicorn's own, a second signal of either kind stops it, and none is raised again at the end."""
        self.force_exit, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Refuse new work with the port still open, give the rest its grace period, and fail what is left.

        With `linger`, new work is served until there has been none for that long. Each answer closes its connection, so
        callers move to other gateways without an error.
        """
        grace, clients, self._proxy.draining = self._live.config.grace_period, self.clients, True
        log.info("draining: requests in flight have %g s to finish; signal again to stop now", grace)
        linger, busy_at = self._live.config.linger, monotonic()
        self._proxy.lingering = linger > 0

        def quiet() -> bool:
            nonlocal busy_at
            if any(client.busy for client in clients):
                busy_at = monotonic()
                return False
            return monotonic() - busy_at >= linger

        await self._until(lambda: self.force_exit or quiet(), grace)
        self._proxy.lingering = False
        for server in self.servers:
            server.close()
        for client in list(clients):
            if client.exchange:
                fail(client.exchange, DRAINING)
            client.close()
        await self._until(lambda: not clients, LAST_WRITES)
        for client in list(clients):
            client.transport.abort()
        self._sweeper.cancel()
        await self._proxy.helper.close()
        self._proxy.pool.expire(float("inf"))

    def _sweep(self) -> None:
        self._sweeper = asyncio.get_running_loop().call_later(SWEEP, self._sweep)
        now = monotonic()
        self._proxy.pool.expire(now)
        for client in list(self.clients):
            client.check(now)

    async def _until(self, condition: Callable[[], bool], timeout: float) -> None:
        began = monotonic()
        while not condition() and self._proxy.fleet.clock.since(began) < timeout:
            await asyncio.sleep(0.05)
