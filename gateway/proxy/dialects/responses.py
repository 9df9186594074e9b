"""OpenAI's Responses API."""

from typing import Any

import msgspec

from gateway.proxy.dialects.base import UNREADABLE, Reading, read_fault
from gateway.proxy.dialects.completions import ERROR_STATUSES, Completions, read_input_usage

FINISHED = ("response.completed", "response.incomplete", "response.cancelled")
UNFINISHED = ("queued", "in_progress")


class Response(msgspec.Struct, gc=False):
    id: str | None = None
    status: Any = None
    usage: Any = None
    error: Any = None


class Item(msgspec.Struct, gc=False):
    type: str = ""


class ResponsesEvent(msgspec.Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: Item | None = None
    response: Response | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(ResponsesEvent).decode
_decode_whole = msgspec.json.Decoder(Response).decode


class Responses(Completions):
    def read_event(self, data: bytes) -> Reading:
        if data == b"[DONE]":  # not part of this API, but some servers add it
            return Reading()
        event = _decode_event(data)
        if event.delta:
            return Reading(output=True)
        if event.error or event.type == "error":
            return Reading(fault=read_fault(event.error or msgspec.json.decode(data), ERROR_STATUSES))
        if event.type == "response.output_item.added" and event.item:
            return Reading(output=event.item.type.endswith("_call"))
        response = event.response or Response()
        if event.type == "response.failed":
            return Reading(fault=read_fault(response.error, ERROR_STATUSES), id=response.id)
        if event.type in FINISHED:
            return Reading(finishes=1, last=True, usage=read_input_usage(response.usage), id=response.id)
        return Reading(id=response.id)

    def read_whole(self, body: bytes) -> Reading:
        response = _decode_whole(body)
        return Reading(usage=read_input_usage(response.usage), id=response.id)

    def error_event(self, status: int, reason: str, message: str, position: int) -> bytes:
        event = {"type": "error", "code": reason, "message": message, "param": None, "sequence_number": position}
        # The official client raises only on an event with an `error` key.
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(event | self.error_body(status, reason, message))


def status_of(body: bytes) -> str | None:
    try:
        status = _decode_whole(body).status
    except UNREADABLE:
        return None
    return status if isinstance(status, str) else None
