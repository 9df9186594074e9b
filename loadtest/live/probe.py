"""Before any load: which model the server has, which API it takes, and how it counts a prompt."""

import os
from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

import httpx
import msgspec

from gateway.core.errors import InputError
from gateway.core.record import SIMULATED_OWNER
from gateway.fleet.backend import Backend
from gateway.fleet.scrape import Card, context_limit, read_models
from gateway.proxy.dialects.base import count
from loadtest.known_error import KnownError, largest_error
from loadtest.live.answer import Answer, error_message
from loadtest.live.endpoint import CLASSIC_APIS, PATHS, Counting, Endpoint, ServedModel
from loadtest.live.payload import OPTIONAL_FIELDS, complete, forcing_fields, prompt_fields
from loadtest.live.prompts import words

PROBE_TIMEOUT_S = 15.0
_UNCOUNTED = "Prompts may miss their token counts by a template's length: {}."
_BY_MIN_TOKENS = "The Messages API has no ignore_eos, so lengths are forced with min_tokens, which vLLM 0.35 honours."


class _RejectedError(Exception):
    """The server answered a probe, but not with a completion."""

    def __init__(self, response: httpx.Response) -> None:
        super().__init__(f"{response.url} answered {response.status_code}: {error_message(response.content)}")
        self.status, self.text = response.status_code, response.text


def probe(endpoint: Endpoint) -> ServedModel:
    """Raises InputError where load would be pointless. A server that is merely failing is what a test may be for."""
    if endpoint.end_token is not None and endpoint.api not in (None, *CLASSIC_APIS):
        raise InputError(f"--end-token needs both min_tokens and logit_bias, and vLLM's {endpoint.api} API lacks one")
    backends = endpoint.backends()
    listed = [_list_models(backend, endpoint) for backend in backends]
    server = _identify(endpoint, listed[0], backends[0].url)
    if endpoint.api == "messages" and endpoint.max_tokens is None:
        server = _noting(server, _BY_MIN_TOKENS)
    with _client(backends[0], endpoint) as client:
        try:
            return _by_tokenizing(client, server) or _by_generating(client, server)
        except httpx.HTTPError as error:
            return _noting(server, _UNCOUNTED.format(f"the server did not answer a probe ({type(error).__name__})"))


def _client(backend: Backend, endpoint: Endpoint) -> httpx.Client:
    """Like the load, it goes straight to the server, past any proxy in the environment."""
    timeout = min(PROBE_TIMEOUT_S, endpoint.timeout_s)
    verify = backend.tls or False  # plain HTTP need not wait for certificates to load
    return httpx.Client(base_url=backend.url, headers=backend.headers, verify=verify, timeout=timeout, trust_env=False)


def _list_models(backend: Backend, endpoint: Endpoint) -> list[Card]:
    with _client(backend, endpoint) as client:
        try:
            response = client.get("/v1/models")
        except httpx.TimeoutException:
            raise InputError(f"{backend.url} did not answer within {client.timeout.read:g} s") from None
        except httpx.HTTPError as error:
            hint = "; name the issuer's certificate in SSL_CERT_FILE" if "CERTIFICATE" in str(error) else ""
            raise InputError(f"cannot reach {backend.url}: {error}{hint}") from None
    if response.status_code == 401:
        raise _unauthorised(backend.url, endpoint)
    return read_models(response.content)


def _unauthorised(url: object, endpoint: Endpoint) -> InputError:
    return InputError(f"{url} refused the API key (401)" if endpoint.api_key else f"{url} needs an --api-key (401)")


def _identify(endpoint: Endpoint, cards: list[Card], url: str) -> ServedModel:
    names = list(dict.fromkeys(card["id"] for card in cards))
    if not endpoint.model and len(names) != 1:
        found = f"serves {', '.join(map(repr, names[:20]))}" if names else "lists no model at /v1/models"
        raise InputError(f"{url} {found}; name one with --model")
    model = endpoint.model or names[0]
    own = [card for card in cards if card["id"] == model]
    parents = [card for card in cards if any(card["id"] == adapter.get("parent") for adapter in own)]
    return ServedModel(
        endpoint,
        model,
        endpoint.api or "completions",
        endpoint.max_model_len or context_limit(own) or context_limit(parents),
        simulated=any(card.get("owned_by") == SIMULATED_OWNER for card in own),
        estimated=largest_error(_known_error(card) for card in own if card.get("owned_by") == SIMULATED_OWNER),
    )


