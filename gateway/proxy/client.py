"""A client's connection: one request is answered at a time, and written straight to the socket."""

import asyncio
from http import HTTPStatus
from time import monotonic
from typing import Any, cast

from gateway.proxy.admin_protocol import AdminProtocol
from gateway.proxy.ending import end
from gateway.proxy.exchange import Exchange
from gateway.proxy.limits import Rejected
from gateway.proxy.proxy import Proxy
from gateway.proxy.reader import HttpRequest, RequestReader

SLOWEST_UPLOAD = 64 << 10  # each such part of a body earns its sender another second
_STATUS_LINES = {each.value: b"HTTP/1.1 %d %b\r\n" % (each.value, each.phrase.encode()) for each in HTTPStatus}


class Client(asyncio.Protocol):
    def __init__(self, proxy: Proxy, clients: "set[Client]", **from_uvicorn: Any) -> None:
        self.request: HttpRequest | None = None  # the one being answered
        self.exchange: Exchange | None = None
        self.paused = False  # the client reads more slowly than we write
        self._proxy, self._clients, self._from_uvicorn = proxy, clients, from_uvicorn
        self._reader = RequestReader(proxy)
        self._admin: AdminProtocol | None = None
        self._chunked = True
        self._since = monotonic()  # when the present wait for the client began
        self._backlog = 0

    @property
    def busy(self) -> bool:
        """Whether closing now would lose a request or part of a response."""
        return bool(self.exchange or self.paused or (self._reader.current and self._reader.current.route))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._clients.add(self)

    def data_received(self, data: bytes) -> None:
        reader = self._reader
        if reader.current is None and not (reader.stopped or self.paused):
            self._since = monotonic()
        reader.feed(data)
        self._serve_next()

    def connection_lost(self, exc: Exception | None) -> None:
        self._clients.discard(self)
        self._reader.close()
        self._cancel("client_left")
        if self._admin:
            self._admin.connection_lost(exc)
        if self.request:
            self.request.release()
        self.request = self.exchange = self._admin = None

    def pause_writing(self) -> None:
        self.paused, self._since, self._backlog = True, monotonic(), self.transport.get_write_buffer_size()
        if self.exchange and self.exchange.attempt:
            self.exchange.attempt.set_paused(True)

    def resume_writing(self) -> None:
        self.paused, self._since = False, monotonic()
        if self.exchange and self.exchange.attempt:
            self.exchange.attempt.set_paused(False)
        else:
            asyncio.get_running_loop().call_soon(self._serve_next)

    def respond(self, status: int, headers: bytes, body: bytes) -> None:
        """Send a whole response."""
        assert self.request
        head = self._head(status, b"%bcontent-length: %d\r\n" % (headers, len(body)))
        self._send(head if self.request.method == b"HEAD" else head + body)
        self._done()

    def start(self, status: int, headers: bytes) -> None:
        assert self.request
        self._chunked = self.request.http11
        self._send(self._head(status, headers + b"transfer-encoding: chunked\r\n" * self._chunked))

    def write(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)

    def finish(self) -> None:
        if self._chunked:
            self._send(b"0\r\n\r\n")
        self._done()

    def close(self) -> None:
        if not self.transport.is_closing():
            self.transport.close()

    def check(self, now: float) -> None:
        """Apply the time limits."""
        if self.paused:
            self._check_progress(now)
        elif self.exchange and self.exchange.attempt:
            self.exchange.attempt.check(now)
        elif self.request is None:
            self._check_sending()

    def _cancel(self, reason: str) -> None:
        if self.exchange and self.exchange.attempt:
            self.exchange.attempt.cancel(reason)
        elif self.exchange:
            end(self.exchange, "cancelled", reason)

    def _check_progress(self, now: float) -> None:
        backlog = self.transport.get_write_buffer_size()
        if backlog < self._backlog:
            self._since = now
        self._backlog = backlog
        if self._proxy.fleet.clock.since(self._since) > self._proxy.limits.send_timeout:
            self._cancel("slow_client")
            self.transport.abort()

    def _check_sending(self) -> None:
        limits, reader, waited = self._proxy.limits, self._reader, self._proxy.fleet.clock.since(self._since)
        if reader.current is None:
            if waited > (limits.receive_timeout if reader.stopped else limits.idle_timeout):
                self.transport.abort()
        elif waited > limits.receive_timeout + reader.current.size / SLOWEST_UPLOAD:
            message = f"Timeout: the request was not sent within {limits.receive_timeout:g} s."
            reader.reject(Rejected(408, "request_timeout", message))
            self._serve_next()

    def _serve_next(self) -> None:
        reader = self._reader
        if self.request or self.paused or self.transport.is_closing():
            return
        if reader.ready:
            self.request = request = reader.ready.popleft()
            if request.route or request.refusal:
                self._proxy.serve(self, request)
            else:
                self._serve_admin(request)
        elif reader.expects_continue:
            reader.expects_continue = False
            self._send(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _serve_admin(self, request: HttpRequest) -> None:
        if self._admin is None:
            self._admin = AdminProtocol(**self._from_uvicorn)
            self._admin.on_answered = self._done
            self._admin.connection_made(self.transport)
        request.keep_alive &= not self._proxy.draining
        self._admin.answer(request)

    def _head(self, status: int, headers: bytes) -> bytes:
        assert self.request
        if self._proxy.draining:
            self.request.keep_alive = False
        line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d \r\n" % status
        return (
            line + headers + self.request.cors + (b"\r\n" if self.request.keep_alive else b"connection: close\r\n\r\n")
        )

    def _send(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def _done(self) -> None:
        request, reader = self.request, self._reader
        assert request
        request.release()
        self.request, self.exchange, self._since = None, None, monotonic()
        if request.keep_alive:
            if reader.ready or reader.expects_continue:
                asyncio.get_running_loop().call_soon(self._serve_next)
        elif not request.refusal:
            self.close()
        # Closing on an unread body would reset the connection, and the client might never see the answer.
        # TLS has no half-close, so there the client closes first, or `receive_timeout` does.
        elif not self.transport.is_closing() and self.transport.can_write_eof():
            self.transport.write_eof()
