"""OpenAI's chat and text completions. Embeddings, rerank, score, tokenize and audio share their usage and errors."""

from typing import Any

import msgspec

from gateway.core.request import Usage
from gateway.proxy.dialects.base import Dialect, Fault, Reading, count, read_fault

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}
ERROR_STATUSES = {name: status for status, name in ERROR_TYPES.items()}


class Choice(msgspec.Struct, gc=False):
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class Chunk(msgspec.Struct, gc=False):
    id: Any = None
    choices: list[Choice] | None = None
    usage: Any = None
    error: Any = None
    delta: Any = None  # OpenAI's own transcription events


class Whole(msgspec.Struct, gc=False):
    usage: Any = None
    meta: Any = None  # Cohere's embeddings have their usage here


_decode_chunk = msgspec.json.Decoder(Chunk).decode
_decode_whole = msgspec.json.Decoder(Whole).decode


class Completions(Dialect):
    def read_event(self, data: bytes) -> Reading:
        if data == b"[DONE]":
            return Reading(last=True)
        chunk = _decode_chunk(data)
        if chunk.error:
            return Reading(fault=read_fault(chunk.error, ERROR_STATUSES))
        reading = Reading(output=bool(chunk.delta), id=chunk.id if isinstance(chunk.id, str) else None)
        if chunk.usage:
            reading.usage = _read_usage(chunk.usage)
            reading.usage_only = not chunk.choices
        for choice in chunk.choices or ():
            _read_choice(choice, reading)
        return reading

    def read_whole(self, body: bytes) -> Reading:
        whole = _decode_whole(body)
        if not whole.usage and isinstance(whole.meta, dict):
            billed = sum(count(whole.meta.get("billed_units"), kind) or 0 for kind in ("input_tokens", "image_tokens"))
            return Reading(usage=Usage(billed, 0))
        return Reading(usage=_read_usage(whole.usage))

    def error_body(self, status: int, reason: str, message: str) -> dict[str, Any]:
        kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": message, "type": kind, "param": None, "code": status, "reason": reason}}


def _read_choice(choice: Choice, reading: Reading) -> None:
    if choice.text:
        reading.output, reading.text = True, choice.text
    elif choice.delta:
        filled = [name for name, value in choice.delta.items() if value and name != "role"]
        reading.output |= bool(filled)
        if filled == ["content"] and isinstance(choice.delta["content"], str):
            reading.text = choice.delta["content"]
    if choice.finish_reason in ("abort", "error"):
        reading.fault = Fault(500, "The replica aborted the request.", disguised=True)
    elif choice.finish_reason:
        reading.finishes += 1


def _read_usage(usage: Any) -> Usage | None:
    prompt = count(usage, "prompt_tokens")
    if prompt is None and (given := read_input_usage(usage)):
        return given
    if prompt is None:
        prompt = count(usage, "total_tokens")  # all that rerank reports
    if prompt is None:
        return None
    details = usage.get("prompt_tokens_details")
    cached = count(details, "cached_tokens") if details else None
    return Usage(prompt, count(usage, "completion_tokens") or 0, cached)


def read_input_usage(usage: Any) -> Usage | None:
    """As Responses and decisions give it."""
    prompt = count(usage, "input_tokens")
    if prompt is None:
        return None
    cached = count(usage.get("input_tokens_details"), "cached_tokens")
    return Usage(prompt, count(usage, "output_tokens") or 0, cached)
