"""A request's spans, named by the GenAI semantic conventions.

    chat MODEL          the gateway's part of the caller's trace
      queue             before each attempt, and before a refusal
      attempt           one replica's try; the parent that the replica is given
        prefill         sent, to first output
        decode          first output, to last

Phases are written afterwards from the job's timestamps, so tracing adds nothing to the path of a token.
"""

import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.core.job import Job
from gateway.core.record import Record

Attributes = Mapping[str, str | int | float | bool | None]

OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
}

_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def begin(self, traceparent: bytes | None, tracestate: bytes | None = None) -> "Trace":
        given = {"traceparent": traceparent, "tracestate": tracestate}
        headers = {name: value.decode("latin-1") for name, value in given.items() if value}
        return Trace(self._tracer, _W3C.extract(headers, Context()))


class Trace:
    def __init__(self, tracer: trace.Tracer, caller: Context) -> None:
        self._tracer = tracer
        self._caller = caller
        self._began = time.monotonic()
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._request: Span | None = None
        self._attempt: Span | None = None

    def attempt(self, job: Job) -> bytes:
        """Open an attempt's span, and return the header lines that make it the replica's parent."""
        span = request = self._request_span(job)
        if request.is_recording():
            self._phase("queue", request, job.entered, job.sent)
            span = self._attempt = self._start("attempt", request, job.sent, SpanKind.CLIENT)
            _describe(span, {"weir.attempt": job.attempts, "weir.replica": job.replica.name if job.replica else None})
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        return "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode("latin-1")

    def end_attempt(self, job: Job, error: str | None) -> None:
        span, self._attempt, now = self._attempt, None, time.monotonic()
        if not span:
            return
        if job.first is not None and job.stream:
            self._phase("prefill", span, job.sent, job.first)
            self._phase("decode", span, job.first, max(job.first, job.last_event))
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR, error)
        span.end(self._nanoseconds(now))

    def finish(self, record: Record, job: Job | None, model: str) -> None:
        span = self._request_span(job)
        if not span.is_recording():
            return
        if job and self._attempt:
            self.end_attempt(job, error_type(record))
        elif job and job.entered:
            self._phase("queue", span, job.entered, time.monotonic())
        operation = operation_attributes(record, model)
        span.update_name(f"{operation['gen_ai.operation.name']} {model}".strip())
        _describe(span, {**operation, **_request_attributes(record, job)})
        if record.outcome == "failed" or (record.status or 0) >= 500:  # a 4xx is no error of a server's span
            span.set_status(StatusCode.ERROR, error_type(record))
        span.end(self._nanoseconds(time.monotonic()))

    def _request_span(self, job: Job | None) -> Span:
        if not self._request:
            start = self._nanoseconds(min(job.arrived, self._began) if job else self._began)
            self._request = self._tracer.start_span("request", self._caller, SpanKind.SERVER, start_time=start)
        return self._request

    def _start(self, name: str, parent: Span, start: float, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        return self._tracer.start_span(
            name, trace.set_span_in_context(parent), kind, start_time=self._nanoseconds(start)
        )

    def _phase(self, name: str, parent: Span, start: float, end: float) -> None:
        self._start(name, parent, start).end(self._nanoseconds(end))

    def _nanoseconds(self, monotonic: float) -> int:
        return self._epoch + int(monotonic * 1e9)


def operation_attributes(record: Record, model: str) -> dict[str, str]:
    """Attributes with few values, fit for metrics too. `model` is empty unless a replica lists it."""
    route = record.route or "request"
    operation = OPERATIONS.get(route) or route.rpartition("/")[2]
    provider = "anthropic" if route.startswith("/v1/messages") else "openai"
    attributes = {"gen_ai.operation.name": operation, "gen_ai.provider.name": provider}
    return {**attributes, "gen_ai.request.model": model} if model else attributes


def error_type(record: Record) -> str | None:
    return None if record.outcome == "ok" else record.reason or record.outcome


def _request_attributes(record: Record, job: Job | None) -> Attributes:
    counted = record.outcome == "ok" and not record.estimated
    return {
        "gen_ai.request.stream": record.stream,
        "gen_ai.request.max_tokens": job.max_tokens if job else None,
        "gen_ai.request.choice.count": record.choices if record.choices > 1 else None,
        "gen_ai.response.time_to_first_chunk": record.ttft_ms and record.ttft_ms / 1000,
        "gen_ai.usage.input_tokens": record.input_tokens if counted else None,
        "gen_ai.usage.output_tokens": record.output_tokens if counted else None,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "http.route": record.route,
        "http.response.status_code": record.status,
        "error.type": error_type(record),
        "weir.request_id": record.request_id,
        "weir.outcome": record.outcome,
        "weir.replica": record.replica,
        "weir.policy": record.policy,
        "weir.arm": record.arm,
        "weir.tenant": record.tenant,
        "weir.class": record.service_class,
    }


def _describe(span: Span, attributes: Attributes) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
