"""The checks of one server, in the order in which they depend on each other."""

from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

import httpx

from gateway.core.errors import suggestion
from gateway.doctor.findings import Examined, Finding
from gateway.doctor.generation import check_full_context, check_streaming
from gateway.doctor.offloading import check_offloading
from gateway.fleet.backend import Backend
from gateway.fleet.probe import Prober, ProbeResult
from gateway.fleet.scrape import context_limit, read_models, read_page

METRICS_TIMEOUT = 5.0
MODELS_TIMEOUT = 10.0


@dataclass(frozen=True)
class Wanted:
    model: str | None
    timeout: float
    full_context: bool
    paid: bool  # an external pool may be asked to generate


async def examine(backend: Backend, wanted: Wanted) -> Examined:
    server = Examined(backend.url)
    prober = Prober()  # the gateway's own, so that what passes here will pass there
    try:
        listing = await prober.ask(backend, "/v1/models", min(wanted.timeout, MODELS_TIMEOUT))
        server.findings.append(_check_access(server, backend, listing, wanted.model))
        if server.findings[-1].level == "fail":
            return server
        health = await prober.ask(backend, "/health", min(wanted.timeout, MODELS_TIMEOUT))
        metrics = await prober.ask(backend, "/metrics", min(wanted.timeout, METRICS_TIMEOUT))
    finally:
        prober.hang_up()
    if health.failed:
        change = "Wait for the model to load; if it has, read the server's log and restart it."
        server.findings.append(Finding("fail", "health", f"/health gave {health}", change))
    server.page = read_page(metrics.body if metrics.status == 200 else b"")
    server.findings += [_check_context(server), _check_metrics(server, metrics), *_check_cache(server)]
    server.findings += check_offloading(server)
    server.findings += [finding async for finding in _check_generation(server, backend, wanted)]
    return server


async def examine_external(backend: Backend, models: Collection[str], wanted: Wanted, *, chats: bool) -> Examined:
    """Listing its models is free. Not every provider has the list, or puts all its models there."""
    server, prober = Examined(backend.url), Prober()
    try:
        listing = await prober.ask(backend, "/v1/models", min(wanted.timeout, MODELS_TIMEOUT))
    finally:
        prober.hang_up()
    access = _check_access(server, backend, listing, None)
    if access.check != "models":
        server.findings.append(access._replace(change="Check this backend's url, api_key and ca_file under pools."))
        return server
    if not models:
        change = "Add the pool to a model's `pools` or `overflow`."
        server.findings.append(Finding("warn", "models", "no model lists this pool, so it gets nothing", change))
    for model in models:
        if model in server.listed:
            server.findings.append(Finding("ok", "models", f"reachable and authorised; lists {model}"))
        else:
            path = backend.base_path + backend.route("/v1/models")
            fix = suggestion(model, sorted(server.listed)) if server.listed else f"{path} gave {listing}"
            change = "Set the pool's `model` to the provider's name for it; --paid tries it."
            server.findings.append(Finding("warn", "models", f"does not list {model}; {fix[:300]}", change))
        if wanted.paid and chats:
            async with _client(backend) as client:
                server.findings.append(await check_streaming(client, model, wanted.timeout, external=True))
        else:
            why = "the pool does not speak chat" if wanted.paid else "it may cost money; --paid sends a short request"
            server.findings.append(Finding("ok", "streaming", f"not tried: {why}"))
    return server


