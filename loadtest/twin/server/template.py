"""The stand-in tokenizer and chat template. A token is four bytes of text, and a prompt is kept as those bytes."""

from array import array
from collections.abc import Iterable
from typing import Any

from msgspec.json import encode

TOKEN_BYTES = 4
OPENING = b"<im>"
BILLING = "x-anthropic-billing-header"  # vLLM drops this block of Claude Code's, which may differ in each request
# Where the three APIs keep what a model reads of a message, a block or a tool call.
TEXT_FIELDS = ("text", "thinking", "content", "tool_calls", "function", "name", "arguments", "output")


def token_count(prompt: bytes) -> int:
    return -(-len(prompt) // TOKEN_BYTES)


def token_ids(prompt: bytes) -> list[int]:
    return array("I", _padded(prompt)).tolist()


def render(messages: Iterable[dict[str, Any]]) -> bytes:
    """Three tokens on top of each message. The role comes last, so that an answer continues its prompt exactly."""
    parts: list[bytes] = []
    for message in messages:
        role = str(message.get("role", "tool")).encode()[:TOKEN_BYTES].ljust(TOKEN_BYTES)
        parts += (OPENING, _padded(_text(message).encode()), role, b"<e>\n")
    return b"".join(parts)


def chat_prompt(tools: list[Any] | None, system: object, messages: bytes) -> bytes:
    head = render([{"role": "system", "content": system}]) if system else b""
    return b"".join((_padded(encode(tools)) if tools else b"", head, messages, OPENING))


def _text(node: object) -> str:
    if isinstance(node, str):
        return "" if node.startswith(BILLING) else node
    if isinstance(node, list):
        return "".join(map(_text, node))
    if not isinstance(node, dict):
        return ""
    text = "".join([_text(node[field]) for field in TEXT_FIELDS if field in node])
    return text + encode(node["input"]).decode() if "input" in node else text


def _padded(text: bytes) -> bytes:
    return text + b" " * (-len(text) % TOKEN_BYTES)
