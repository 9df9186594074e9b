"""From a client's request to a call: the job for the dispatcher, and the body for the replica."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.access.tenant import Tenant
from gateway.core.prefix import BLOCK_BYTES
from gateway.core.request import Request
from gateway.proxy.body import Body, is_true
from gateway.proxy.form import read_form
from gateway.proxy.limits import Rejected
from gateway.proxy.prompt import MEDIA_TOKENS, Prompt
from gateway.proxy.request import HttpRequest
from gateway.proxy.resume import Transcript, can_resume
from gateway.proxy.routes import CANCEL_RESPONSE, CREATE_RESPONSE, GET_RESPONSE, Route

if TYPE_CHECKING:
    from gateway.proxy.server import Proxy

ENGINE_CONTROLS = frozenset(("priority", "data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank"))
LENGTH_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
MOST_HASHED = 8 << 20  # bytes of a prompt; twice a million tokens
MOST_CHOICES = 4096
AUDIO_BYTES_PER_TOKEN = 640  # 16 kHz PCM at Whisper's 50 frames a second


class Call(Struct):
    job: Request
    body: bytes | bytearray
    prompt_bytes: int = 0  # what `job.blocks` stands for
    hide_usage: bool = False  # the gateway asked for usage and the client did not
    names_itself: bool = False  # its body has a request id, which a header would override
    stores: bool = False
    pinned: str | None = None
    transcript: Transcript | None = None
    other_places: list[str] = field(default_factory=list)  # replicas that may hold the response it refers to


class UnknownModel(Rejected):
    def __init__(self, model: str) -> None:
        super().__init__(404, "model_not_found", f"The model `{model[:200]}` does not exist.")


def prepare(proxy: Proxy, request: HttpRequest, route: Route, tenant: Tenant, now: float) -> Call:
    """Raises Rejected."""
    if request.header.get(b"content-encoding", b"identity").lower() != b"identity":
        raise Rejected(415, "bad_encoding", "A request body with a Content-Encoding is not supported; send it plain.")
    job = Request(
        arrived=now,
        model="",
        prompt_tokens=0,
        body_bytes=request.size,
        stream=False,
        generates=route.generates,
        weightless=route.weightless,
        tenant=tenant.name,
        service_class=tenant.service_class,
    )
    call = Call(job, request.body)
    if route is GET_RESPONSE or route is CANCEL_RESPONSE:
        _pin(proxy, call, tenant, request.path.split(b"/")[3].decode())
    elif route.form:
        _read_upload(proxy, call, tenant, request.header.get(b"content-type", b""))
    else:
        _read_json(proxy, call, tenant, route, Body(request.body, proxy.limits))
    return call


def _read_json(proxy: Proxy, call: Call, tenant: Tenant, route: Route, body: Body) -> None:
    job = call.job
    call.job = job = replace(call.job, model=_find_model(proxy, tenant, body.get("model")))
    for name in ENGINE_CONTROLS.intersection(body.fields):
        body.remove(name)
    if not route.weightless:
        _size_prompt(proxy, call, Prompt(body, route.prompt), _salt(tenant, body))
    if route.generates:
        call.job = job = replace(call.job, stream=is_true(body.get("stream")))
        for name in LENGTH_CAPS:
            if name in body.fields:
                call.job = job = replace(call.job, max_tokens=job.max_tokens or body.number(name) or None)
        call.job = job = replace(call.job, choices=min(job.choices * (body.number("n") or 1), MOST_CHOICES))
    if job.stream and route.optional_usage:
        _ask_for_usage(call, route, body, resumable=proxy.limits.resume_streams and can_resume(route, body))
    if route is CREATE_RESPONSE:
        call.stores = body.get("store") is not False
        if isinstance(previous := body.get("previous_response_id"), str) and previous:
            _pin(proxy, call, tenant, previous)
            call.job = job = replace(call.job, text_bytes=0)  # its usage will count the earlier turns too
    call.names_itself = "request_id" in body.fields
    call.body = body.encode()


def _read_upload(proxy: Proxy, call: Call, tenant: Tenant, content_type: bytes) -> None:
    fields, job = read_form(content_type, bytes(call.body)), call.job
    if controls := fields.keys() & ENGINE_CONTROLS:
        raise Rejected(400, "engine_control", f"Clients may not set `{min(controls)}`.")
    call.job = job = replace(call.job, model=_find_model(proxy, tenant, fields.get("model")))
    call.job = job = replace(call.job, stream=is_true(fields.get("stream")))
    call.job = job = replace(call.job, prompt_tokens=job.body_bytes // AUDIO_BYTES_PER_TOKEN + 1)


def _find_model(proxy: Proxy, tenant: Tenant, name: Any) -> str:
    if name is None or name == "":  # vLLM then takes its only model
        models = {model for replica in proxy.dispatcher.replicas.values() for model in replica.models}
        if len(models) == 1:
            return models.pop()
    if not name or not isinstance(name, str):
        raise Rejected(400, "bad_model", "The request needs a `model`, as a string; /v1/models lists them.")
    # A model that the tenant may not use is refused later, and alike whether it exists or not.
    if tenant.allows(name) and not proxy.fleet.knows(name):
        raise UnknownModel(name)
    return name[:1024]


def _salt(tenant: Tenant, body: Body) -> str:
    offered = body.get("cache_salt")
    salt = offered if isinstance(offered, str) else None
    if tenant.cache_salt:
        salt = tenant.salt(salt)
        body.set("cache_salt", salt)
    return salt or ""


def _size_prompt(proxy: Proxy, call: Call, prompt: Prompt, salt: str) -> None:
    job = call.job
    estimate = proxy.dispatcher.sizes.estimate(job.model, prompt.text_bytes)
    call.job = job = replace(
        call.job, prompt_tokens=max(estimate + len(prompt.token_ids) + prompt.media * MEDIA_TOKENS, 1)
    )
    call.job = job = replace(call.job, choices=prompt.sequences)
    if not (prompt.media or prompt.token_ids):
        call.job = job = replace(call.job, text_bytes=prompt.text_bytes)
    if prompt.data:
        call.prompt_bytes = len(prompt.data)
        call.job = job = replace(
            call.job, blocks=proxy.hasher.chain(f"{job.model}\0{salt}".encode(), prompt.data[:MOST_HASHED])
        )
        call.job = job = replace(call.job, block_tokens=job.prompt_tokens * min(BLOCK_BYTES / call.prompt_bytes, 1.0))


def _ask_for_usage(call: Call, route: Route, body: Body, *, resumable: bool) -> None:
    options = body.get("stream_options") or {}
    if not isinstance(options, dict):
        return  # the engine will refuse it
    call.hide_usage = not is_true(options.get("include_usage"))
    # Running usage does nothing without `include_usage`, so asking for that must not switch it on.
    running = not call.hide_usage and is_true(options.get("continuous_usage_stats"))
    asked = options | {"include_usage": True}
    if resumable or "continuous_usage_stats" in options:
        asked["continuous_usage_stats"] = resumable or running
    if asked != options:
        body.set("stream_options", asked)
    if resumable:
        call.transcript = Transcript(route, body, hide_running_usage=not running)


def _pin(proxy: Proxy, call: Call, tenant: Tenant, response_id: str) -> None:
    job = call.job
    replicas = [
        replica for replica in proxy.dispatcher.replicas.values() if not job.model or job.model in replica.models
    ]
    first, *others = proxy.stored.places(response_id, tenant, replicas)
    call.pinned, call.other_places = first.name, [replica.name for replica in others]
    call.job = job = replace(call.job, model=job.model or max(first.models, key=tenant.allows))
