"""The gen_ai.server.* histograms.

They are kept here and handed to the SDK when it exports, since its instruments take ten times as long over a value.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from math import inf

from opentelemetry.sdk.metrics import MeterProvider, export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from gateway import __version__
from gateway.core.record import Record
from gateway.telemetry.conventions import error_type, metric_attributes, operation
from gateway.telemetry.metrics import RESPONSE_BUCKETS, TOKEN_BUCKETS, WAIT_BUCKETS, Histogram

DURATION = "gen_ai.server.request.duration"
TTFT = "gen_ai.server.time_to_first_token"
TPOT = "gen_ai.server.time_per_output_token"
DESCRIPTIONS = {
    DURATION: "Time to the last output, or to the failure.",
    TTFT: "Time to the first output of a successful response.",
    TPOT: "Time for each further token of a successful response.",
}
BUCKETS = {DURATION: RESPONSE_BUCKETS, TTFT: WAIT_BUCKETS, TPOT: TOKEN_BUCKETS}

Labels = tuple[str, str, str, str | None]  # the arguments of `metric_attributes`


class ServerMetrics(ABC):
    def observe(self, record: Record, model: str) -> None:
        error = error_type(record)
        labels = (*operation(record.route or ""), model, error)
        if error:
            self._add(DURATION, labels, record.lasted_s)
            return
        for name, milliseconds in (DURATION, record.e2e_ms), (TTFT, record.ttft_ms), (TPOT, record.tpot_ms):
            if milliseconds is not None:
                self._add(name, labels, milliseconds / 1000)

    @abstractmethod
    def _add(self, name: str, labels: Labels, seconds: float) -> None: ...


class _Point(Histogram):
    __slots__ = ("least", "most", "since")

    def __init__(self, bounds: tuple[float, ...], since: int) -> None:
        super().__init__(bounds)
        self.since, self.least, self.most = since, inf, -inf

    def exported(self, labels: Labels, now: int) -> export.HistogramDataPoint:
        return export.HistogramDataPoint(
            attributes=metric_attributes(*labels),
            start_time_unix_nano=self.since,
            time_unix_nano=now,
            count=sum(self.counts),
            sum=self.total,
            bucket_counts=tuple(self.counts),
            explicit_bounds=self.bounds,
            min=self.least,
            max=self.most,
        )


class FixedHistograms(ServerMetrics, export.MetricProducer):
    """For one reader, which calls `produce` from its own thread."""

    def __init__(self, *, deltas: bool) -> None:
        self._deltas = deltas
        self._points: dict[str, dict[Labels, _Point]] = {name: {} for name in BUCKETS}
        self._emptied: int | None = None  # where the next deltas start
        self._lock = threading.Lock()

    def _add(self, name: str, labels: Labels, seconds: float) -> None:
        with self._lock:
            point = self._points[name].get(labels)
            if point is None:
                point = self._points[name][labels] = _Point(BUCKETS[name], self._emptied or time.time_ns())
            point.observe(seconds)
            if seconds < point.least:
                point.least = seconds
            if seconds > point.most:
                point.most = seconds

    def produce(self, timeout_millis: float = 10_000) -> Iterable[export.ScopeMetrics]:
        with self._lock:
            now = time.time_ns()
            metrics = [self._exported(name, now) for name, points in self._points.items() if points]
            if self._deltas:
                self._points, self._emptied = {name: {} for name in BUCKETS}, now
        return [export.ScopeMetrics(InstrumentationScope("weir", __version__), metrics, "")] if metrics else []

    def _exported(self, name: str, now: int) -> export.Metric:
        points = [point.exported(labels, now) for labels, point in self._points[name].items()]
        temporality = export.AggregationTemporality.DELTA if self._deltas else export.AggregationTemporality.CUMULATIVE
        return export.Metric(name, DESCRIPTIONS[name], "s", export.Histogram(points, temporality))


class SdkHistograms(ServerMetrics):
    """For exponential buckets, which only the SDK's instruments make."""

    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("weir", __version__)
        self._instruments = {name: meter.create_histogram(name, "s", text) for name, text in DESCRIPTIONS.items()}

    def _add(self, name: str, labels: Labels, seconds: float) -> None:
        self._instruments[name].record(seconds, metric_attributes(*labels))
