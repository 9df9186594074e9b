"""Sorts requests by route, and acts on the dispatcher's decisions."""

import asyncio
from collections import deque
from dataclasses import dataclass

from gateway.access.access import ANYONE, presented_key
from gateway.core.request import Refusal, Request
from gateway.proxy import answers, cors, headers
from gateway.proxy.admission import admit
from gateway.proxy.attempt import send_or_refuse
from gateway.proxy.exchange import Downstream, Exchange, ProxyParts, Trigger
from gateway.proxy.limits import Rejected
from gateway.proxy.reader import HttpRequest
from gateway.proxy.routes import MODELS, find_route

ADMIN_BODY_BYTES = 1 << 20
DRAINING = Refusal("draining", "The gateway is shutting down.")


@dataclass
class Proxy(ProxyParts):
    def __post_init__(self) -> None:
        self.held_bytes = 0
        self.draining = self.lingering = False
        self._decided: deque[Request] = deque()
        self._dispatching = False
        self._ticks: set[float] = set()  # the periods of those that are set
        self.fleet.abandon = self._abandon

    def screen(self, http: HttpRequest) -> None:
        """Judge a request by its head, and raise Rejected to spare its body."""
        http.route = route = find_route(http.path)
        http.max_body_bytes = self.limits.max_body_bytes if route else ADMIN_BODY_BYTES
        if route is None:
            return
        header = http.header
        if self.limits.cors_origins:
            http.cors = cors.grant(self.limits.cors_origins, header)
            if cors.is_preflight(http.method, http.cors):  # it has no key, and no use for a body
                http.max_body_bytes = 0
                return
        caller = self.access.identify(presented_key(header.get(b"authorization"), header.get(b"x-api-key")))
        if isinstance(caller, Refusal):
            raise Rejected.of(caller)
        http.tenant = caller
        if http.method != route.method:
            raise Rejected(405, "bad_method", f"This route takes only {route.method.decode()}.")
        if self.draining and not self.lingering:
            raise Rejected.of(DRAINING)

    def serve(self, client: Downstream, http: HttpRequest) -> None:
        """Answer a request that has a route or a refusal."""
        route = http.route
        if route and route is not MODELS and http.method == route.method:
            client.exchange = exchange = Exchange(self, client, http, route)
            admit(exchange)
            return
        own = headers.own(headers.request_id(http.header.get(b"x-request-id")))
        if http.refusal:
            if http.refusal.status not in (429, 503):
                self.telemetry.trend.note("invalid", http.refusal.reason, tenant=(http.tenant or ANYONE).name)
            client.respond(*answers.error(route, http.refusal, own))
        elif route and http.method != route.method:
            client.respond(200, own + cors.preflight(route.method, http.header), b"")
        else:
            client.respond(*answers.models(http, self.fleet.models(), self.dispatcher.steering.aliases, own))

    def dispatch(self, decided: list[Request]) -> None:
        """Act on the dispatcher's decisions. Acting may bring more, which join the line instead of recursing."""
        self._decided += decided
        if not self._dispatching:
            self._dispatching = True
            try:
                while self._decided:
                    if exchange := self.exchanges.get(self._decided.popleft()):
                        send_or_refuse(exchange)
            finally:
                self._dispatching = False
        if self.dispatcher.queued and (period := self.dispatcher.tick_s) not in self._ticks:
            self._ticks.add(period)
            asyncio.get_running_loop().call_later(period, self._tick, period)

    def _tick(self, period: float) -> None:
        self._ticks.remove(period)
        self.dispatch(self.dispatcher.tick(self.fleet.clock.now()))

    def _abandon(self, request: Request, reason: str) -> None:
        """The fleet has given up on its replica."""
        exchange = self.exchanges.get(request)
        if exchange and exchange.attempt and exchange.can(Trigger.FAIL):
            exchange.attempt.on_broken(reason)
