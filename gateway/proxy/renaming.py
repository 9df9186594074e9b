"""A pool is sent its own name for a model, and the caller gets back the name that it asked for.

Only the envelope's `model` and a Response's ids are replaced. All else keeps its bytes, whatever the model generated.
"""

import re
from collections.abc import Callable, Collection

import msgspec
from msgspec import Raw

from gateway.proxy.dialects.base import UNREADABLE

ENVELOPES = ("message", "response")  # in which events of the Messages and Responses APIs have it
RESPONSE_IDS = ("id", "previous_response_id")
_decode = msgspec.json.Decoder(dict[str, Raw]).decode
_encode = msgspec.json.encode
_DATA = re.compile(rb"^(data: ?)(\{.*\})", re.MULTILINE)


def rename_request(body: bytes | bytearray, model: str, keep: Collection[str] | None) -> bytes:
    """`keep` names the only fields that may be sent."""
    fields = _decode(body) | {"model": Raw(_encode(model))}
    if keep is not None:
        fields = {name: value for name, value in fields.items() if name in keep}
        if b'"include_usage"' in bytes(fields.pop("stream_options", b"")):  # its other options are vLLM's
            fields["stream_options"] = Raw(b'{"include_usage":true}')
    return _encode(fields)


def rename_whole(body: bytes, model: str, envelopes: Collection[str] = ()) -> bytes:
    if b'"model"' not in body:
        return body
    try:
        fields = _decode(body)
    except UNREADABLE:  # such as a transcription as plain text
        return body
    if "model" in fields:
        return _encode(fields | {"model": model})
    inner = {name: Raw(rename_whole(bytes(fields[name]), model)) for name in envelopes if name in fields}
    return _encode(fields | inner) if inner else body


def rename_event(event: bytes, model: str) -> bytes:
    return (
        _DATA.sub(lambda data: data[1] + rename_whole(data[2], model, ENVELOPES), event)
        if b'"model"' in event
        else event
    )


def replace_ids(body: bytes, shown: Callable[[str], str]) -> bytes:
    """In a Response, or in the data of an event that has one."""
    try:
        fields = _decode(body)
        ids = {name: msgspec.json.decode(fields[name]) for name in RESPONSE_IDS if name in fields}
    except UNREADABLE:
        return body
    if "response" in fields:
        return _encode(fields | {"response": Raw(replace_ids(bytes(fields["response"]), shown))})
    changed = {name: shown(value) for name, value in ids.items() if isinstance(value, str)}
    return _encode(fields | changed) if changed else body


def replace_event_ids(event: bytes, shown: Callable[[str], str]) -> bytes:
    return _DATA.sub(lambda data: data[1] + replace_ids(data[2], shown), event)
