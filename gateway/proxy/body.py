"""A request's body, read for the few fields that routing needs. Values that are not edited keep their bytes."""

from codecs import BOM_UTF8
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

from gateway.proxy.dialects.base import UNREADABLE
from gateway.proxy.limits import Limits, Rejected

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_number = msgspec.json.Decoder(int, strict=False).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}",'))
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_TRUE = ("true", "t", "yes", "y", "on", "1", "1.0")


class Body:
    """A JSON object. As in the engine, escapes in a key are decoded and the last of two equal keys counts."""

    def __init__(self, data: bytes | bytearray, limits: Limits) -> None:
        self._data = data[3:] if data.startswith(BOM_UTF8) else data
        self._edited = False
        if len(data) > limits.max_json_nodes or _openings(data) > limits.max_json_depth:
            _check_shape(bytes(data), limits)
        try:
            self.fields = _decode_fields(self._data)
        except UNREADABLE as error:
            raise _malformed(error) from None

    def get(self, name: str) -> Any:
        raw = self.fields.get(name)
        try:
            return None if raw is None else msgspec.json.decode(raw)
        except UNREADABLE as error:
            raise _malformed(error) from None

    def number(self, name: str) -> int | None:
        """A count, however the engine would accept it. What is not one is left for the engine to refuse."""
        if name not in self.fields:
            return None
        try:
            value = _decode_number(self.fields[name])
        except UNREADABLE:
            return None
        return value if 0 <= value < 1 << 31 else None

    def set(self, name: str, value: Any) -> None:
        self.fields[name] = Raw(msgspec.json.encode(value))
        self._edited = True

    def remove(self, name: str) -> None:
        self._edited |= self.fields.pop(name, None) is not None

    def encode(self) -> bytes | bytearray:
        return msgspec.json.encode(self.fields) if self._edited else self._data


def is_true(value: Any) -> bool:
    """The engine's validation also takes 1 and "true"."""
    return value is True or (bool(value) and isinstance(value, str | int | float) and str(value).lower() in _TRUE)


def _openings(data: bytes | bytearray) -> int:
    """`replace` skips ahead with memchr, and is ten times as fast as `count` on text."""
    return len(data) - len(data.replace(b"[", b"").replace(b"{", b""))


def _check_shape(data: bytes, limits: Limits) -> None:
    """Bound what decoding would cost, in a few passes over the bytes and before any object is built."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(None, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    _check_count(strings, limits.max_json_nodes, "objects, arrays and strings")
    outside = b"".join(marks.split(b'"')[::2])
    _check_count(outside.count(b","), limits.max_json_values, "values")
    brackets = outside.translate(None, b",")
    deepest = max(accumulate(map(_STEP.__getitem__, brackets[: 2 * limits.max_json_nodes])), default=0)
    if deepest > limits.max_json_depth:
        message = f"The JSON body is nested too deeply; the depth limit is {limits.max_json_depth}."
        raise Rejected(400, "json_too_deep", message)
    _check_count(strings + len(brackets) // 2, limits.max_json_nodes, "objects, arrays and strings")


def _check_count(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise Rejected(413, "json_too_large", f"The JSON body has more than the limit of {limit} {what}.")


def _malformed(error: Exception) -> Rejected:
    cause = "it is not UTF-8" if isinstance(error, UnicodeDecodeError) else error
    return Rejected(400, "bad_json", f"The request body is not a valid JSON object: {cause}.")