def _check_access(server: Examined, backend: Backend, answer: ProbeResult, model: str | None) -> Finding:
    if not answer.status:
        change = "Check the host, port and scheme, that the server has started, and that it listens beyond loopback."
        if "certificate" in answer.error.lower():
            change = "Name the certificate's authority with --backend-ca-file."
        return Finding("fail", "reachable", f"cannot be reached: {answer}", change)
    if answer.status in (401, 403):
        found = "the key is not authorised" if backend.api_key else "a request without a key is not authorised"
        change = "Set --backend-api-key or WEIR_BACKEND_API_KEY to the value of the server's --api-key."
        return Finding("fail", "authorised", f"{found} ({answer})", change)
    cards = read_models(answer.body) if answer.status == 200 else []
    if not cards:
        change = "Give the root URL of an OpenAI-compatible server, once its model has loaded."
        return Finding("fail", "models", f"/v1/models lists no model ({answer})", change)
    # A LoRA adapter names its parent, and may be loaded on some replicas only.
    server.models = [card["id"] for card in cards if not card.get("parent")] or [cards[0]["id"]]
    server.listed = {card["id"] for card in cards}
    server.context = context_limit(cards)
    names = ", ".join(card["id"] for card in cards)
    if model and all(card["id"] != model for card in cards):
        change = f"Start it with --served-model-name {model}, or take it off the list."
        return Finding("fail", "models", f"serves {names}, not {model}", change)
    return Finding("ok", "models", f"reachable and authorised; serves {names}")


def _check_context(server: Examined) -> Finding:
    if server.context is None:
        change = "Give every replica the same limit: the gateway cannot tell which has room for a long prompt."
        return Finding("warn", "context", "/v1/models states no max_model_len", change)
    return Finding("ok", "context", f"{server.context:,} tokens")


def _check_metrics(server: Examined, answer: ProbeResult) -> Finding:
    if server.page.has_load:
        return Finding("ok", "metrics", f"{server.page.running or 0:g} running, {server.page.waiting or 0:g} waiting")
    return Finding(
        "warn",
        "metrics",
        f"/metrics has no load figures ({answer}), so the gateway will see only its own requests",
        "Start vLLM without --disable-log-stats, SGLang with --enable-metrics or llama.cpp with --metrics, "
        "and let /metrics through any proxy.",
    )


def _check_cache(server: Examined) -> list[Finding]:
    findings = []
    dtype, tokens = server.cache_dtype, server.kv_tokens
    if tokens:
        found = f"{tokens:,} tokens, dtype {dtype or 'not reported'}"
        if server.context and tokens < server.context:
            change = "Lower --max-model-len, or enlarge the cache with --kv-cache-dtype fp8 or more GPUs."
            findings.append(Finding("fail", "cache", f"{found}: less than one full context", change))
        else:
            room = f"; room for {tokens / server.context:.1f} full contexts" if server.context else ""
            findings.append(Finding("ok", "cache", found + room))
    elif server.page.has_load:
        change = "Set --max-inflight on the gateway, which cannot tell when this cache is full."
        findings.append(Finding("warn", "cache", "the KV cache's size is not reported", change))
    if dtype and not dtype.startswith("fp8") and any("fp8" in name.lower() for name in server.models):
        change = "Unless the checkpoint asks for an FP8 cache itself, --kv-cache-dtype fp8 doubles the KV tokens."
        findings.append(Finding("warn", "cache", f"the model is named FP8 but the cache dtype is {dtype}", change))
    match server.page.cache_config.get("enable_prefix_caching"):
        case "True":
            findings.append(Finding("ok", "prefix caching", "on"))
        case "False":
            change = "Start vLLM with --enable-prefix-caching."
            findings.append(Finding("warn", "prefix caching", "off, so every turn is computed afresh", change))
    return findings


async def _check_generation(server: Examined, backend: Backend, wanted: Wanted) -> AsyncIterator[Finding]:
    async with _client(backend) as client:
        model = wanted.model or server.models[0]
        yield await check_streaming(client, model, wanted.timeout)
        if wanted.full_context:
            yield await check_full_context(client, model, server.context, wanted.timeout)


def _client(backend: Backend) -> httpx.AsyncClient:
    async def name_the_server(request: httpx.Request) -> None:
        request.extensions["sni_hostname"] = backend.server_name

    return httpx.AsyncClient(
        base_url=backend.url + backend.route("/v1"),
        headers=backend.headers | {"accept-encoding": "identity"},
        verify=backend.tls or False,
        timeout=None,
        trust_env=False,
        event_hooks={"request": [name_the_server]},
    )
