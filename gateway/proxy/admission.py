"""From a client's request to the dispatcher: the body is read once, and the tenant's limits are applied."""

from collections.abc import Mapping, Sequence
from typing import Any

from gateway.access.tenant import Tenant
from gateway.core.prefix import BLOCK_BYTES
from gateway.core.request import Refusal, Request
from gateway.core.sessions import Turn, named_session
from gateway.core.sizes import AUDIO_BYTES_PER_TOKEN, Part
from gateway.proxy import controls, external, naming, stored
from gateway.proxy.body import HEAVY_BYTES, Body, Heavy, is_true
from gateway.proxy.detached import follow
from gateway.proxy.ending import refuse
from gateway.proxy.exchange import Call, Exchange, ProxyParts, Trigger
from gateway.proxy.form import outline_form, read_form
from gateway.proxy.limits import Rejected
from gateway.proxy.resume import Transcript, can_resume
from gateway.proxy.routes import (
    CANCEL_RESPONSE,
    CREATE_RESPONSE,
    GET_RESPONSE,
    INVOCATIONS,
    VERSION,
    Route,
    invoked,
    stored_path,
)
from gateway.proxy.vetting import vet

LENGTH_CAPS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
MOST_CHOICES = 4096
# With any of these, `usage` counts more or less than the prompt in the body.
RESIZING = frozenset(("truncate_prompt_tokens", "previous_response_id", "chat_template", "prompt_embeds"))
UNKNOWN = stored.Holder()
NOT_READY = Refusal("no_replica", "No replica that has been reached serves this model.")


def admit(exchange: Exchange) -> None:
    proxy, http = exchange.proxy, exchange.http
    if not exchange.can(Trigger.ADMIT):  # its client has left meanwhile
        return
    try:
        exchange.call = call = prepare(exchange)
    except Heavy:
        exchange.advance(Trigger.READ)
        proxy.helper.read(http, exchange.tenant).add_done_callback(lambda _: admit(exchange))
        return
    except Rejected as rejected:
        unknown_model = rejected.refusal.reason == "model_not_found"
        if unknown_model and exchange.can(Trigger.LOOK_UP):  # an adapter may have been loaded a moment ago
            exchange.advance(Trigger.LOOK_UP)
            proxy.fleet.missed().add_done_callback(lambda _: admit(exchange))
        else:
            refuse(exchange, NOT_READY if unknown_model and not proxy.fleet.complete else rejected.refusal)
        return
    request, now = call.request, proxy.fleet.clock.now()
    if refusal := proxy.access.admit(exchange.tenant, exchange.adapter or request.model, request.prompt_tokens, now):
        refuse(exchange, refusal)
        return
    exchange.advance(Trigger.ADMIT)
    exchange.request, proxy.exchanges[request] = request, exchange
    http.body, http.vetted = bytearray(), None  # the call has it now
    if call.background:
        follow(exchange, call)
    proxy.dispatch(proxy.dispatcher.arrive(request, now, call.pinned))


