"""The path of nearly every token: from one socket to the other as the HTTP chunk it came in.

It skips the HTTP parser and the meter's reading of events, and measures what they would.
"""

from asyncio import Transport
from time import monotonic

from gateway.proxy.meter import Meter


class Splice:
    __slots__ = ("_fixed", "_form", "_growth", "_head", "_meter", "_tail", "_transport")

    def __init__(self, head: bytes, tail: bytes, meter: Meter, transport: Transport) -> None:
        """`head` and `tail` are the bytes of an event before and after its text."""
        self._head, self._tail, self._fixed = head, tail + b"\r\n", len(head) + len(tail)
        self._meter, self._transport = meter, transport
        self._form, self._growth = b"", 0
        if meter.shown:  # the text goes between other bytes, which have the name that the caller asked for
            self._form = b"%%x\r\n%b%%b%b\r\n" % tuple(part.replace(b"%", b"%%") for part in meter.shown)
            self._growth = sum(map(len, meter.shown)) - self._fixed

    def relay(self, chunk: bytes) -> bool:
        """Whether this was exactly one chunk, of one such event with some text, and has been passed on."""
        size, _, rest = chunk.partition(b"\r\n")
        text, length = rest.removeprefix(self._head).removesuffix(self._tail), len(rest) - 2
        if not text or len(text) + self._fixed != length or 10 in text:
            return False
        if size != b"%x" % length or self._transport.is_closing():
            return False
        self._transport.write(self._form % (length + self._growth, text) if self._form else chunk)
        self._meter.count_output(monotonic())
        return True
