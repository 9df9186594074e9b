"""Bytes from a client into requests, within the limits. No I/O."""

from collections import deque
from typing import Protocol

import httptools
from msgspec import Struct, field

from gateway.access.tenant import Tenant
from gateway.core.request import Refusal
from gateway.proxy.headers import Header, lines, retries
from gateway.proxy.limits import Limits, Rejected
from gateway.proxy.outline import Outline
from gateway.proxy.routes import Route
from gateway.proxy.vetting import Vetted

MOST_PIPELINED = 128


class Gate(Protocol):
    """What the readers of all connections share."""

    limits: Limits
    held_bytes: int

    def screen(self, http: "HttpRequest") -> None: ...


class HttpRequest(Struct, eq=False):
    gate: Gate
    method: bytes = b""
    target: bytes = b""
    path: bytes = b""
    headers: list[Header] = field(default_factory=list)
    header: dict[bytes, bytes] = field(default_factory=dict)  # by lower-case name
    body: bytearray = field(default_factory=bytearray)
    size: int = 0  # of the body, counted in the gate's `held_bytes` until `release`
    keep_alive: bool = False
    http11: bool = True
    retries: int = 0
    # Set by the gate.
    max_body_bytes: int = 0
    route: Route | None = None
    tenant: Tenant | None = None
    refusal: Refusal | None = None
    cors: bytes = b""  # header lines for its response
    # Set once a heavy body has been read.
    outline: Outline | None = None  # `body` is then its text
    vetted: Vetted | None = None

    def release(self) -> None:
        self.gate.held_bytes -= self.size
        self.size, self.body, self.outline = 0, bytearray(), None


class RequestReader:
    """Finished requests appear in `ready`. So does a rejected one, at once, and nothing after it is read."""

    def __init__(self, gate: Gate) -> None:
        self.ready: deque[HttpRequest] = deque()
        self.current: HttpRequest | None = None
        self.expects_continue = False
        self.stopped = False
        self._gate = gate
        self._parser = httptools.HttpRequestParser(self)
        self._headers: list[Header] | None = None  # None after the head, so that a trailer is dropped
        self._head_bytes = 0
        self._pending_bytes = 0  # read since the last progress; the parser buffers an unfinished header

    def feed(self, data: bytes) -> None:
        while data and not self.stopped:
            self._pending_bytes += len(data)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserCallbackError as error:
                if not isinstance(error.__context__, Rejected):
                    raise
                self.reject(error.__context__)
            except httptools.HttpParserError as error:
                self.reject(Rejected(400, "bad_http", f"The request is not valid HTTP/1.1: {error}."))
        if self._pending_bytes > self._gate.limits.max_header_bytes and not self.stopped:
            self.reject(self._head_too_large())

    def reject(self, rejected: Rejected) -> None:
        request = self.current or HttpRequest(self._gate)
        request.refusal, request.keep_alive = rejected.refusal, False
        request.release()
        self.ready.append(request)
        self.current, self.expects_continue, self.stopped = None, False, True

    def close(self) -> None:
        for request in filter(None, (*self.ready, self.current)):
            request.release()
        self.ready.clear()
        self.current, self.stopped = None, True
        del self._parser  # it refers back to this reader

    def on_message_begin(self) -> None:
        self.current = request = HttpRequest(self._gate)
        self._headers, self._head_bytes = request.headers, 0
        if len(self.ready) >= MOST_PIPELINED:
            raise Rejected(429, "pipeline_full", f"More than {MOST_PIPELINED} requests are waiting on this connection.")

    def on_url(self, part: bytes) -> None:
        assert self.current
        self.current.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if (headers := self._headers) is not None:
            headers.append((name.lower(), value.rstrip()))
            self._head_bytes += len(name) + len(value) + 4

    def on_headers_complete(self) -> None:
        request, parser = self.current, self._parser
        assert request
        self._headers, self._pending_bytes = None, 0
        request.method = parser.get_method()
        request.path = request.target.partition(b"?")[0]
        request.header = header = dict(request.headers)
        request.http11 = parser.get_http_version() == "1.1"
        request.keep_alive = request.http11 and parser.should_keep_alive()
        if (count := header.get(b"x-stainless-retry-count", b"0")) != b"0":
            request.retries = retries(count)
        self._gate.screen(request)
        if self._head_bytes + len(request.target) > self._gate.limits.max_header_bytes:
            raise self._head_too_large()
        if int(header.get(b"content-length", b"")[-20:] or 0) > request.max_body_bytes:
            raise _body_too_large(request)
        if b"expect" in header:
            self.expects_continue = request.http11 and header[b"expect"].lower() == b"100-continue"

    def on_body(self, data: bytes) -> None:
        request, gate = self.current, self._gate
        assert request
        self._pending_bytes = 0
        request.size += len(data)
        gate.held_bytes += len(data)
        if request.size > request.max_body_bytes:
            raise _body_too_large(request)
        if gate.held_bytes > gate.limits.max_held_bytes:
            raise _no_memory(request, gate.limits.max_held_bytes)
        request.body += data

    def on_message_complete(self) -> None:
        request = self.current
        assert request
        self.expects_continue = False
        if not self._parser.should_upgrade():
            self.ready.append(request)
            self.current, self.stopped, self._pending_bytes = None, not request.keep_alive, 0

    def _decline_upgrade(self) -> bytes:
        """The head again, without its offer. Java's client offers h2c, and the parser then skips the body."""
        request = self.current
        assert request
        if request.method == b"CONNECT":
            self.reject(Rejected(405, "bad_method", "CONNECT is not supported."))
        headers = lines([header for header in request.headers if header[0] != b"upgrade"])
        self._parser = httptools.HttpRequestParser(self)
        return b"%b %b HTTP/1.%d\r\n%b\r\n" % (request.method, request.target, request.http11, headers)

    def _head_too_large(self) -> Rejected:
        limit = self._gate.limits.max_header_bytes
        return Rejected(431, "headers_too_large", f"The request's headers are larger than the limit of {limit} bytes.")


def _no_memory(request: HttpRequest, limit: int) -> Rejected:
    if max(request.size, int(request.header.get(b"content-length", b"")[-20:] or 0)) <= limit:
        return Rejected(429, "held_bytes", f"The gateway holds its limit of {limit} bytes of request bodies.")
    message = f"This body alone is over the {limit} bytes that the gateway may hold, so a retry cannot help."
    return Rejected.of(Refusal("held_bytes", message, status=429, should_retry=False))


def _body_too_large(request: HttpRequest) -> Rejected:
    message = f"The request body is too large; the limit is {request.max_body_bytes} bytes."
    return Rejected(413, "body_too_large", message)
