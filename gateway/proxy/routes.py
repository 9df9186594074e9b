"""The routes that reach a replica. A path matches byte for byte or not at all, so no spelling reaches another."""

import re
from dataclasses import dataclass

from gateway.proxy.dialects.base import Dialect
from gateway.proxy.dialects.completions import Completions
from gateway.proxy.dialects.messages import Messages
from gateway.proxy.dialects.responses import Responses

OPENAI, RESPONSES, ANTHROPIC = Completions(), Responses(), Messages()


@dataclass(frozen=True, slots=True)
class Route:
    path: str
    dialect: Dialect = OPENAI
    prompt: tuple[str, ...] = ()  # the fields that make the prompt, in the order the engine sees them
    method: bytes = b"POST"
    generates: bool = False
    weightless: bool = False  # no engine work
    optional_usage: bool = False  # a stream has usage only if `stream_options` asks
    form: bool = False


_RERANK = ("query", "documents")
_SCORE = ("text_1", "text_2", "data_1", "data_2", "queries", "documents", "items")

CHAT = Route("/v1/chat/completions", OPENAI, ("tools", "documents", "messages"), generates=True, optional_usage=True)
COMPLETIONS = Route("/v1/completions", OPENAI, ("prompt",), generates=True, optional_usage=True)
CREATE_RESPONSE = Route("/v1/responses", RESPONSES, ("tools", "instructions", "input"), generates=True)
GET_RESPONSE = Route("/v1/responses/{id}", RESPONSES, method=b"GET", weightless=True)
CANCEL_RESPONSE = Route("/v1/responses/{id}/cancel", RESPONSES, weightless=True)
MODELS = Route("/v1/models", method=b"GET", weightless=True)

_FIXED = {
    route.path.encode(): route
    for route in (
        CHAT,
        COMPLETIONS,
        CREATE_RESPONSE,
        MODELS,
        Route("/v1/messages", ANTHROPIC, ("tools", "system", "messages"), generates=True),
        Route("/v1/messages/count_tokens", ANTHROPIC, weightless=True),
        Route("/v1/embeddings", prompt=("input", "messages")),
        Route("/rerank", prompt=_RERANK),
        Route("/v1/rerank", prompt=_RERANK),
        Route("/v2/rerank", prompt=_RERANK),
        Route("/score", prompt=_SCORE),
        Route("/v1/score", prompt=_SCORE),
        Route("/tokenize", weightless=True),
        Route("/v1/audio/transcriptions", generates=True, form=True),
        Route("/v1/audio/translations", generates=True, form=True),
    )
}
_STORED = re.compile(rb"/v1/responses/[\w-]{1,256}(/cancel)?")


def find_route(path: bytes) -> Route | None:
    if route := _FIXED.get(path):
        return route
    if stored := _STORED.fullmatch(path):
        return CANCEL_RESPONSE if stored[1] else GET_RESPONSE
    return MODELS if path.startswith(b"/v1/models/") else None