def _known_error(card: Card) -> KnownError | None:
    try:
        return msgspec.convert(card.get("estimated"), KnownError)
    except msgspec.ValidationError:
        return None


def _by_tokenizing(client: httpx.Client, server: ServedModel) -> ServedModel | None:
    """Preferred, since it leaves nothing in the server's metrics. A 405 shows that the route is there."""
    answers: list[Any] = []
    api = server.api if server.api in CLASSIC_APIS else "chat"  # vLLM renders the others as chats

    def tokens(text: str) -> int | None:
        response = client.post("/tokenize", json={"model": server.model, **prompt_fields(api, text)})
        answers.append(response.raise_for_status().json())
        return count(answers[-1], "count")

    try:
        counting = _calibrate(tokens, server)
        if counting is None or client.get(PATHS[server.api]).status_code != 405:
            return None
    except (httpx.HTTPError, ValueError):
        return None
    return replace(server, counting=counting, max_model_len=server.max_model_len or count(answers[0], "max_model_len"))


def _by_generating(client: httpx.Client, server: ServedModel) -> ServedModel:
    """Text completions come first: a chat template makes the shortest prompts too long."""
    rejections: dict[str, _RejectedError] = {}
    for api in [server.endpoint.api] if server.endpoint.api else CLASSIC_APIS:
        try:
            return _calibrate_api(client, replace(server, api=api))
        except _RejectedError as rejection:
            if rejection.status == 401:
                raise _unauthorised(client.base_url, server.endpoint) from None
            if rejection.status == 429 or rejection.status > 501:
                return _noting(replace(server, api=api), _UNCOUNTED.format(rejection))
            rejections[api] = rejection
    for api, failure in rejections.items():
        if failure.status == 500:  # the route is there, and no other did better
            return _noting(replace(server, api=api), _UNCOUNTED.format(failure))
    causes = "; ".join(map(str, rejections.values()))
    raise InputError(f"the server takes no request for model {server.model!r}: {causes}")


def _generate(client: httpx.Client, server: ServedModel, text: str) -> Answer:
    fields = prompt_fields(server.api, text) | forcing_fields(server.api, 1) | {"cache_salt": "probe"}
    path = PATHS[server.api]
    deadline = monotonic() + PROBE_TIMEOUT_S  # keep-alive comments would hold off the client's own timeout for ever
    with client.stream("POST", path, json=complete(fields, server, server.api, stream=True)) as response:
        if response.status_code != 200:
            response.read()
            raise _RejectedError(response)
        answer = Answer(path, streamed="json" not in response.headers.get("content-type", ""))
        for data in response.iter_bytes():
            answer.feed(data, 0.0)
            if answer.meter.complete or monotonic() > deadline:
                break
    answer.close(0.0)
    return answer


def _calibrate_api(client: httpx.Client, server: ServedModel) -> ServedModel:
    def tokens(text: str) -> int | None:
        usage = _generate(client, server, text).usage
        return usage.input_tokens if usage else None

    try:
        counting = _calibrate(tokens, server)
    except _RejectedError as rejection:
        named = {name for name in OPTIONAL_FIELDS if name in rejection.text} - server.rejected_fields
        if rejection.status not in (400, 422) or not named:
            raise
        server = replace(server, rejected_fields=server.rejected_fields | named)
        return _calibrate_api(client, _noting(server, f"The server rejects {', '.join(sorted(named))}; sending none."))
    if counting is None:
        return _noting(server, _UNCOUNTED.format("the server reported no usable token counts"))
    return replace(server, counting=counting)


def _calibrate(tokens: Callable[[str], int | None], server: ServedModel) -> Counting | None:
    """A line through the counts of a short prompt and a longer one."""
    short, long = 4, max(8, min(244, (server.max_model_len or 2048) // 5))
    few = tokens(words(os.urandom(short)).decode())
    many = few and tokens(words(os.urandom(long)).decode())
    if not few or not many or many - few < (long - short) / 10:
        return None
    per_word = (many - few) / (long - short)
    if abs(per_word - 1) < 0.01:  # a template that trims the prompt may split its first word
        return Counting(min(few - short, many - long), 1.0)
    return Counting(few - short * per_word, per_word)


def _noting(server: ServedModel, note: str) -> ServedModel:
    return replace(server, notes=(*server.notes, note))
