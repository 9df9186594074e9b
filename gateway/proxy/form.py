"""The short text fields of a multipart upload. The uploaded file keeps its bytes."""

import logging
import re
from collections.abc import Collection
from typing import Any

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from gateway.proxy.limits import Rejected
from gateway.proxy.outline import LARGE, Outline, new_mark

MOST_PARTS = 256
LONGEST_FIELD = 1024
_DISPOSITION = re.compile(rb"\r\ncontent-disposition: *([^\r]*)", re.IGNORECASE)

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # it would log every client's malformed form


class _Fields:
    def __init__(self) -> None:
        self.found: dict[str, bytes] = {}
        self.complete = False
        self._parts = 0
        self._name = ""
        self._header = self._value = b""

    def on_part_begin(self) -> None:
        self._name = ""
        self._parts += 1
        if self._parts > MOST_PARTS:
            raise ValueError(f"it has more than {MOST_PARTS} parts")

    def on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._name = _name(self._value)
            self.found[self._name] = b""
        self._header = self._value = b""

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        so_far = self.found.get(self._name, b"")
        if len(so_far) < LONGEST_FIELD:
            self.found[self._name] = so_far + data[start : min(end, start + LONGEST_FIELD)]

    def on_end(self) -> None:
        self.complete = True


def rename_form(content_type: bytes, body: bytes, model: str, keep: Collection[str] | None) -> bytes:
    """For a form that `read_form` has taken. `keep` names the only fields that may be sent."""
    delimiter = b"\r\n--" + parse_options_header(content_type)[1][b"boundary"]
    parts = [b'\r\nContent-Disposition: form-data; name="model"\r\n\r\n' + model.encode()]
    for part in (b"\r\n" + body).split(delimiter)[1:]:
        if part.startswith(b"--"):
            break
        disposition = _DISPOSITION.search(part.partition(b"\r\n\r\n")[0])
        name = _name(disposition[1]) if disposition else ""
        if name != "model" and (keep is None or name in keep):
            parts.append(part)
    return delimiter.join([b"", *parts, b"--\r\n"])[2:]


def outline_form(content_type: bytes, body: bytearray) -> Outline:
    """What is left out holds no delimiter, no header and none of what `read_form` keeps."""
    delimiter = b"\r\n--" + parse_options_header(content_type)[1].get(b"boundary", b"")
    outline, view, kept, start = Outline(), memoryview(body), list[bytes | memoryview](), 0
    for _ in range(MOST_PARTS + 2):
        if (end := body.find(delimiter, start + 1)) < 0:
            break
        head = body.find(b"\r\n\r\n", start, min(end, start + LARGE))
        if head >= 0 and end - head > LARGE:
            cut, mark = head + 2 * LONGEST_FIELD, new_mark()
            kept += view[start:cut], mark
            outline.values[mark] = [view[cut:end]]
        else:
            kept.append(view[start:end])
        start = end
    if sum(map(len, kept)) + len(body) - start > 2 * MOST_PARTS * LARGE:
        raise _malformed(f"most of it lies outside its first {MOST_PARTS} parts")
    outline.text = b"".join([*kept, view[start:]])
    return outline


def _name(disposition: bytes) -> str:
    return parse_options_header(disposition)[1].get(b"name", b"").decode(errors="replace")


def _malformed(cause: object) -> Rejected:
    return Rejected(400, "bad_form", f"The request body is not valid multipart/form-data: {cause}.")


def read_form(content_type: bytes, body: bytes) -> dict[str, str]:
    """The start of each field's value. As in the engine, the last of two equal names counts."""
    fields = _Fields()
    try:
        kind, options = parse_options_header(content_type)
        if kind != b"multipart/form-data" or not options.get(b"boundary"):
            raise ValueError("its Content-Type is another, or has no boundary")
        callbacks: Any = {name: getattr(fields, name) for name in vars(_Fields) if name.startswith("on_")}
        MultipartParser(options[b"boundary"], callbacks).write(body)
        if not fields.complete:
            raise ValueError("it has no closing boundary")
    except ValueError as error:
        raise _malformed(error) from None
    return {name: value.decode(errors="replace") for name, value in fields.found.items()}
