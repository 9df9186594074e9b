"""Requests with real text: logged request bodies and ShareGPT conversations. Their token counts are estimates."""

from typing import Any

import msgspec

from gateway.core.prefix import BLOCK_BYTES, PrefixHasher
from loadtest.workload.cells import Numbers
from loadtest.workload.model import Arrival
from loadtest.workload.sheets import BadRowError

BYTES_PER_TOKEN = 4
ASSUMED_OUTPUT_TOKENS = 256  # for a body that sets no cap

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bing", "bard", "model"), "assistant"),
}
_HASHER = PrefixHasher()


def from_body(body: object, arrival_s: float) -> Arrival:
    if not isinstance(body, dict):
        raise BadRowError("a request body must be a JSON object", "body")
    cap = "max_completion_tokens" if body.get("max_completion_tokens") else "max_tokens"
    try:
        output_tokens = Numbers(".").count(body.get(cap) or ASSUMED_OUTPUT_TOKENS)
    except ValueError as error:
        raise BadRowError(error, cap) from None
    try:
        msgspec.json.encode(body)
        text = _prompt_bytes(body)
    except (UnicodeEncodeError, RecursionError):
        raise BadRowError("the body holds half of a surrogate pair, or is nested too deeply") from None
    return Arrival(
        arrival_s,
        _tokens(text),
        output_tokens,
        hash_ids=tuple(_HASHER.chain(b"", text)),
        block_tokens=BLOCK_BYTES // BYTES_PER_TOKEN,
        stream=body.get("stream") is not False,
        body=body,
    )


def from_conversation(turns: object, column: str) -> list[Arrival]:
    """One request for each reply. It carries the conversation so far, and asks for as many tokens as the reply had."""
    if not isinstance(turns, list):
        raise BadRowError("must be a list of turns", column)
    messages: list[dict[str, str]] = []
    requests = []
    for number, turn in enumerate(turns, 1):
        fields = {name.lower(): value for name, value in turn.items()} if isinstance(turn, dict) else {}
        speaker, text = fields.get("from", fields.get("role")), fields.get("value", fields.get("content"))
        if not isinstance(speaker, str) or not isinstance(text, str):
            raise BadRowError(f"turn {number} needs `from` and `value` as text", column)
        role = _ROLES.get(speaker.strip().lower(), "user")
        if role == "assistant" and messages and messages[-1]["role"] == "user":
            body = {"messages": messages.copy(), "max_tokens": _tokens(_bytes(text)), "ignore_eos": True}
            requests.append(from_body(body, 0.0))
        messages.append({"role": role, "content": _bytes(text).decode()})  # scraped text has stray surrogates
    return requests


def _prompt_bytes(body: dict[str, Any]) -> bytes:
    if "messages" not in body:
        prompt = body.get("prompt")
        if not prompt or not isinstance(prompt, str | list):
            raise BadRowError("a request body needs `messages` or a `prompt`", "prompt")
        if isinstance(prompt, list) and all(type(token) is int for token in prompt):
            return b"".join((token % (1 << 32)).to_bytes(BYTES_PER_TOKEN) for token in prompt)
        return _bytes(prompt)
    messages = body["messages"]
    if not messages or not isinstance(messages, list) or not all(isinstance(m, dict) for m in messages):
        raise BadRowError("must be a list of messages", "messages")
    parts = [body.get("tools")]
    for message in messages:
        parts += [message.get("role"), message.get("content"), message.get("tool_calls")]
    return b"".join(_bytes(part) for part in parts if part)


def _bytes(part: object) -> bytes:
    """Inline media is left out: its bytes say nothing about its tokens."""
    if isinstance(part, str):
        return part.encode(errors="replace")
    if isinstance(part, list):
        return b"".join(map(_bytes, part))
    if isinstance(part, dict) and part.get("type") not in (None, "function"):
        return _bytes(str(part.get("text", "")))
    return msgspec.json.encode(part)


def _tokens(text: bytes) -> int:
    return max(1, round(len(text) / BYTES_PER_TOKEN))
