"""A request's spans.

    chat MODEL          the gateway's part of the caller's trace
      queue             before each attempt, and before a refusal
      attempt           one replica's try; the parent that the replica is given
        prefill         sent, to first output
        decode          first output, to last

Phases are written afterwards from the placement's times, so tracing adds nothing to the path of a token. The sampler is
asked before any span is made, since one that records nothing still costs a tenth of a request.
"""

import logging
import re
import time
from random import getrandbits

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.trace.sampling import Decision, TraceIdRatioBased
from opentelemetry.trace import Span, SpanKind, StatusCode, TraceFlags, TraceState
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway import __version__
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.telemetry.conventions import Attributes, error_type, span_attributes

_W3C = TraceContextTextMapPropagator()
_NO_CALLER = Context()
_ROOT_RATIO = re.compile(r"(?:ParentBased\{root:)?TraceIdRatioBased\{([\d.e-]+)\}")

logging.getLogger("opentelemetry.trace").setLevel(logging.ERROR)  # it would log every client's malformed tracestate


class RequestTrace:
    """One that is not sampled. Its replicas are told so, under the caller's trace id."""

    def __init__(self, header_lines: bytes) -> None:
        self._header_lines = header_lines

    def attempt(self, request: Request) -> bytes:
        """Begin an attempt, and return the header lines that make it the replica's parent."""
        return self._header_lines

    def end_attempt(self, request: Request, error: str | None) -> None:
        pass

    def finish(self, record: Record, request: Request | None, model: str) -> None:
        pass


class _DrawnIds(RandomIdGenerator):
    """Gives a new trace the id by which the sampler has already judged it."""

    trace_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id


class Tracer:
    def __init__(self, provider: TracerProvider) -> None:
        self._ids = provider.id_generator = _DrawnIds()
        self._sampler = provider.sampler
        # The verdict of a sampler by ratio on a new trace is one comparison, far cheaper than asking for it.
        ratio = _ROOT_RATIO.match(provider.sampler.get_description())
        self._root_bound = TraceIdRatioBased.get_bound_for_rate(float(ratio[1]) if ratio else 1.0)
        self._tracer = provider.get_tracer("weir", __version__)

    def begin(self, traceparent: bytes | None, tracestate: bytes | None, arrived: float) -> RequestTrace:
        caller = _read_headers(traceparent, tracestate) if traceparent else _NO_CALLER
        if caller:
            parent = trace.get_current_span(caller).get_span_context()
            trace_id, flags = parent.trace_id, parent.trace_flags & TraceFlags.RANDOM_TRACE_ID
        else:
            trace_id, flags = getrandbits(128) or 1, TraceFlags.RANDOM_TRACE_ID
            if trace_id & TraceIdRatioBased.TRACE_ID_LIMIT >= self._root_bound:
                return RequestTrace(_header_lines(trace_id, getrandbits(64) or 1, flags, None))
        sampling = self._sampler.should_sample(caller, trace_id, "request", SpanKind.SERVER)
        if sampling.decision is Decision.DROP:
            return RequestTrace(_header_lines(trace_id, getrandbits(64) or 1, flags, sampling.trace_state))
        self._ids.trace_id = trace_id
        return SampledTrace(self._tracer, caller, arrived)


class SampledTrace(RequestTrace):
    def __init__(self, tracer: trace.Tracer, caller: Context, arrived: float) -> None:
        self._tracer = tracer
        self._epoch = time.time_ns() - time.monotonic_ns()
        self._request = tracer.start_span("request", caller, SpanKind.SERVER, start_time=self._nanoseconds(arrived))
        self._attempt: Span | None = None

    def attempt(self, request: Request) -> bytes:
        self._phase("queue", self._request, request.placement.entered, request.placement.sent)
        span = self._attempt = self._start("attempt", self._request, request.placement.sent, SpanKind.CLIENT)
        _describe(span, {"weir.attempt": request.placement.attempts, "weir.replica": request.placement.replica})
        own = span.get_span_context()
        return _header_lines(own.trace_id, own.span_id, own.trace_flags, own.trace_state)

    def end_attempt(self, request: Request, error: str | None) -> None:
        span, self._attempt, now = self._attempt, None, time.monotonic()
        if not span:
            return
        if (first := request.placement.first) is not None and request.stream:
            self._phase("prefill", span, request.placement.sent, first)
            self._phase("decode", span, first, max(first, request.progress.last_event))
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR, error)
        span.end(self._nanoseconds(now))

    def finish(self, record: Record, request: Request | None, model: str) -> None:
        span, attributes = self._request, span_attributes(record, request, model)
        if request and self._attempt:
            self.end_attempt(request, error_type(record))
        elif request and request.placement.entered:
            self._phase("queue", span, request.placement.entered, time.monotonic())
        span.update_name(f"{attributes['gen_ai.operation.name']} {model}".strip())
        _describe(span, attributes)
        if record.outcome == "failed" or (record.status or 0) >= 500:  # a 4xx is no error of a server's span
            span.set_status(StatusCode.ERROR, error_type(record))
        span.end(self._nanoseconds(time.monotonic()))

    def _start(self, name: str, parent: Span, start: float, kind: SpanKind = SpanKind.INTERNAL) -> Span:
        return self._tracer.start_span(
            name, trace.set_span_in_context(parent), kind, start_time=self._nanoseconds(start)
        )

    def _phase(self, name: str, parent: Span, start: float, end: float) -> None:
        self._start(name, parent, start).end(self._nanoseconds(end))

    def _nanoseconds(self, monotonic: float) -> int:
        return self._epoch + int(monotonic * 1e9)


def _read_headers(traceparent: bytes, tracestate: bytes | None) -> Context:
    """Empty unless `traceparent` is valid."""
    headers = {"traceparent": [traceparent.decode("latin-1")]}
    if tracestate:
        headers["tracestate"] = [tracestate.decode("latin-1")]
    return _W3C.extract(headers, _NO_CALLER)


def _header_lines(trace_id: int, span_id: int, flags: int, state: TraceState | None) -> bytes:
    parent = b"traceparent: 00-%032x-%016x-%02x\r\n" % (trace_id, span_id, flags)
    return b"%btracestate: %b\r\n" % (parent, state.to_header().encode("latin-1")) if state else parent


def _describe(span: Span, attributes: Attributes) -> None:
    span.set_attributes({name: value for name, value in attributes.items() if value is not None})
