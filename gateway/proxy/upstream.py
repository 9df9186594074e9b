"""Connections to replicas. A response is handed on from the socket's own callback, so a token wakes no task."""

from __future__ import annotations

import asyncio
from functools import lru_cache
from time import monotonic
from typing import Protocol, cast

import httptools

from gateway.fleet.backend import Backend
from gateway.loop_clock import LoopClock
from gateway.open_files import SHORTAGES
from gateway.proxy.headers import Header, lines
from gateway.proxy.outline import Buffer
from gateway.proxy.splice import Splice

IDLE_SECONDS = 4.0  # vLLM closes an idle connection after 5 s


class Listener(Protocol):
    """Hears of one response. `on_end` or `on_broken` comes last, unless the listener hangs up first."""

    def on_head(self, status: int, headers: list[Header]) -> None: ...
    def on_data(self, data: bytes) -> None: ...
    def on_end(self) -> None: ...
    def on_broken(self, reason: str) -> None: ...


class Upstream(asyncio.Protocol):
    def __init__(self, pool: ConnectionPool, backend: Backend) -> None:
        self.backend = backend
        self.splice: Splice | None = None  # a listener may set it in `on_data`; it lasts until it declines a read
        self.idle_since = 0.0
        self.transport: asyncio.Transport | None = None
        self._pool = pool
        self._listener: Listener | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._pieces: list[bytes] = []
        self.on_body = self._pieces.append  # the parser's callback, with no Python frame
        self._parser = httptools.HttpResponseParser(self)
        self._headers: list[Header] = []
        self._status = 0  # of a head that the listener has yet to hear of
        self._answered = self._complete = self._reusable = self._ends_at_close = False

    def send(self, listener: Listener, message: list[Buffer], connect_timeout: float) -> None:
        self._listener, self._answered = listener, False
        if not self.transport:
            self._connecting = asyncio.create_task(self._connect(message, connect_timeout))
        elif self._pool.batched:
            self._loop.call_soon(self._write, message)
        else:
            self._write(message)

    def drop(self, listener: Listener) -> None:
        """Stop its response, unless that has ended. Closing the connection is what makes the engine abort."""
        if self._listener is listener:
            self.hang_up()

    def hang_up(self) -> None:
        self._listener = self.splice = None
        if self._connecting:
            self._connecting.cancel()
        if self.transport:
            self.transport.abort()

    async def _connect(self, message: list[Buffer], timeout: float) -> None:
        backend = self.backend
        self._loop = loop = asyncio.get_running_loop()
        try:
            async with self._pool.clock.timeout(timeout):
                await loop.create_connection(lambda: self, backend.host, backend.port, **backend.tls_options)
        except OSError as error:
            self._connecting = None
            self._break("out_of_sockets" if error.errno in SHORTAGES else "connect_failed")
        else:
            self._connecting = None
            self._write(message)

    def _write(self, message: list[Buffer]) -> None:
        if self.transport and not self.transport.is_closing():
            self.transport.writelines(message)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.splice and self.splice.relay(data):
            return
        listener, garbled, self.splice = self._listener, False, None
        if listener is None:
            self.hang_up()
            return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            garbled = True
        if self._status:
            status, self._status = self._status, 0
            listener.on_head(status, self._headers)
        if self._pieces and self._listener:
            body, last = b"".join(self._pieces), self._pieces[-1]
            self._pieces.clear()
            listener.on_data(body)
            if self.splice and not data.endswith(b"%x\r\n%b\r\n" % (len(last), last)):
                self.splice = None  # the parser must be between two chunks not to miss one
        if self._complete and self._listener:
            self._release(reusable=self._reusable and not garbled)
            listener.on_end()
        elif garbled:
            self._break("bad_response")

    def connection_lost(self, exc: Exception | None) -> None:
        listener, self.transport = self._listener, None
        del self._parser  # it refers back to this connection
        if listener and self._answered and self._ends_at_close and exc is None:
            self._listener = None
            listener.on_end()
        elif listener:
            self._break("stale_connection" if self.idle_since and not self._answered else "connection_lost")

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response to one request")
        self._headers, self._ends_at_close = [], True

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._headers.append((name, value))
        if name in (b"content-length", b"transfer-encoding"):
            self._ends_at_close = False

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self._status, self._answered = status, True

    def on_message_complete(self) -> None:
        self._complete, self._reusable = self._answered, self._parser.should_keep_alive()

    def _release(self, *, reusable: bool) -> None:
        self._listener, self.splice, self._complete = None, None, False
        # A replica may answer before it has read the whole request.
        if reusable and self.transport and not self.transport.get_write_buffer_size():
            self.transport.resume_reading()
            self._pool.keep(self)
        else:
            self.hang_up()

    def _break(self, reason: str) -> None:
        listener = self._listener
        self.hang_up()
        if listener:
            listener.on_broken(reason)


class ConnectionPool:
    """Idle connections, the most recently used first. Those of a departed replica expire like any other."""

    def __init__(self, clock: LoopClock | None = None, *, batched: bool = False) -> None:
        """If `batched`, the requests of one turn of the loop are written together at its end, which saves wake-ups."""
        self.clock, self.batched = clock or LoopClock(), batched
        self._idle: dict[Backend, list[Upstream]] = {}

    def take(self, backend: Backend, *, fresh: bool) -> Upstream:
        idle = None if fresh else self._idle.get(backend)
        while idle:
            upstream = idle.pop()
            if upstream.transport and not upstream.transport.is_closing():
                return upstream
        return Upstream(self, backend)

    def keep(self, upstream: Upstream) -> None:
        upstream.idle_since = monotonic()
        self._idle.setdefault(upstream.backend, []).append(upstream)

    def expire(self, now: float) -> None:
        for backend, idle in list(self._idle.items()):
            while idle and now - idle[0].idle_since > IDLE_SECONDS:
                idle.pop(0).hang_up()
            if not idle:
                del self._idle[backend]


def request_head(backend: Backend, method: bytes, target: bytes, headers: bytes, length: int) -> bytes:
    base_path, own = _fixed_parts(backend)
    return b"%b %b%b HTTP/1.1\r\n%b%bcontent-length: %d\r\n\r\n" % (method, base_path, target, own, headers, length)


@lru_cache(maxsize=4096)
def _fixed_parts(backend: Backend) -> tuple[bytes, bytes]:
    return backend.base_path.encode(), lines(
        [(name.encode(), value.encode()) for name, value in backend.headers.items()]
    )
