"""The responses that the gateway writes itself: refusals, and the list of models."""

from email.utils import formatdate
from typing import Any
from urllib.parse import unquote

import msgspec

from gateway.access.access import ANYONE
from gateway.core.request import Refusal
from gateway.proxy.reader import HttpRequest
from gateway.proxy.routes import MODELS, OPENAI, Route

Response = tuple[int, bytes, bytes]  # status, header lines, body


def error(route: Route | None, refusal: Refusal, headers: bytes) -> Response:
    if refusal.status in (429, 503):
        headers += b"retry-after: %d\r\n" % max(refusal.retry_after, 1)
    elif refusal.status == 401:
        headers += b"www-authenticate: Bearer\r\n"
    elif refusal.status == 405 and route:
        headers += b"allow: %b\r\n" % route.method
    dialect = route.dialect if route else OPENAI
    return _json(refusal.status, headers, dialect.error_body(refusal.status, refusal.reason, refusal.message))


def models(http: HttpRequest, cards: list[dict[str, Any]], headers: bytes) -> Response:
    """Answer /v1/models or /v1/models/NAME with what the caller may use."""
    allowed = {card["id"]: card for card in cards if (http.tenant or ANYONE).allows(card["id"])}
    name = unquote(http.path.removeprefix(b"/v1/models").removeprefix(b"/").decode(errors="replace"))
    if not name:
        return _json(200, headers, {"object": "list", "data": list(allowed.values())})
    if name in allowed:
        return _json(200, headers, allowed[name])
    return error(MODELS, Refusal("model_not_found", "No such model; /v1/models lists them.", status=404), headers)


def _json(status: int, headers: bytes, body: dict[str, Any]) -> Response:
    own = b"date: %b\r\ncontent-type: application/json\r\n" % formatdate(usegmt=True).encode()
    return status, own + headers, msgspec.json.encode(body)
