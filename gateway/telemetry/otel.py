"""The OpenTelemetry SDK's providers. Imported only when export is on.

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
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.telemetry.otel_metrics import FixedHistograms, SdkHistograms, ServerMetrics
from gateway.telemetry.tracing import RequestTrace, Tracer

OTLP = "opentelemetry.exporter.otlp.proto"


class Otel:
    def __init__(self, traces: Sequence[str], metrics: Sequence[str], deltas: bool, exponential: bool) -> None:
        ours = Resource.create({"service.name": "weir", "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._providers: list[TracerProvider | MeterProvider] = []
        self.tracer = self._start_traces(resource, traces) if traces else None
        self._metrics = [self._start_metrics(resource, exporter, deltas, exponential) for exporter in metrics]

    def finish(self, record: Record, request: Request | None, model: str, trace: RequestTrace | None) -> None:
        if trace:
            trace.finish(record, request, model)
        for metrics in self._metrics:
            metrics.observe(record, model)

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
        return Tracer(provider)

    def _start_metrics(self, resource: Resource, exporter: str, deltas: bool, exponential: bool) -> ServerMetrics:
        otlp = exporter != "console"
        fixed = FixedHistograms(deltas=otlp and deltas)
        reader = PeriodicExportingMetricReader(_metric_exporter(exporter), metric_producers=[fixed])
        provider = MeterProvider([reader], resource, shutdown_on_exit=False)
        self._providers.append(provider)
        return SdkHistograms(provider) if otlp and exponential else fixed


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
