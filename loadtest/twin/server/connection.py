"""A small HTTP/1.1 server whose responses are written from callbacks, so that a token wakes no task."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus
from typing import cast

import httptools

MOST_REQUEST_BYTES = 128 << 20
_HEAD = b"HTTP/1.1 %d %b\r\ncontent-type: %b\r\n%b\r\n\r\n"

Handler = Callable[["Connection", str, str, bytes], None]  # with the method, the path and the body


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


class Connection(asyncio.Protocol):
    """One request at a time. The handler answers with `respond`, or `open_stream`, chunks and `close_stream`."""

    def __init__(self, handler: Handler) -> None:
        self.on_lost: Callable[[], None] | None = None  # for the request in hand
        self._handler = handler
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._body: list[bytes] = []
        self._received = 0
        self._busy = self._keep_alive = False

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    def respond(self, status: int, body: bytes, content_type: bytes = b"application/json") -> None:
        phrase = HTTPStatus(status).phrase.encode()
        self._finish(_HEAD % (status, phrase, content_type, b"content-length: %d" % len(body)) + body)

    def open_stream(self) -> None:
        self.write(_HEAD % (200, b"OK", b"text/event-stream; charset=utf-8", b"transfer-encoding: chunked"))

    def close_stream(self, last: bytes) -> None:
        """`last` is in chunks already."""
        self._finish(last + chunk(b""))

    def _finish(self, data: bytes) -> None:
        self.write(data)
        self.on_lost, self._busy = None, False
        if not self._keep_alive:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost:
            self.on_lost()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MOST_REQUEST_BYTES:
            self._reject(413)
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reject(400)

    def _reject(self, status: int) -> None:
        if not self._busy:
            self.respond(status, HTTPStatus(status).phrase.encode(), b"text/plain")
        self._transport.close()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"expect":
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._url.partition(b"?")[0].decode("latin-1"), b"".join(self._body)
        self._url, self._body, self._received = b"", [], 0
        if self._busy:  # pipelined: answer the first and close, and the client will send this one again
            self._keep_alive = False
        elif not self._transport.is_closing():
            self._busy, self._keep_alive = True, self._parser.should_keep_alive()
            self._handler(self, self._parser.get_method().decode(), path, body)
