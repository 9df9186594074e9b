"""Which web pages may call the inference routes. Keys travel in headers, so no cookie is ever allowed."""

import re
from collections.abc import Collection, Mapping

from gateway.core.errors import InputError

ANY = b"*"
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_VARY = b"vary: origin\r\n"
_EXPOSED = (
    b"access-control-expose-headers: x-request-id, retry-after, retry-after-ms, x-should-retry, "
    b"x-weir-replica, x-weir-pool, x-weir-queue-ms\r\n"
)


def parse_origin(text: str) -> str:
    """As a browser writes it."""
    origin = text.lower().removesuffix("/")
    if origin != ANY.decode() and not _ORIGIN.fullmatch(origin):
        raise InputError('write an origin as https://app.example.com, with no path, or "*" for all')
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def grant(origins: Collection[bytes], header: Mapping[bytes, bytes]) -> bytes:
    """The header lines for every response to this request."""
    origin = header.get(b"origin")
    if origin and (origin in origins or ANY in origins):
        return b"access-control-allow-origin: %b\r\n%b%b" % (origin, _EXPOSED, _VARY)
    return _VARY


def is_preflight(method: bytes, granted: bytes) -> bool:
    return method == b"OPTIONS" and _EXPOSED in granted


def preflight(method: bytes, header: Mapping[bytes, bytes]) -> bytes:
    """The SDKs send many headers of their own, and a wildcard would not cover `Authorization`."""
    asked = header.get(b"access-control-request-headers")
    allowed = b"access-control-allow-headers: %b\r\n" % asked if asked else b""
    return b"access-control-allow-methods: %b\r\n%baccess-control-max-age: 600\r\n" % (method, allowed)
