"""The request bodies: a chat's, and a coding agent's."""

import json
from collections.abc import Iterator
from itertools import count
from random import Random
from typing import Any

from msgspec import Raw
from msgspec.json import encode

CHAT_BYTES = 5000
AGENT_BYTES = (200_000, 300_000)  # a session's first and last body
TOOLS = 16
_PROSE = "Read the file before you change it, and keep to the style of the code around it. "
_serial = count()


def chat(model: str, max_tokens: int, stream: bool) -> bytes:
    """A 5 KB prompt: a fifth is shared by all, and the rest is its own."""
    text = ("You are a helpful assistant. " * 35 + f"Question {next(_serial)} of many. " * 250)[:CHAT_BYTES]
    messages = [{"role": "user", "content": text}]
    return json.dumps({"model": model, "messages": messages, "max_tokens": max_tokens, "stream": stream}).encode()


def questions(model: str) -> Iterator[bytes]:
    while True:
        yield chat(model, 16, stream=False)


def agent_turns(model: str) -> Iterator[bytes]:
    """One session after another, 250 KB a turn on average. Each turn adds a tool call and its result to the last.

    All sessions share the system prompt and the tools, which come to 40 KB.
    """
    tools = Raw(encode([_tool(number) for number in range(TOOLS)]))
    while True:
        session = next(_serial)
        random = Random(session)
        task = {"role": "user", "content": f"Task {session}: make the tests pass."}
        messages = [Raw(encode(message)) for message in ({"role": "system", "content": _PROSE * 150}, task)]
        size = len(tools) + sum(map(len, messages))
        while size < AGENT_BYTES[1]:
            step = [Raw(encode(message)) for message in _step(f"{session}_{len(messages)}", random.randint(5, 90))]
            messages += step
            size += sum(map(len, step))
            if size >= AGENT_BYTES[0]:
                yield encode({"model": model, "messages": messages, "tools": tools, "max_tokens": 16, "stream": False})


def _tool(number: int) -> dict[str, Any]:
    properties = {name: {"type": "string", "description": _PROSE} for name in ("path", "pattern", "text")}
    parameters = {"type": "object", "properties": properties, "required": ["path"]}
    function = {"name": f"tool_{number}", "description": _PROSE * 16, "parameters": parameters}
    return {"type": "function", "function": function}


def _step(name: str, lines: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """A call that reads a file, and the source code that it returns."""
    function = {"name": "tool_0", "arguments": json.dumps({"path": f"src/part_{name}.py"})}
    call = {"id": f"call_{name}", "type": "function", "function": function}
    code = f'    totals["part_{name}"] = add(rows[start:end], {{"unit": unit}})\n' * lines
    return (
        {"role": "assistant", "content": "I will read the next file.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": code},
    )
