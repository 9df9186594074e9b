"""A request's body, read for the few fields that routing needs. Values that are not edited keep their bytes."""

import re
from codecs import BOM_UTF8
from gc import get_referents
from itertools import accumulate
from types import GenericAlias
from typing import Any

import msgspec
from msgspec import Raw

from gateway.proxy.dialects.base import UNREADABLE
from gateway.proxy.limits import Limits, Rejected

_decode_values = msgspec.json.Decoder(dict).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_number = msgspec.json.Decoder(int, strict=False).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}",'))
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_CHARACTER = re.compile(rb"%b(?!%b)|%b(?<!%b.{6})" % (_HIGH, _LOW, _LOW, _HIGH))
# Past any of these a body is heavy: reading it could hold the event loop for some tens of milliseconds.
HEAVY_BYTES, HEAVY_NODES, HEAVY_VALUES = 1 << 20, 20_000, 100_000
_TRUE = ("true", "t", "yes", "y", "on", "1", "1.0")
USUAL_DEPTH = 16


def _usual_form() -> Any:
    """An object no deeper than USUAL_DEPTH, with no array directly in another, which keeps the type small."""
    plain: Any = str | int | float | bool | None
    item = value = plain
    for _ in range(USUAL_DEPTH - 1):
        inner = plain | GenericAlias(dict, (str, value))
        item, value = inner, inner | GenericAlias(list, item)
    return GenericAlias(dict, (str, value))


_decode_usual = msgspec.json.Decoder(_usual_form()).decode


class Heavy(Exception):
    """A body that is not to be read on the event loop."""


class Body:
    """A JSON object. As in the engine, escapes in a key are decoded and the last of two equal keys counts."""

    __slots__ = ("_added", "_data", "_rewritten", "fields")

    def __init__(self, data: bytes | bytearray, limits: Limits, *, only_light: bool = False) -> None:
        if only_light and len(data) > HEAVY_BYTES:
            raise Heavy
        self._data = data[3:] if data.startswith(BOM_UTF8) else data
        self._added: dict[str, Any] = {}
        self._rewritten = False  # a field that the client sent is changed or gone
        if fields := _read_usual(self._data, limits):
            self.fields: dict[str, Any] = fields
            return
        if len(data) > limits.max_json_nodes or _openings(data) > limits.max_json_depth:
            _check_shape(bytes(data), limits, only_light)
        try:
            self.fields = _decode_values(self._data)
        except UNREADABLE:  # the engine may take what this decoder does not, so only a field that is read must pass
            self._data = _mended(self._data)
            self.fields = self._raw()

    def get(self, name: str) -> Any:
        value = self.fields.get(name)
        try:
            return msgspec.json.decode(value) if type(value) is Raw else value
        except UNREADABLE as error:
            raise _malformed(error) from None

    def number(self, name: str) -> int | None:
        """A count, however the engine would accept it. What is not one is left for the engine to refuse."""
        value = self.fields.get(name)
        if value is None:
            return None
        try:
            count = value if type(value) is int else _decode_number(msgspec.json.encode(value))
        except UNREADABLE:
            return None
        return count if 0 <= count < 1 << 31 else None

    def set(self, name: str, value: Any) -> None:
        self._rewritten |= name in self.fields or not self.fields
        self.fields[name] = self._added[name] = value

    def remove(self, name: str) -> None:
        self._rewritten |= name in self.fields
        self.fields.pop(name, None)

    def shrink(self) -> None:
        """Keep the client's bytes in place of decoded values, which may take many times the memory."""
        fields = self._raw() | self._added
        self.fields = {name: fields[name] for name in self.fields}

    def _raw(self) -> dict[str, Raw]:
        try:
            return _decode_fields(self._data)
        except UNREADABLE as error:
            raise _malformed(error) from None

    def encode(self) -> bytes | bytearray:
        if self._rewritten:
            self.shrink()
            return msgspec.json.encode(self.fields)
        if self._added:
            kept = memoryview(self._data)[: self._data.rindex(b"}")]
            return b"".join((kept, b",", msgspec.json.encode(self._added)[1:]))
        return self._data


def is_true(value: Any) -> bool:
    """The engine's validation also takes 1 and "true"."""
    return value is True or (bool(value) and isinstance(value, str | int | float) and str(value).lower() in _TRUE)


def _read_usual(data: bytes | bytearray, limits: Limits) -> dict[str, Any] | None:
    """The fields of a body that is plainly within the limits, since `_check_shape` costs several times the decoding.

    Its length bounds its nodes, and the decoder itself its depth.
    """
    size = len(data)
    if size > limits.max_json_nodes or size > limits.max_json_values or limits.max_json_depth < USUAL_DEPTH:
        return None
    try:
        fields: dict[str, Any] = _decode_usual(data)
    except UNREADABLE:
        return None
    if size > HEAVY_NODES:
        values, level = 0, [fields]
        while level := get_referents(*level):  # all that lies one step deeper
            values += len(level)
            if 2 * values >= HEAVY_NODES:  # each may have a key
                return None
    return fields


def _mended(data: bytes | bytearray) -> bytes | bytearray:
    """Half an emoji, left where an agent cut a tool's output, becomes U+FFFD, which any tokenizer takes."""
    if b"\xff" in data:  # never in UTF-8, so it can stand for an escaped backslash
        return data
    return _HALF_CHARACTER.sub(rb"\\ufffd", data.replace(b"\\\\", b"\xff")).replace(b"\xff", b"\\\\")


def _openings(data: bytes | bytearray) -> int:
    """`replace` skips ahead with memchr, and is ten times as fast as `count` on text."""
    return len(data) - len(data.replace(b"[", b"").replace(b"{", b""))


def _check_shape(data: bytes, limits: Limits, only_light: bool) -> None:
    """Bound what decoding would cost, in a few passes over the bytes and before any object is built."""
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(None, _NOT_STRUCTURE)
    strings = marks.count(b'"') // 2
    _check_count(strings, limits.max_json_nodes, "objects, arrays and strings")
    if only_light and strings > HEAVY_NODES:
        raise Heavy
    outside = b"".join(marks.split(b'"')[::2])
    _check_count(outside.count(b","), limits.max_json_values, "values")
    brackets = outside.translate(None, b",")
    if only_light and (strings + len(brackets) // 2 > HEAVY_NODES or len(outside) > HEAVY_VALUES):
        raise Heavy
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
