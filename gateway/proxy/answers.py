"""The responses that the gateway writes itself: refusals, and the list of models."""

from email.utils import formatdate
from math import ceil
from typing import Any
from urllib.parse import unquote

import msgspec

from gateway.access.access import ANYONE
from gateway.access.budgets import BUDGET_SPENT
from gateway.core.jitter import jittered
from gateway.core.names import Aliases
from gateway.core.request import Refusal
from gateway.proxy.reader import HttpRequest
from gateway.proxy.routes import MODELS, OPENAI, Route

Response = tuple[int, bytes, bytes]  # status, header lines, body
NO_RETRY = b"x-should-retry: false\r\n"


def retry_after(wait: float) -> bytes:
    """The SDKs prefer the second header, and take zero for no advice."""
    millis = max(ceil(wait * 1000), 1)
    return b"retry-after: %d\r\nretry-after-ms: %d\r\n" % (ceil(millis / 1000), millis)


def error(route: Route | None, refusal: Refusal, headers: bytes, *, jitter: bool = True) -> Response:
    if not refusal.should_retry:
        headers += NO_RETRY + (retry_after(refusal.retry_after) if refusal.reason == BUDGET_SPENT else b"")
    elif refusal.status in (429, 503):
        headers += retry_after(jittered(refusal.retry_after) if jitter else refusal.retry_after)
    elif refusal.status == 401:
        headers += b"www-authenticate: Bearer\r\n"
    elif refusal.status == 405 and route:
        headers += b"allow: %b\r\n" % route.method
    dialect = route.dialect if route else OPENAI
    return _json(refusal.status, headers, dialect.error_body(refusal.status, refusal.reason, refusal.message))


def models(http: HttpRequest, cards: list[dict[str, Any]], aliases: Aliases, headers: bytes) -> Response:
    """Answer /v1/models or /v1/models/NAME with what the caller may use."""
    allowed = {card["id"]: card for card in cards if (http.tenant or ANYONE).allows(card["id"])}
    name = unquote(http.path.removeprefix(b"/v1/models").removeprefix(b"/").decode(errors="replace"))
    if not name:
        names = {name: name for name in allowed} | aliases.exact
        listed = [allowed[model] | {"id": name} for name, model in names.items() if model in allowed]
        return _json(200, headers, {"object": "list", "data": listed})
    if card := allowed.get(aliases.resolve(name, {card["id"] for card in cards}.__contains__)):
        return _json(200, headers, card | {"id": name})
    return error(MODELS, Refusal("model_not_found", "No such model; /v1/models lists them.", status=404), headers)


def _json(status: int, headers: bytes, body: dict[str, Any]) -> Response:
    own = b"date: %b\r\ncontent-type: application/json\r\n" % formatdate(usegmt=True).encode()
    return status, own + headers, msgspec.json.encode(body)
