"""uvicorn's own protocol, which borrows a client's connection for each request that is not inference."""

from collections.abc import Callable

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.proxy.headers import lines
from gateway.proxy.reader import HttpRequest

_ALREADY_HANDLED = (b"connection", b"content-length", b"expect", b"transfer-encoding", b"upgrade")


class AdminProtocol(HttpToolsProtocol):
    """It is fed one whole request at a time, so weir's limits, timeouts and order of answers hold for it too."""

    on_answered: Callable[[], None]

    def answer(self, http: HttpRequest) -> None:
        head = b"%b %b HTTP/1.%d\r\n" % (http.method, http.target, http.http11)
        head += lines([header for header in http.headers if header[0] not in _ALREADY_HANDLED])
        head += b"content-length: %d\r\n" % len(http.body) + (b"" if http.keep_alive else b"connection: close\r\n")
        self.data_received(head + b"\r\n" + http.body)

    def on_response_complete(self) -> None:
        self.cycle.body = bytearray()  # if the route did not read it
        self.flow.resume_reading()
        self.on_answered()