def prepare(exchange: Exchange) -> Call:
    """Raises Rejected or Heavy."""
    proxy, http, route, tenant = exchange.proxy, exchange.http, exchange.route, exchange.tenant
    if http.refusal:
        raise Rejected.of(http.refusal)
    if b"content-encoding" in http.header and http.header[b"content-encoding"].lower() != b"identity":
        raise Rejected(415, "bad_encoding", "A request body with a Content-Encoding is not supported; send it plain.")
    body, places, data, size, salt = None, [], b"", 0, ""
    tokens, choices, max_tokens, stream = 0, 1, None, False
    parts: Sequence[Part] = ()
    offered = previous = ""  # the id of a stored Response, as its caller and as the engine know it
    holder, asked, settings = UNKNOWN, None, proxy.dispatcher.settings
    fields: Mapping[str, Any] = {}
    if route is GET_RESPONSE or route is CANCEL_RESPONSE:
        offered = http.path.split(b"/")[3].decode()
        previous, holder = proxy.stored.find(offered, tenant)
        places, asked = _places(proxy, tenant, holder), holder.asked
        if not (path := stored_path(route, previous)):
            raise stored.not_found()
        http.path, http.target = path, path + b"".join(http.target.partition(b"?")[1:])
        if replica := proxy.dispatcher.replicas.get(places[0]):
            model = max(replica.models, key=tenant.allows)
        else:
            model = proxy.dispatcher.steering.aliases.resolve(asked or "", proxy.fleet.knows)
    elif route is VERSION:
        model = _any_model(proxy, tenant)
    elif route.form:
        if len(http.body) > HEAVY_BYTES and not http.outline:
            http.outline = outline_form(http.header.get(b"content-type", b""), http.body)
            http.body = bytearray(http.outline.text)
        fields = read_form(http.header.get(b"content-type", b""), bytes(http.body))
        controls.refuse_controls(fields)
        model = _find_model(exchange, fields.get("model"))
        tokens, stream = http.size // AUDIO_BYTES_PER_TOKEN + 1, is_true(fields.get("stream"))
    else:
        body = Body(http.body, proxy.limits, only_light=not http.vetted)
        if route is INVOCATIONS:
            route = invoked(body.fields, http.header)
        model = _find_model(exchange, body.get("model"))
        prompt, salt = http.vetted or vet(body, route, tenant)
        if prompt:
            tokens = proxy.dispatcher.sizes.estimate(model, prompt.parts) + prompt.ids or 1
            data, size, choices = prompt.data, prompt.size, prompt.sequences if route.batched else 1
            if not RESIZING.isdisjoint(body.fields) and any(map(body.get, RESIZING)):
                if (kept := _truncation(proxy, body, model) * prompt.sequences) and kept < tokens:
                    tokens, data, size = kept, b"", 0  # the engine keeps its end, so its head is cached nowhere
            elif not prompt.ids and (prompt.sequences == 1 or not route.generates):
                parts = prompt.parts
        if route.generates:
            stream = is_true(body.get("stream"))
            if choices > 1 or "n" in body.fields:
                choices = min(choices * (body.number("n") or 1), MOST_CHOICES)
            for name in LENGTH_CAPS:
                if name in body.fields:
                    max_tokens = max_tokens or body.number(name) or None
        if route is CREATE_RESPONSE and isinstance(named := body.get("previous_response_id"), str) and named:
            offered, (previous, holder) = named, proxy.stored.find(named, tenant)
            places = _places(proxy, tenant, holder, model)
            if previous != offered:
                body.set("previous_response_id", previous)
    blocks = proxy.hasher.chain(f"{exchange.adapter or model}\0{salt}".encode(), data) if data else ()
    turn = _turn(exchange, model, body, blocks, data, previous, holder.session) if body and route.generates else Turn()
    api = None
    if settings.models and model in settings.models and not exchange.adapter:
        asked = asked or exchange.requested or model
        api = external.api_of(exchange.route.path, body.fields if body else fields) if tenant.external else None
    request = Request(
        arrived=exchange.arrived,
        model=model,
        prompt_tokens=tokens,
        parts=parts,
        body_bytes=http.size,
        blocks=blocks,
        block_tokens=tokens * BLOCK_BYTES / size if size > BLOCK_BYTES else float(tokens),
        max_tokens=max_tokens,
        choices=choices,
        stream=stream,
        generates=route.generates,
        weightless=route.weightless,
        api=api,
        retries=http.retries,
        tenant=tenant.name,
        session=turn.session,
        turn=turn.turn,
        parent=turn.parent,
        named=turn.named,
        service_class=tenant.service_class,
    )
    call = Call(request, http.body, size, asked)
    if places:
        call.pinned, *call.other_places = places
        call.session = holder.session
    if body:
        if stream and route.optional_usage:
            _ask_for_usage(call, route, body, resumable=proxy.limits.resume_streams and can_resume(route, body))
        call.user = naming.user(body)
        if route is CREATE_RESPONSE:
            call.stores, call.background = body.get("store") is not False, is_true(body.get("background"))
        call.body, call.names_itself = body.encode(), "request_id" in body.fields
    if tenant.seal_keys and (call.stores or offered):
        call.shown_ids = {previous: offered}
    return call


