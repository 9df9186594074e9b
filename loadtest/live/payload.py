"""The JSON that is sent for a request."""

from typing import Any, NamedTuple

import msgspec

from loadtest.live.endpoint import CLASSIC_APIS, PATHS, ServedModel
from loadtest.live.prompts import prompt
from loadtest.workload.model import Arrival

# Not every server takes these, and load can be sent without them.
OPTIONAL_FIELDS = ("ignore_eos", "stream_options", "cache_salt", "min_tokens")
_APIS = {path: api for api, path in PATHS.items()}

Messages = list[dict[str, Any]]


class Payload(NamedTuple):
    path: str
    body: bytes
    stream: bool
    choices: int
    forced: bool  # the answer should have exactly the request's output tokens
    headers: bytes = b""


def payload(
    request: Arrival, index: int, server: ServedModel, salt: bytes, messages: Messages | None = None
) -> Payload:
    api = server.api
    if messages:
        fields = _conversation_fields(api, messages) | _length_fields(request, server)
    elif request.body is None:
        # Our words need no escaping, and a long prompt is not worth scanning for it.
        text = msgspec.Raw(b'"%b"' % prompt(request, index, salt, server.counting))
        fields = prompt_fields(server.api, text) | _length_fields(request, server)
    else:
        own_salt = str(request.body.get("cache_salt", "") if request.hash_ids else index)  # no hashes, no sharing
        fields = request.body | {"cache_salt": (salt.decode() + own_salt)[:128]}
        api = _APIS.get(request.route or "") or ("chat" if "messages" in fields else "completions")
    forced = request.body is None or bool(fields.get("ignore_eos") or "sim_output_tokens" in fields)
    body = complete(fields, server, api, stream=request.stream)
    choices = body.get("n")
    return Payload(
        path=PATHS[api],
        body=msgspec.json.encode(body),
        stream=bool(body.get("stream")),
        choices=choices if isinstance(choices, int) and choices > 1 else 1,
        forced=forced,
        headers=_session_headers(request.session, salt) if server.endpoint.name_sessions else b"",
    )


def prompt_fields(api: str, text: object) -> dict[str, Any]:
    return {"prompt": text} if api == "completions" else _conversation_fields(api, [{"role": "user", "content": text}])


def _conversation_fields(api: str, messages: Messages) -> dict[str, Any]:
    if api == "completions":
        return {"prompt": "".join(message["content"] for message in messages)}
    return {"input": messages, "store": False} if api == "responses" else {"messages": messages}


def _session_headers(session: str | None, salt: bytes) -> bytes:
    main, _, subagent = (session or "").encode().partition(b"/")
    headers = b"x-claude-code-session-id: %b-%b\r\n" % (salt, main) if main else b""
    return headers + (b"x-claude-code-agent-id: %b\r\n" % subagent if subagent else b"")


def forcing_fields(api: str, tokens: int) -> dict[str, Any]:
    """For an answer of exactly this length. vLLM's Messages API has no `ignore_eos`."""
    return _cap_field(api, tokens) | ({"min_tokens": tokens} if api == "messages" else {"ignore_eos": True})


def complete(fields: dict[str, Any], server: ServedModel, api: str, *, stream: bool) -> dict[str, Any]:
    """With the model, streaming and the user's extra fields."""
    extra = server.endpoint.extra_body
    body = {**fields, "model": server.model, "stream": stream, "stream_options": {"include_usage": True}, **extra}
    unwanted = {name for name, value in extra.items() if value is None} | server.rejected_fields
    if not body["stream"] or api not in CLASSIC_APIS:
        unwanted.add("stream_options")
    return {name: value for name, value in body.items() if name not in unwanted}


def _cap_field(api: str, tokens: int) -> dict[str, Any]:
    return {"max_output_tokens" if api == "responses" else "max_tokens": tokens}


def _length_fields(request: Arrival, server: ServedModel) -> dict[str, Any]:
    cap = server.endpoint.max_tokens
    if cap is None:
        return forcing_fields(server.api, request.output_tokens)
    if server.max_model_len:
        cap = min(cap, server.max_model_len - request.input_tokens)
    fields = _cap_field(server.api, cap)
    if (token := server.endpoint.end_token) is not None:
        # vLLM bars stop tokens until `min_tokens` are out. The bias then makes this one next, and it counts as output.
        fields |= {"min_tokens": min(request.output_tokens, cap) - 1, "logit_bias": {str(token): 100}}
        fields |= {"stop_token_ids": [token], "include_stop_str_in_output": True}
    if token is None or server.simulated:
        fields["sim_output_tokens"] = request.output_tokens
    return fields
