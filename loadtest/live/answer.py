"""A response's body, read with the gateway's own meter so that both measure alike. No I/O."""

import re

import msgspec

from gateway.core.request import Progress, Usage
from gateway.proxy.dialects.base import UNREADABLE, Fault, Reading
from gateway.proxy.meter import LARGEST_EVENT, Meter
from gateway.proxy.routes import OPENAI, find_route


class Answer:
    def __init__(self, path: str, *, streamed: bool) -> None:
        route = find_route(path.encode())
        self._dialect = route.dialect if route else OPENAI
        self.streamed = streamed
        self.meter = Meter(self._dialect, Progress(), hide_usage=False)
        self.body = bytearray()  # of a response that is not a stream
        self.feed = self.meter.feed if streamed else self._keep
        self._whole = Reading()

    def _keep(self, data: bytes, now: float) -> bytes:
        if len(self.body) < LARGEST_EVENT:
            self.body += data
        return data

    def close(self, now: float) -> None:
        """The response has ended in good order."""
        if self.streamed:
            self.meter.close(now)
            return
        try:
            self._whole = self._dialect.read_event(body := bytes(self.body))  # only this reading finds an error
            self._whole.usage = self._whole.usage or self._dialect.read_whole(body).usage
        except UNREADABLE:
            self._whole = Reading(fault=Fault(502, f"not a completion: {error_message(self.body)}"))

    @property
    def usage(self) -> Usage | None:
        return self.meter.usage or self._whole.usage

    @property
    def fault(self) -> Fault | None:
        return self.meter.fault or self._whole.fault


def error_field(body: bytes | bytearray, name: str) -> str | None:
    try:
        error = msgspec.json.decode(body, type=dict)
    except UNREADABLE:
        return None
    inner = error.get("error")
    value = (inner if isinstance(inner, dict) else error).get(name)
    return value if isinstance(value, str) else None


def error_message(body: bytes | bytearray) -> str:
    return printable(error_field(body, "message") or body[:400].decode(errors="replace"))


def printable(text: str) -> str:
    """A server's words as one short line that cannot steer a terminal."""
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", text).strip()[:300]
