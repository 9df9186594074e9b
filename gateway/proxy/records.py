"""A finished exchange as a record."""

from __future__ import annotations

from math import ceil
from time import time
from typing import TYPE_CHECKING

from gateway.core.prefix import BLOCK_BYTES
from gateway.core.record import Outcome, Record
from gateway.core.request import Usage
from gateway.proxy.call import Call
from gateway.proxy.meter import Meter

if TYPE_CHECKING:
    from gateway.proxy.exchange import Exchange


def make_record(exchange: Exchange, outcome: Outcome, reason: str | None, usage: Usage | None, now: float) -> Record:
    call = exchange.call if exchange.prepared else None
    start, meter, tenant = exchange.arrived, exchange.meter, exchange.tenant
    record = Record(
        arrival_s=_ms(start - exchange.proxy.telemetry.started) / 1000,
        time=time() - (now - start),
        total_ms=_ms(now - start),
        stream=meter is not None or bool(call and call.job.stream and outcome != "ok"),
        outcome=outcome,
        reason=reason,
        status=exchange.status,
        attempts=0,
        request_id=exchange.id.decode(),
        route=exchange.route.path,
        tenant=tenant.name,
        service_class=tenant.service_class,
    )
    if call:
        _add_job(record, call, usage)
        if not exchange.job and not exchange.proxy.fleet.knows(call.job.model):
            record.model = None  # the client made it up
    if meter:
        _add_stream(record, meter, start)
    elif outcome == "ok":
        record.e2e_ms = record.total_ms
    return record


def _add_job(record: Record, call: Call, usage: Usage | None) -> None:
    job = call.job
    record.model, record.policy, record.choices = job.model, job.placement.policy, job.choices
    record.replica = job.placement.replica
    record.attempts, record.queue_ms = job.placement.attempts, _ms(job.placement.queued)
    if usage and usage.input_tokens:
        record.input_tokens, record.output_tokens, record.cached_tokens = usage
    else:
        record.input_tokens, record.estimated = job.prompt_tokens, True
        record.output_tokens = usage.output_tokens if usage else None
    if job.blocks:
        record.hash_ids = list(job.blocks)
        record.block_tokens = max(ceil((record.input_tokens or 0) * min(BLOCK_BYTES / call.prompt_bytes, 1.0)), 1)


def _add_stream(record: Record, meter: Meter, start: float) -> None:
    if record.outcome != "ok" and meter.outputs:
        record.output_tokens = max(meter.outputs, meter.usage.output_tokens if meter.usage else 0)
    if meter.first is not None:
        record.ttft_ms, record.e2e_ms = _ms(meter.first - start), _ms(meter.last - start)
        record.max_gap_ms = _ms(meter.max_gap) if meter.outputs > 1 else None
    elif meter.finished and record.outcome == "ok":
        record.ttft_ms = record.e2e_ms = _ms(meter.finished - start)


def _ms(seconds: float) -> float:
    return int(seconds * 1e6 + 0.5) / 1000
