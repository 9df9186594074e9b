"""A record in the terms of OpenTelemetry's semantic conventions for GenAI."""

from collections.abc import Mapping
from functools import lru_cache

from gateway.core.record import Record
from gateway.core.request import Request

Attributes = Mapping[str, str | int | float | bool | None]

OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
}


@lru_cache(maxsize=64)
def operation(route: str) -> tuple[str, str]:
    """Its name, and the provider whose API it is."""
    name = OPERATIONS.get(route) or route.rpartition("/")[2] or "request"
    return name, "anthropic" if route.startswith("/v1/messages") else "openai"


def error_type(record: Record) -> str | None:
    return None if record.outcome == "ok" else record.reason or record.outcome


def metric_attributes(name: str, provider: str, model: str, error: str | None) -> dict[str, str]:
    """Those with few values. `model` is empty unless a replica lists it."""
    attributes = {
        "gen_ai.operation.name": name,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
        "error.type": error,
    }
    return {key: value for key, value in attributes.items() if value}


def span_attributes(record: Record, request: Request | None, model: str) -> Attributes:
    """What is unknown is None."""
    counted = record.outcome == "ok" and not record.estimated
    return {
        **metric_attributes(*operation(record.route or ""), model, error_type(record)),
        "gen_ai.request.stream": record.stream,
        "gen_ai.request.max_tokens": request.max_tokens if request else None,
        "gen_ai.request.choice.count": record.choices if record.choices > 1 else None,
        "gen_ai.response.time_to_first_chunk": record.ttft_ms and record.ttft_ms / 1000,
        "gen_ai.usage.input_tokens": record.input_tokens if counted else None,
        "gen_ai.usage.output_tokens": record.output_tokens if counted else None,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "http.route": record.route,
        "http.response.status_code": record.status,
        "weir.request_id": record.request_id,
        "weir.outcome": record.outcome,
        "weir.replica": record.replica,
        "weir.policy": record.policy,
        "weir.arm": record.arm,
        "weir.tenant": record.tenant,
        "weir.class": record.service_class,
    }
