"""Which headers cross the gateway, and the ones it adds."""

import re
from collections.abc import Iterable
from random import getrandbits

from gateway.core.request import Request

Header = tuple[bytes, bytes]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade http2-settings content-length x-request-id".split()
)
# Without accept-encoding the replica does not compress, which the meter could not read.
_NOT_TO_REPLICA = _HOP_BY_HOP | frozenset(
    b"host expect accept-encoding authorization x-api-key api-key cookie x-original-url x-rewrite-url".split()
)
_NOT_TO_REPLICA_TRACED = _NOT_TO_REPLICA | {b"traceparent", b"tracestate"}
_NOT_TO_CLIENT = _HOP_BY_HOP | {b"x-weir-replica", b"x-weir-queue-ms", b"x-weir-pool"}
_ENGINE_CONTROLS = (b"priority", b"-rank", b"_rank")
_CORS = b"access-control-"  # vLLM allows every origin unless told otherwise
MOST_RETRIES = 99
PEER_ADDRESS = re.compile(rb"___(?:prefill|decode)_addr_")  # a KV connector of vLLM's reads it from a request's id
_REQUEST_ID = re.compile(rb"(?!.*%b)[!-~]{1,128}" % PEER_ADDRESS.pattern)


def to_replica(headers: Iterable[Header], *, traced: bool) -> bytes:
    dropped = _NOT_TO_REPLICA_TRACED if traced else _NOT_TO_REPLICA
    return lines([pair for pair in headers if pair[0] not in dropped and not pair[0].endswith(_ENGINE_CONTROLS)])


def to_client(headers: Iterable[Header]) -> bytes:
    return lines([pair for pair in headers if pair[0] not in _NOT_TO_CLIENT and not pair[0].startswith(_CORS)])


def lines(headers: list[Header]) -> bytes:
    return b"\r\n".join(map(b": ".join, headers)) + b"\r\n" if headers else b""


def request_id(offered: bytes | None) -> bytes:
    """The client's own, if it is fit for a header and a log."""
    return offered if offered and _REQUEST_ID.fullmatch(offered) else getrandbits(128).to_bytes(16).hex().encode()


def retries(offered: bytes) -> int:
    """The official SDKs count their retries in a header."""
    return min(int(offered), MOST_RETRIES) if len(offered) < 10 and offered.isdigit() else 0


def own(request_id: bytes, request: Request | None = None) -> bytes:
    if request is None:
        return b"x-request-id: %b\r\n" % request_id
    placement, replica = request.placement, request.served_by
    place = f"x-weir-replica: {replica}\r\nx-weir-pool: {placement.pool}\r\n" if replica else ""
    queued = b"%.1f" % (placement.queued * 1000) if placement.queued else b"0.0"
    return b"x-request-id: %b\r\nx-weir-queue-ms: %b\r\n%b" % (request_id, queued, place.encode())
