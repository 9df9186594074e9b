"""What the data path needs to know of an API."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import msgspec

from gateway.core.request import Usage

UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
MOST_TOKENS = 1 << 40


class Fault(NamedTuple):
    """An error that a replica reports inside a stream."""

    status: int
    message: str
    disguised: bool = False  # a client would take the event for a clean finish


class Reading(msgspec.Struct, gc=False):
    """What one event, or one whole response, says."""

    output: bool = False  # content, reasoning or a tool call
    text: str = ""  # the output, if it is nothing but answer text
    finishes: int = 0  # choices that end here
    last: bool = False  # the stream is complete
    usage: Usage | None = None
    usage_only: bool = False
    fault: Fault | None = None
    id: str | None = None


class Dialect(ABC):
    @abstractmethod
    def read_event(self, data: bytes) -> Reading:
        """Read an event's data. May raise one of UNREADABLE."""

    @abstractmethod
    def read_whole(self, body: bytes) -> Reading:
        """Read a response that is not streamed. May raise one of UNREADABLE."""

    @abstractmethod
    def error_body(self, status: int, reason: str, message: str) -> dict[str, Any]: ...

    def error_event(self, status: int, reason: str, message: str, position: int) -> bytes:
        """The event that ends a broken stream after `position` others."""
        return b"data: %b\n\n" % msgspec.json.encode(self.error_body(status, reason, message))


def count(fields: Any, name: str) -> int | None:
    """A token count in a replica's JSON, if it is a believable one."""
    value = fields.get(name) if isinstance(fields, dict) else None
    return value if type(value) is int and 0 <= value < MOST_TOKENS else None


def read_fault(error: Any, statuses: dict[str, int]) -> Fault:
    """Read an error object. vLLM gives the status as its code; others only name the kind, found in `statuses`."""
    if not isinstance(error, dict):
        return Fault(500, str(error))
    status = count(error, "code") or statuses.get(str(error.get("code"))) or statuses.get(str(error.get("type")), 500)
    return Fault(status if 400 <= status < 600 else 500, str(error.get("message", "")))
