"""The data path's front door: it accepts connections, sorts requests by route, and keeps time for all of them."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from starlette.types import ASGIApp

from gateway.access.access import Access, presented_key
from gateway.core.dispatcher import TICK, Dispatcher
from gateway.core.prefix import PrefixHasher
from gateway.core.request import Refusal, Request
from gateway.proxy import answers, asgi, headers
from gateway.proxy.client import Client
from gateway.proxy.exchange import Exchange
from gateway.proxy.limits import Limits, Rejected
from gateway.proxy.request import HttpRequest
from gateway.proxy.routes import MODELS, OPENAI, find_route
from gateway.proxy.stored import StoredResponses
from gateway.proxy.upstream import ConnectionPool

if TYPE_CHECKING:
    from gateway.fleet.fleet import Fleet
    from gateway.telemetry.recorder import Telemetry

SWEEP = 0.25  # one timer for all time limits costs less than one for each request
BACKLOG = 4096
ADMIN_BODY_BYTES = 1 << 20
LAST_WRITES = 1.0  # seconds that clients get to read their last bytes at shutdown
DRAINING = Refusal("draining", "The gateway is shutting down.")


class Proxy:
    def __init__(
        self,
        dispatcher: Dispatcher,
        fleet: Fleet,
        access: Access,
        telemetry: Telemetry,
        limits: Limits,
        hasher: PrefixHasher | None = None,
    ) -> None:
        self.dispatcher, self.fleet, self.access, self.telemetry = dispatcher, fleet, access, telemetry
        self.limits = limits
        self.hasher = hasher or PrefixHasher()
        self.pool = ConnectionPool()
        self.stored = StoredResponses()
        self.clients: set[Client] = set()
        self.exchanges: dict[Request, Exchange] = {}
        fleet.abandon = lambda job, reason: self.exchanges[job].abandon(reason) if job in self.exchanges else None
        self.held_bytes = 0
        self.draining = False
        self._loop = asyncio.get_running_loop()
        self._decided: deque[Request] = deque()
        self._dispatching = self._ticking = False
        self._swept = monotonic()
        self._admin_tasks: set[asyncio.Task[None]] = set()

    async def listen(self, host: str, port: int, app: ASGIApp) -> int:
        """Serve, with `app` for every route that is not inference. Returns the port."""
        self._app = app
        self._server = await self._loop.create_server(lambda: Client(self), host, port, backlog=BACKLOG)
        self._sweep()
        return int(self._server.sockets[0].getsockname()[1])

    def screen(self, request: HttpRequest) -> None:
        request.route = route = find_route(request.path)
        request.max_body_bytes = self.limits.max_body_bytes if route else ADMIN_BODY_BYTES
        if route is None:
            return
        header = request.header
        caller = self.access.identify(presented_key(header.get(b"authorization"), header.get(b"x-api-key")))
        if isinstance(caller, Refusal):
            raise Rejected.of(caller)
        request.tenant = caller
        if request.method != route.method:
            raise Rejected(405, "bad_method", f"This route takes only {route.method.decode()}.")
        if self.draining:
            raise Rejected.of(DRAINING)

    def serve(self, client: Client, request: HttpRequest) -> None:
        route = request.route
        if route and route is not MODELS and request.method == route.method:
            client.exchange = Exchange(self, client, request, route)
            client.exchange.begin()
        elif route or request.refusal:
            own = headers.own(headers.request_id(request.header.get(b"x-request-id")))
            if request.refusal:
                answers.refuse(client, route.dialect if route else OPENAI, request.refusal, own)
            else:
                answers.list_models(client, request, self.fleet.models(), own)
        else:
            task = self._loop.create_task(asgi.answer(self._app, client, request))
            self._admin_tasks.add(task)
            task.add_done_callback(self._admin_tasks.discard)

    def dispatch(self, decided: list[Request]) -> None:
        """Act on the dispatcher's decisions. Acting may bring more, which join the line instead of recursing."""
        self._decided += decided
        if not self._dispatching:
            self._dispatching = True
            try:
                while self._decided:
                    if exchange := self.exchanges.get(self._decided.popleft()):
                        exchange.decided()
            finally:
                self._dispatching = False
        if not self._ticking and self.dispatcher.queued:
            self._ticking = True
            self._loop.call_later(TICK, self._tick)

    async def drain(self, grace: float) -> None:
        """Refuse new work, give the rest `grace` seconds, end what is left with an error, and close."""
        self.draining = True
        await _until(lambda: not any(client.busy for client in self.clients), grace)
        self._server.close()
        for client in list(self.clients):
            if client.exchange:
                client.exchange.fail(DRAINING)
            client.transport.close()
        await _until(lambda: not self.clients, LAST_WRITES)
        for client in list(self.clients):
            client.transport.abort()
        self._sweeper.cancel()
        self.pool.expire(float("inf"))

    def _tick(self) -> None:
        self._ticking = False
        self.dispatch(self.dispatcher.tick(monotonic()))

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(SWEEP, self._sweep)
        now = monotonic()
        self.pool.expire(now)
        # If this process was held up, what looks like silence may be waiting unread. So judge by an earlier time.
        read_up_to, self._swept = min(now, self._swept + SWEEP), now
        for client in list(self.clients):
            client.check(read_up_to)


async def _until(condition: Callable[[], bool], timeout: float) -> None:
    deadline = monotonic() + timeout
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.05)
