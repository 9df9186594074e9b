"""Requests with real text: logged request bodies and ShareGPT conversations. Their token counts are estimates."""

from typing import Any

import msgspec

from gateway.core.prefix import BLOCK_BYTES, PrefixHasher
from gateway.proxy.prompt import BILLING_LINE
from gateway.proxy.routes import CHAT, COMPLETIONS, CREATE_RESPONSE, Route, find_route
from loadtest.workload.cells import Numbers, shown
from loadtest.workload.formats import RESPONSES_FIELDS
from loadtest.workload.model import Arrival
from loadtest.workload.sheets import BadRowError

BYTES_PER_TOKEN = 4
ASSUMED_OUTPUT_TOKENS = 256  # for a body that sets no cap

_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bing", "bard", "model"), "assistant"),
}
_CAPS = {  # of the routes that are replayed as they are
    CHAT.path: ("max_completion_tokens", "max_tokens"),
    COMPLETIONS.path: ("max_completion_tokens", "max_tokens"),
    CREATE_RESPONSE.path: ("max_output_tokens",),
    "/v1/messages": ("max_tokens",),
}
_LENGTHS = ("output_length", "output_tokens")  # a cap, in AIPerf's and vLLM's data sets
_NOT_SENT = ("session_id", "delay", "background")  # a response in the background would end at once
_ANTHROPIC_FIELDS = {"system", "stop_sequences", "anthropic_version"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "redacted_thinking")
_TEXT_FIELDS = ("role", "text", "thinking", "summary", "content", "tool_calls", "input", "arguments", "output")
_HASHER = PrefixHasher()


def from_logged(body: object, url: str | None, arrival_s: float) -> Arrival | None:
    """None for a request that no engine works on."""
    if not isinstance(body, dict):
        raise BadRowError("a request body must be a JSON object", "body")
    route = _route(url) if url else _likely_route(body)
    if route.weightless:
        return None
    if route.generates and route.path not in _CAPS:
        raise BadRowError(f"weir cannot replay {route.path!r}")
    for name in ("previous_response_id", "conversation"):
        if body.get(name) and route is CREATE_RESPONSE:
            raise BadRowError("its prompt goes on from one that the server stored, which the file lacks", name)
    if body.get("message_mode") == "delta":
        raise BadRowError("each row must have its whole conversation", "message_mode")
    sent = {name: value for name, value in body.items() if name not in (*_LENGTHS, *_NOT_SENT)}
    if route.generates and (length := next(filter(None, map(body.get, _LENGTHS)), None)):
        sent.setdefault(_CAPS[route.path][-1], length)
    return _arrival(sent, route, arrival_s)


def _route(url: str) -> Route:
    """A host, a proxy's prefix, a query and the lack of /v1 make no difference."""
    parts = url.partition("?")[0].strip("/ ").encode(errors="replace").split(b"/")[-4:]
    for start in range(len(parts)):
        path = b"/".join([b"", *parts[start:]])
        if (route := find_route(path) or find_route(b"/v1" + path)) and (route.prompt or route.weightless):
            return route
    raise BadRowError(f"weir cannot replay {shown(url)}")


def _likely_route(body: dict[str, Any]) -> Route:
    """Where a body fits two APIs that treat it alike, the older is taken."""
    if "messages" in body:
        messages, tools = _objects(body["messages"]), _objects(body.get("tools"))
        blocks = [block for message in messages for block in _objects(message.get("content"))]
        anthropic = body.keys() & _ANTHROPIC_FIELDS or any("input_schema" in tool for tool in tools)
        anthropic = anthropic or any("source" in block or block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
        return _route("/v1/messages") if anthropic else CHAT
    if "prompt" in body or "input" not in body:
        return COMPLETIONS
    if body.keys() & {*RESPONSES_FIELDS, "temperature"} or _objects(body["input"]):
        return CREATE_RESPONSE
    if isinstance(body["input"], list) or body.keys() & {"encoding_format", "dimensions"}:
        return _route("/v1/embeddings")
    raise BadRowError('this may be for Responses or an embedding; add "url", such as "/v1/responses"', "input")


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _arrival(body: dict[str, Any], route: Route, arrival_s: float) -> Arrival:
    cap = next((name for name in _CAPS.get(route.path, ()) if body.get(name)), None)
    try:
        output_tokens = Numbers(".").count(body[cap]) if cap else ASSUMED_OUTPUT_TOKENS
    except ValueError as error:
        raise BadRowError(error, cap) from None
    try:
        msgspec.json.encode(body)
        text = _prompt_bytes(body, route)
    except (UnicodeEncodeError, RecursionError):
        raise BadRowError("the body holds half of a surrogate pair, or is nested too deeply") from None
    if not route.generates:
        return Arrival(arrival_s, _tokens(text), 1)
    return Arrival(
        arrival_s,
        _tokens(text),
        output_tokens,
        hash_ids=tuple(_HASHER.chain(b"", text)),
        block_tokens=BLOCK_BYTES // BYTES_PER_TOKEN,
        stream=body.get("stream") is not False,
        body=body,
        route=route.path,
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
            requests.append(_arrival(body, CHAT, 0.0))
        messages.append({"role": role, "content": _bytes(text).decode()})  # scraped text has stray surrogates
    return requests


def _prompt_bytes(body: dict[str, Any], route: Route) -> bytes:
    last = route.prompt[-1]
    needed = (last,) if route.generates else route.prompt
    if last == "messages" and route.generates:
        if not body.get(last) or body[last] != _objects(body[last]):
            raise BadRowError("must be a list of messages", last)
    elif not any(body.get(name) and isinstance(body[name], str | list) for name in needed):
        raise BadRowError(f"a request body for {route.path} needs `{needed[0]}`", needed[0])
    parts = ((name, body[name]) for name in route.prompt if body.get(name))
    return b"".join(msgspec.json.encode(part) if name == "tools" else _bytes(part) for name, part in parts)


def _bytes(part: object) -> bytes:
    """Inline media is left out: its bytes say nothing about its tokens."""
    if isinstance(part, str):
        return b"" if part.startswith(BILLING_LINE) and "\n" not in part else part.encode(errors="replace")
    if type(part) is int:  # a token's id
        return (part % (1 << 32)).to_bytes(BYTES_PER_TOKEN)
    if isinstance(part, list):
        return b"".join(map(_bytes, part))
    if isinstance(part, dict) and ("role" in part or part.get("type") not in (None, "function")):
        return b"".join(_bytes(part[name]) for name in _TEXT_FIELDS if part.get(name))
    return msgspec.json.encode(part)


def _tokens(text: bytes) -> int:
    return max(1, round(len(text) / BYTES_PER_TOKEN))
