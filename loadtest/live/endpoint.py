"""Where load goes: what the user says of the server, and what a probe finds out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gateway.core.errors import InputError
from gateway.fleet.backend import Backend, parse_backend
from loadtest.known_error import KnownError

PATHS = {
    "completions": "/v1/completions",
    "chat": "/v1/chat/completions",
    "messages": "/v1/messages",
    "responses": "/v1/responses",
}
CLASSIC_APIS = ("completions", "chat")  # those that are tried unasked


@dataclass(frozen=True)
class Endpoint:
    urls: tuple[str, ...]  # requests go to each in turn
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # a null takes that field out
    api: str | None = None  # a key of PATHS; None takes the first classic one that works
    timeout_s: float = 60.0  # of silence
    max_tokens: int | None = None  # one cap for all requests, in place of forced lengths
    end_token: int | None = None  # forces lengths under that cap
    max_model_len: int | None = None  # for a server that does not state its own
    name_sessions: bool = False  # agents send Claude Code's headers
    class_keys: Mapping[str, str] = field(default_factory=dict, repr=False)  # a service class's own API key

    def backends(self, service_class: str | None = None) -> list[Backend]:
        key = self.class_keys.get(service_class or "", self.api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("the API key may hold only printable ASCII")
        return [parse_backend(_without_route(url), key or None) for url in self.urls]


@dataclass(frozen=True)
class Counting:
    """The server counts a prompt of n of our words as `fixed` + `per_word` * n tokens."""

    fixed: float = 0.0
    per_word: float = 1.0


@dataclass(frozen=True)
class ServedModel:
    endpoint: Endpoint
    model: str
    api: str = "completions"
    max_model_len: int | None = None
    counting: Counting = Counting()
    rejected_fields: frozenset[str] = frozenset()
    simulated: bool = False
    estimated: KnownError | None = None
    notes: tuple[str, ...] = ()


def _without_route(url: str) -> str:
    return re.sub(r"/(chat/)?completions$|(?<=/v1)/(messages|responses)$", "", url.strip().rstrip("/"))
