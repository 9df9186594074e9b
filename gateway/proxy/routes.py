"""The routes that reach a replica. A path matches byte for byte or not at all, so no spelling reaches another."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from gateway.proxy.dialects.base import Dialect
from gateway.proxy.dialects.completions import Completions
from gateway.proxy.dialects.messages import Messages
from gateway.proxy.dialects.responses import Responses
from gateway.proxy.limits import Rejected

OPENAI, RESPONSES, ANTHROPIC = Completions(), Responses(), Messages()


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    path: str
    dialect: Dialect = OPENAI
    prompt: tuple[str, ...] = ()  # the fields that make the prompt, in the order the engine sees them
    method: bytes = b"POST"
    generates: bool = False
    weightless: bool = False  # no engine work
    optional_usage: bool = False  # a stream has usage only if `stream_options` asks
    form: bool = False
    batched: bool = False  # each of a list of prompts gets its own answer


_INPUT = ("input", "messages")
_RERANK = ("query", "documents")
_SCORE = ("text_1", "text_2", "data_1", "data_2", "queries", "documents", "items")

CHAT = Route("/v1/chat/completions", OPENAI, ("tools", "documents", "messages"), generates=True, optional_usage=True)
COMPLETIONS = Route("/v1/completions", OPENAI, ("prompt",), generates=True, optional_usage=True, batched=True)
CREATE_RESPONSE = Route(
    "/v1/responses", RESPONSES, ("tools", "instructions", "previous_input_messages", "input"), generates=True
)
GET_RESPONSE = Route("/v1/responses/{id}", RESPONSES, method=b"GET", weightless=True)
CANCEL_RESPONSE = Route("/v1/responses/{id}/cancel", RESPONSES, weightless=True)
MODELS = Route("/v1/models", method=b"GET", weightless=True)
VERSION = Route("/version", method=b"GET", weightless=True)
INVOCATIONS = Route("/invocations")  # its body says which kind it is
_POOLING = Route("/pooling", prompt=(*_INPUT, "data"))
_PAIRS = Route("/score", prompt=("query", *_SCORE))

_FIXED = {
    route.path.encode(): route
    for route in (
        CHAT,
        COMPLETIONS,
        CREATE_RESPONSE,
        MODELS,
        VERSION,
        INVOCATIONS,
        _POOLING,
        _PAIRS,
        Route("/v1/chat/completions/batch", prompt=("messages",), generates=True, batched=True),
        Route("/v1/messages", ANTHROPIC, ("tools", "system", "messages"), generates=True),
        Route("/v1/messages/count_tokens", ANTHROPIC, weightless=True),
        Route("/v1/embeddings", prompt=_INPUT),
        Route("/v2/embed", prompt=("texts", "images", "inputs")),
        Route("/classify", prompt=_INPUT),
        Route("/generative_scoring", prompt=("query", "items")),
        Route("/v1/decisions", prompt=("input", "questions")),
        Route("/v1/systemone", prompt=("instructions", "state", "images", "audio", "videos", "questions")),
        Route("/rerank", prompt=_RERANK),
        Route("/v1/rerank", prompt=_RERANK),
        Route("/v2/rerank", prompt=_RERANK),
        Route("/v1/score", prompt=_SCORE),
        Route("/tokenize", weightless=True),
        Route("/detokenize", weightless=True),
        Route("/v1/audio/transcriptions", generates=True, form=True),
        Route("/v1/audio/translations", generates=True, form=True),
    )
}
_INVOKED = {"messages": CHAT, "prompt": COMPLETIONS, "prompt_embeds": COMPLETIONS, "input": _POOLING, "data": _POOLING}
_INVOKED |= dict.fromkeys(("query", "queries", "text_1", "data_1"), _PAIRS)
_STORED = re.compile(rb"/v1/responses/[\w-]{1,1024}(/cancel)?")


def find_route(path: bytes) -> Route | None:
    if route := _FIXED.get(path):
        return route
    if stored := _STORED.fullmatch(path):
        return CANCEL_RESPONSE if stored[1] else GET_RESPONSE
    return MODELS if path.startswith(b"/v1/models/") else None


def stored_path(route: Route, response_id: str) -> bytes | None:
    """None for an id that would lead elsewhere."""
    path = route.path.format(id=response_id).encode()
    return path if find_route(path) is route else None


def invoked(fields: Collection[str], headers: Collection[bytes]) -> Route:
    """The route whose rules apply to a call of /invocations. Raises Rejected.

    vLLM tries the body as each kind in turn, so one that could be two might be measured as one and run as the other.
    """
    if any(name.startswith(b"x-amzn-sagemaker-adapter") for name in headers):  # it would replace the checked model
        raise Rejected(400, "bad_invocation", "Name the adapter in the body's `model`, not in a header.")
    kinds = {route for name, route in _INVOKED.items() if name in fields}
    if len(kinds) != 1:
        raise Rejected(400, "bad_invocation", f"The body needs one kind of prompt, out of: {', '.join(_INVOKED)}.")
    return kinds.pop()


def prefill_only(path: str) -> bool:
    route = _FIXED.get(path.encode(errors="replace"))
    return bool(route and route.prompt and not route.generates)
