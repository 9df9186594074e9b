"""Where every request ends, once: the client is told of an error, the slot is freed, and the record is written."""

from math import ceil
from time import time

from gateway.core.prefix import BLOCK_BYTES
from gateway.core.record import Outcome, Record
from gateway.core.request import Refusal, Usage
from gateway.diagnosis.symptoms import code_of
from gateway.proxy import answers, headers, naming
from gateway.proxy.exchange import HEAD_SENT, Call, Exchange, Phase, Trigger
from gateway.proxy.meter import Meter


def refuse(exchange: Exchange, refusal: Refusal) -> None:
    """No replica has tried it."""
    tell(exchange, refusal)
    end(exchange, "refused" if refusal.status in (429, 503) else "invalid", refusal.reason)


def fail(exchange: Exchange, refusal: Refusal) -> None:
    tell(exchange, refusal)
    end(exchange, "failed", refusal.reason)


def tell(exchange: Exchange, refusal: Refusal) -> None:
    client, route, request = exchange.client, exchange.route, exchange.request
    if exchange.phase not in HEAD_SENT:
        exchange.status = refusal.status
        timed = request is not None and refusal is request.placement.refusal  # the dispatcher spreads its own
        client.respond(*answers.error(route, refusal, headers.own(exchange.id, request), jitter=not timed))
    elif meter := exchange.meter:
        position = meter.position + meter.outputs
        client.write(route.dialect.error_event(refusal.status, refusal.reason, refusal.message, position))
        client.finish()
    else:
        client.transport.abort()  # half a JSON document can only be marked by never ending it


def end(exchange: Exchange, outcome: Outcome, reason: str | None = None, usage: Usage | None = None) -> None:
    """Give `usage` only for a whole response. One without input tokens is a guess."""
    if exchange.phase is Phase.ENDED:
        return
    exchange.advance(Trigger.END)
    if exchange.attempt:
        exchange.attempt.hang_up()
    proxy, request, now = exchange.proxy, exchange.request, exchange.proxy.fleet.clock.now()
    decided = proxy.dispatcher.end(request, now, usage) if request else []
    record = _record(exchange, outcome, reason, usage, now)
    if request:
        del proxy.exchanges[request]
    if request and exchange.tenant.name is not None:
        used = (record.input_tokens or 0) + (record.output_tokens or 0) if record.charged else 0
        proxy.access.settle(exchange.tenant, request.prompt_tokens, used, now)
    if not exchange.route.weightless:
        proxy.telemetry.finish(record, request, exchange.trace)
    elif outcome == "invalid":
        proxy.telemetry.trend.note(outcome, code_of(record), tenant=record.tenant)
    if decided:
        proxy.dispatch(decided)


def _record(exchange: Exchange, outcome: Outcome, reason: str | None, usage: Usage | None, now: float) -> Record:
    call, start, meter, tenant = exchange.call, exchange.arrived, exchange.meter, exchange.tenant
    record = Record(
        arrival_s=_ms(start - exchange.proxy.telemetry.started) / 1000,
        time=time() - (now - start),
        total_ms=_ms(now - start),
        stream=meter is not None or bool(call and call.request.stream and outcome != "ok"),
        outcome=outcome,
        reason=reason,
        status=exchange.status,
        attempts=0,
        client_attempts=exchange.http.retries + 1,
        request_id=exchange.id.decode(),
        route=exchange.route.path,
        requested_model=exchange.requested,
        tenant=tenant.name,
        key_id=tenant.key_id,
        user_agent=naming.user_agent(exchange.http.header),
        service_class=tenant.service_class,
    )
    if exchange.request:
        placement = exchange.request.placement
        record.pool, record.home_pool = placement.pool, None if placement.home == placement.pool else placement.home
    if call:
        _add_call(record, call, usage)
        if not exchange.request and not exchange.proxy.fleet.knows(call.request.model):
            record.model = None  # the client made it up
    if meter:
        _add_stream(record, meter, start)
    elif outcome == "ok":
        record.e2e_ms = record.total_ms
    return record


def _add_call(record: Record, call: Call, usage: Usage | None) -> None:
    request, placement = call.request, call.request.placement
    record.model, record.policy, record.choices = request.model, placement.policy, request.choices
    record.replica, record.user = request.served_by, call.user
    record.session = request.session if request.named else request.parent or request.session  # as its client sees it
    record.attempts, record.queue_ms = placement.attempts, placement.queued and _ms(placement.queued)
    if usage and usage.input_tokens:
        record.input_tokens, record.output_tokens, record.cached_tokens = usage
    else:
        record.input_tokens, record.estimated = request.prompt_tokens, True
        record.output_tokens = usage.output_tokens if usage else None
    if request.blocks:
        record.hash_ids = list(request.blocks)
        share = BLOCK_BYTES / call.prompt_bytes if call.prompt_bytes > BLOCK_BYTES else 1.0
        record.block_tokens = ceil((record.input_tokens or 0) * share) or 1


def _add_stream(record: Record, meter: Meter, start: float) -> None:
    if record.outcome != "ok" and meter.outputs:
        record.output_tokens = max(meter.outputs, meter.usage.output_tokens if meter.usage else 0)
    if meter.first is not None:
        record.ttft_ms, record.e2e_ms = _ms(meter.first - start), _ms(meter.last - start)
        record.max_gap_ms = _ms(meter.max_gap) if meter.outputs > 1 else None
    elif meter.finished and record.outcome == "ok":
        record.ttft_ms = record.e2e_ms = _ms(meter.finished - start)


def _ms(seconds: float) -> float:
    return (seconds * 1e6 + 0.5) // 1.0 / 1000
