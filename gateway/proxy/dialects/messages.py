"""Anthropic's Messages API."""

from typing import Any

import msgspec

from gateway.core.request import Usage
from gateway.proxy.dialects.base import Dialect, Reading, count, read_fault
from gateway.proxy.dialects.completions import ERROR_STATUSES, ERROR_TYPES

OUTPUT_FIELDS = ("text", "thinking", "partial_json", "name")


class Message(msgspec.Struct, gc=False):
    usage: Any = None


class MessagesEvent(msgspec.Struct, gc=False):
    type: str = ""
    delta: dict[str, Any] | None = None
    content_block: dict[str, Any] | None = None
    message: Message | None = None
    usage: Any = None
    error: Any = None


_decode_event = msgspec.json.Decoder(MessagesEvent).decode
_decode_whole = msgspec.json.Decoder(Message).decode


class Messages(Dialect):
    def read_event(self, data: bytes) -> Reading:
        if data == b"[DONE]":  # not part of this API, but older vLLM adds it
            return Reading()
        event = _decode_event(data)
        if event.error:
            return Reading(fault=read_fault(event.error, ERROR_STATUSES))
        if event.type == "message_delta":
            return Reading(finishes=1, usage=_read_usage(event.usage))
        if block := event.delta or event.content_block:
            text = block.get("text")
            return Reading(output=any(map(block.get, OUTPUT_FIELDS)), text=text if isinstance(text, str) else "")
        if event.message:
            return Reading(usage=_read_usage(event.message.usage))
        return Reading(last=event.type == "message_stop")

    def read_whole(self, body: bytes) -> Reading:
        return Reading(usage=_read_usage(_decode_whole(body).usage))

    def error_body(self, status: int, reason: str, message: str) -> dict[str, Any]:
        other = "request_too_large" if status == 413 else "invalid_request_error" if status < 500 else "api_error"
        error = {"type": ERROR_TYPES.get(status, other), "message": message, "reason": reason}
        return {"type": "error", "error": error}

    def error_event(self, status: int, reason: str, message: str, position: int) -> bytes:
        return b"event: error\n" + super().error_event(status, reason, message, position)


def _read_usage(usage: Any) -> Usage | None:
    if not usage:
        return None
    # Here `input_tokens` leaves out what the cache read or wrote.
    cached = count(usage, "cache_read_input_tokens")
    prompt = (count(usage, "input_tokens") or 0) + (count(usage, "cache_creation_input_tokens") or 0) + (cached or 0)
    return Usage(prompt, count(usage, "output_tokens") or 0, cached)
