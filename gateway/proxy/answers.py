"""The responses that the gateway writes itself: refusals, and the list of models."""

from __future__ import annotations

from email.utils import formatdate
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec

from gateway.access.access import ANYONE
from gateway.core.request import Refusal
from gateway.proxy.dialects.base import Dialect
from gateway.proxy.request import HttpRequest
from gateway.proxy.routes import OPENAI

if TYPE_CHECKING:
    from gateway.proxy.client import Client


def refuse(client: Client, dialect: Dialect, refusal: Refusal, headers: bytes) -> None:
    if refusal.status in (429, 503):
        headers += b"retry-after: %d\r\n" % max(refusal.retry_after, 1)
    elif refusal.status == 401:
        headers += b"www-authenticate: Bearer\r\n"
    elif refusal.status == 405 and client.request and client.request.route:
        headers += b"allow: %b\r\n" % client.request.route.method
    _send(client, refusal.status, headers, dialect.error_body(refusal.status, refusal.reason, refusal.message))


def list_models(client: Client, request: HttpRequest, cards: list[dict[str, Any]], headers: bytes) -> None:
    """Answer /v1/models or /v1/models/NAME with what the caller may use."""
    allowed = {card["id"]: card for card in cards if (request.tenant or ANYONE).allows(card["id"])}
    name = unquote(request.path.removeprefix(b"/v1/models").removeprefix(b"/").decode(errors="replace"))
    if not name:
        _send(client, 200, headers, {"object": "list", "data": list(allowed.values())})
    elif name in allowed:
        _send(client, 200, headers, allowed[name])
    else:
        refuse(client, OPENAI, Refusal("model_not_found", "No such model; /v1/models lists them.", status=404), headers)


def _send(client: Client, status: int, headers: bytes, body: dict[str, Any]) -> None:
    own = b"date: %b\r\ncontent-type: application/json\r\n" % formatdate(usegmt=True).encode()
    client.respond(status, own + headers, msgspec.json.encode(body))
