"""What may leave the fleet. Fields and headers are listed by what passes, so one that vLLM adds later stays here."""

from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from time import time
from typing import Any

from gateway import __version__
from gateway.core.names import Api
from gateway.fleet.backend import Backend
from gateway.proxy.headers import Header, lines

APIS: dict[str, Api] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/responses/{id}": "responses",
    "/v1/responses/{id}/cancel": "responses",
    "/v1/messages": "messages",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
    "/v1/audio/transcriptions": "audio",
    "/v1/audio/translations": "audio",
}
_SAMPLING = "stream stream_options temperature top_p user"
_COMPLETING = f"{_SAMPLING} frequency_penalty logit_bias logprobs max_tokens n presence_penalty seed stop"
_TOOLS = "tools tool_choice metadata service_tier"
_OPENAI = f"{_TOOLS} parallel_tool_calls prompt_cache_key prompt_cache_retention safety_identifier store top_logprobs"
_FIELDS: dict[Api, str] = {
    "chat": f"""{_COMPLETING} {_OPENAI} messages audio function_call functions max_completion_tokens modalities
        prediction reasoning_effort response_format verbosity web_search_options""",
    "completions": f"{_COMPLETING} prompt best_of echo suffix",
    "responses": f"""{_SAMPLING} {_OPENAI} input instructions background include max_output_tokens max_tool_calls
        previous_response_id reasoning text truncation""",
    "messages": f"""{_TOOLS} messages max_tokens output_config stop_sequences stream system temperature thinking
        top_k top_p""",
    "embeddings": "input dimensions encoding_format user",
    "rerank": "query documents top_n return_documents",
    "audio": "file language prompt response_format stream temperature include[] timestamp_granularities[]",
}
FIELDS = {api: frozenset(("model", *names.split())) for api, names in _FIELDS.items()}
# Without one of these the answer would be to another question, so a request that sets it stays in the fleet.
BINDING = frozenset(
    """structured_outputs structural_tag guided_json guided_regex guided_choice guided_grammar allowed_token_ids
    continue_final_message chat_template prompt_embeds prompt_logprobs return_token_ids
    truncate_prompt_tokens""".split()  # noqa: SIM905
)
_PASSED = (b"content-type", b"accept", b"anthropic-version")
DEFAULT_RETRY_AFTER = 1.0


def api_of(path: str, fields: Mapping[str, Any]) -> Api | None:
    """By which an external pool could serve this request."""
    for name in BINDING.intersection(fields):
        if fields[name] is not None and fields[name] is not False:
            return None
    api = APIS.get(path)
    foreign_input = (api == "embeddings" and "messages" in fields) or (api == "chat" and fields.get("documents"))
    return None if foreign_input else api


def request_headers(header: Mapping[bytes, bytes], backend: Backend, api: Api | None) -> bytes:
    passed = [(name, header[name]) for name in _PASSED if name in header]
    if api == "messages" and backend.api_key:
        passed.append((b"x-api-key", backend.api_key.encode()))
    return lines([*passed, (b"user-agent", f"weir/{__version__}".encode())])


def response_headers(received: list[Header]) -> list[Header]:
    """The rest are about the operator's account there."""
    return [pair for pair in received if pair[0] in (b"content-type", b"content-encoding", b"cache-control", b"date")]


def asked_pause(status: int, received: list[Header]) -> float | None:
    """Seconds for which it wants no more requests."""
    header = dict(received)
    for name, unit in (b"retry-after-ms", 0.001), (b"retry-after", 1.0):
        with suppress(KeyError, ValueError):
            return max(0.0, float(header[name]) * unit)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header[b"retry-after"].decode()).timestamp() - time())
    return DEFAULT_RETRY_AFTER if status == 429 else None