def _places(proxy: ProxyParts, tenant: Tenant, holder: stored.Holder, model: str = "") -> list[str]:
    """An id whose holder is not known is never looked for outside the fleet."""
    if (provider := holder.replica) and provider in proxy.fleet.providers:
        asked, dispatcher = holder.asked, proxy.dispatcher
        made_by = dispatcher.steering.aliases.resolve(asked, proxy.fleet.knows) if asked else model
        spec = dispatcher.settings.models.get(made_by)
        pool = dispatcher.steering.providers.by_name[provider].pool
        if spec and model in ("", made_by) and (pool in spec.pools or pool in spec.overflow):
            return [provider]
    return stored.places(holder, tenant, proxy.dispatcher.replicas, model)


def _turn(
    exchange: Exchange, model: str, body: Body, blocks: Sequence[int], text: bytes, previous: str, session: str | None
) -> Turn:
    proxy, http, tenant = exchange.proxy, exchange.http, exchange.tenant
    sessions, name = proxy.dispatcher.sessions, naming.session_name(http.header, body, proxy.hasher)
    if not previous:
        dispatcher = proxy.dispatcher  # where pools share a model, identical requests must not all go to one
        anew = bool(dispatcher.settings.pools) and not http.retries and dispatcher.steering.splits(model)
        return sessions.identify(tenant.name, blocks, text, name, anew=anew)
    step = proxy.hasher.chain(previous.encode(), repr(blocks[-1:]).encode())  # turns may all add the same words
    own = name.own if name and not name.cache_key else step[0]
    return sessions.resume(session or named_session(tenant.name, own), step)


def _find_model(exchange: Exchange, name: Any) -> str:
    proxy, tenant = exchange.proxy, exchange.tenant
    if name is None or name == "":  # vLLM then takes its only model
        models = {model for replica in proxy.dispatcher.replicas.values() for model in replica.models}
        if len(models) == 1:
            return models.pop()
    if not name or not isinstance(name, str):
        raise Rejected(400, "bad_model", "The request needs a `model`, as a string; /v1/models lists them.")
    exchange.requested = name[: naming.LONGEST_LABEL]
    if proxy.dispatcher.settings.models and name == exchange.requested:  # a longer one would swell every event
        name = proxy.dispatcher.steering.aliases.resolve(name, proxy.fleet.knows)
        if name == exchange.requested and (base := _base_of(proxy, name)):
            exchange.adapter, name = name, base
    # A model that the tenant may not use is refused later, and alike whether it exists or not.
    if tenant.allows(name) and not proxy.fleet.knows(name):
        raise Rejected(404, "model_not_found", f"The model `{name[:200]}` does not exist.")
    return str(name[:1024])


def _base_of(proxy: ProxyParts, name: str) -> str | None:
    """Once one replica has loaded an adapter, the others still may. A pattern never takes another model's name."""
    dispatcher = proxy.dispatcher
    if name in dispatcher.settings.models or not (base := dispatcher.steering.aliases.base_of(name)):
        return None
    return base if all(base in r.models for r in dispatcher.replicas.values() if name in r.models) else None


def _any_model(proxy: ProxyParts, tenant: Tenant) -> str:
    for card in proxy.fleet.models():
        if tenant.allows(card["id"]):
            return str(card["id"])
    raise Rejected.of(NOT_READY)


def _truncation(proxy: ProxyParts, body: Body, model: str) -> int:
    """The most tokens that the engine will keep of each prompt, or 0 for all. -1 asks for the model's length."""
    if body.get("truncate_prompt_tokens") != -1:
        return body.number("truncate_prompt_tokens") or 0
    replicas = proxy.dispatcher.replicas.values()
    return max((replica.max_model_len or 0 for replica in replicas if model in replica.models), default=0)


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
