"""Small requests to one server, over kept connections.

Every server is asked four times a second on the loop that relays tokens, and httpx takes four times this much CPU.
"""

import asyncio
from typing import NamedTuple

import httptools

from gateway.fleet.backend import Backend
from gateway.loop_clock import LoopClock
from gateway.open_files import SHORTAGES

MAX_BODY = 32 << 20

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class ProbeResult(NamedTuple):
    status: int  # 0 if there was none
    body: bytes = b""
    error: str = ""
    inconclusive: bool = False  # the server may only be slow, or the gateway short of sockets

    @property
    def failed(self) -> bool:
        """A route that is absent or guarded is not a failure."""
        return not self.status or (self.status >= 500 and self.status != 501)

    def __str__(self) -> str:
        return self.error or f"status {self.status}"


class Prober:
    def __init__(self, clock: LoopClock | None = None) -> None:
        self._clock = clock or LoopClock()
        self._idle: list[Connection] = []

    async def ask(self, backend: Backend, path: str, timeout: float, json: bytes | None = None) -> ProbeResult:
        """GET `path`, or POST `json` to it. Never raises."""
        request, asked = _request(backend, path, json), self._clock.now()
        answer = await self._ask(backend, request, timeout)
        # After a long stall of the gateway's own the answer is stale, or the server has given up on the connection.
        return await self._ask(backend, request, timeout) if self._clock.woke_since(asked) else answer

    async def _ask(self, backend: Backend, request: bytes, timeout: float) -> ProbeResult:
        try:
            async with self._clock.timeout(timeout):
                if self._idle:
                    try:
                        return await self._exchange(self._idle.pop(), request)
                    except OSError:
                        pass  # the server may close an idle connection
                fresh = await asyncio.open_connection(backend.host, backend.port, **backend.tls_options)
                return await self._exchange(fresh, request)
        except TimeoutError:
            return ProbeResult(0, error=f"no answer in {timeout:g} s", inconclusive=True)
        except OSError as error:
            cause = error.strerror or str(error) or "connection lost"
            return ProbeResult(0, error=cause, inconclusive=error.errno in SHORTAGES)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return ProbeResult(0, error="the answer is not HTTP")

    def hang_up(self) -> None:
        while self._idle:
            self._idle.pop()[1].transport.abort()

    async def _exchange(self, connection: Connection, request: bytes) -> ProbeResult:
        reader, writer = connection
        response = _Response()
        try:
            if reader.at_eof() or writer.is_closing():
                raise ConnectionError("connection closed")
            writer.write(request)
            await response.read(reader)
        finally:
            if response.reusable:
                self._idle.append(connection)
            else:
                writer.transport.abort()
        return ProbeResult(response.status, bytes(response.body))


class _Response:
    def __init__(self) -> None:
        self.status = 0
        self.body = bytearray()
        self.whole = self.reusable = False
        self._parser = httptools.HttpResponseParser(self)

    async def read(self, reader: asyncio.StreamReader) -> None:
        size = 0
        while not self.whole and (data := await reader.read(1 << 18)):
            size += len(data)
            if size > MAX_BODY:
                raise OSError(f"the answer is over {MAX_BODY >> 20} MiB")
            self._parser.feed_data(data)
        del self._parser  # a cycle, which would hold the body until the next collection
        if not self.status:
            raise ConnectionError("connection closed")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.whole, self.reusable = True, self._parser.should_keep_alive()


def _request(backend: Backend, path: str, json: bytes | None) -> bytes:
    headers = backend.headers | {"user-agent": "weir-probe"}
    if json is not None:
        headers |= {"content-type": "application/json", "content-length": str(len(json))}
    lines = [f"{'GET' if json is None else 'POST'} {backend.base_path}{backend.route(path)} HTTP/1.1"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + (json or b"")
