"""The OpenTelemetry SDK's providers and the gen_ai.server.* metrics. Imported only when export is on.

The SDK reads the other OTEL_* variables itself, exports from its own threads, and drops spans when its queue is full.
"""

import threading
import time
from collections.abc import Sequence
from importlib import import_module

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter, SpanExporter

from gateway import __version__
from gateway.core.job import Job
from gateway.core.record import Record
from gateway.telemetry.metrics import RESPONSE_BUCKETS, TOKEN_BUCKETS, WAIT_BUCKETS
from gateway.telemetry.tracing import Trace, Tracer, error_type, operation_attributes

OTLP = "opentelemetry.exporter.otlp.proto"


class Otel:
    def __init__(self, traces: Sequence[str], metrics: Sequence[str]) -> None:
        ours = Resource.create({"service.name": "weir", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._providers: list[TracerProvider | MeterProvider] = []
        self.tracer = self._start_traces(resource, traces) if traces else None
        self._metrics = self._start_metrics(resource, metrics) if metrics else None

    def finish(self, record: Record, job: Job | None, model: str, trace: Trace | None) -> None:
        if trace:
            trace.finish(record, job, model)
        if self._metrics:
            self._metrics.observe(record, model)

    def close(self, timeout: float) -> None:
        """Export what is left, but do not let a dead collector keep the process alive."""
        deadline = time.monotonic() + timeout
        threads = [threading.Thread(target=provider.shutdown, daemon=True) for provider in self._providers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _start_traces(self, resource: Resource, exporters: Sequence[str]) -> Tracer:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporters:
            provider.add_span_processor(BatchSpanProcessor(_span_exporter(name)))
        self._providers.append(provider)
        return Tracer(provider.get_tracer("weir", __version__))

    def _start_metrics(self, resource: Resource, exporters: Sequence[str]) -> "ServerMetrics":
        readers = [PeriodicExportingMetricReader(_metric_exporter(name)) for name in exporters]
        provider = MeterProvider(readers, resource, shutdown_on_exit=False)
        self._providers.append(provider)
        return ServerMetrics(provider)


class ServerMetrics:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("weir", __version__)
        self._duration, self._ttft, self._tpot = (
            meter.create_histogram(f"gen_ai.server.{name}", "s", text, explicit_bucket_boundaries_advisory=buckets)
            for name, text, buckets in (
                ("request.duration", "Time to the last output, or to the failure.", RESPONSE_BUCKETS),
                ("time_to_first_token", "Time to the first output of a successful response.", WAIT_BUCKETS),
                ("time_per_output_token", "Time for each further token of a successful response.", TOKEN_BUCKETS),
            )
        )

    def observe(self, record: Record, model: str) -> None:
        attributes = operation_attributes(record, model)
        if error := error_type(record):
            self._duration.record((record.total_ms or 0.0) / 1000, {**attributes, "error.type": error})
            return
        for histogram, value in (
            (self._duration, record.e2e_ms),
            (self._ttft, record.ttft_ms),
            (self._tpot, record.tpot_ms),
        ):
            if value is not None:
                histogram.record(value / 1000, attributes)


def _span_exporter(name: str) -> SpanExporter:
    if name == "console":
        return ConsoleSpanExporter()
    exporter: SpanExporter = import_module(f"{OTLP}.{name}.trace_exporter").OTLPSpanExporter()
    return exporter


def _metric_exporter(name: str) -> MetricExporter:
    if name == "console":
        return ConsoleMetricExporter()
    exporter: MetricExporter = import_module(f"{OTLP}.{name}.metric_exporter").OTLPMetricExporter()
    return exporter
