"""Hands the routes that are not inference to an ASGI application, and buffers its answer."""

import logging
from collections.abc import MutableMapping
from typing import Any
from urllib.parse import unquote

from starlette.types import ASGIApp

from gateway.proxy import headers
from gateway.proxy.client import Client
from gateway.proxy.request import HttpRequest

log = logging.getLogger(__name__)


async def answer(app: ASGIApp, client: Client, request: HttpRequest) -> None:
    incoming = [{"type": "http.request", "body": bytes(request.body)}]
    outgoing: list[MutableMapping[str, Any]] = []

    async def receive() -> dict[str, Any]:
        return incoming.pop() if incoming else {"type": "http.disconnect"}

    async def send(message: MutableMapping[str, Any]) -> None:
        outgoing.append(message)

    try:
        await app(_scope(client, request), receive, send)
        start, *parts = outgoing
    except Exception:
        log.exception("an admin route failed")
        client.respond(500, b"content-type: text/plain\r\n", b"Internal Server Error")
    else:
        body = b"".join(part.get("body", b"") for part in parts)
        client.respond(start["status"], headers.to_client(start.get("headers", ())), body)


def _scope(client: Client, request: HttpRequest) -> dict[str, Any]:
    peer, local = client.transport.get_extra_info("peername"), client.transport.get_extra_info("sockname")
    return {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.4"},
        "http_version": "1.1",
        "scheme": "http",
        "method": request.method.decode(),
        "path": unquote(request.path.decode("latin-1")),
        "raw_path": request.path,
        "root_path": "",
        "query_string": request.target.partition(b"?")[2],
        "headers": request.headers,
        "client": peer and peer[:2],
        "server": local and local[:2],
    }
