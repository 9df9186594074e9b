import pytest
from opentelemetry.proto.metrics.v1.metrics_pb2 import AggregationTemporality
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.metrics.view import ExplicitBucketHistogramAggregation, View

from gateway.core.record import Record
from gateway.telemetry.otel_metrics import BUCKETS, DURATION, FixedHistograms, SdkHistograms
from gateway.telemetry.otel_switch import start_otel
from tests.telemetry.collector import Collector


def record(e2e_ms=500.0, route="/v1/chat/completions", **fields):
    return Record(arrival_s=0.0, output_tokens=11, ttft_ms=100.0, e2e_ms=e2e_ms, route=route, **fields)


def points(scopes):
    return {
        (scope.scope.name, metric.name, metric.unit, metric.description, frozenset(point.attributes.items())): (
            (point.count, point.sum, point.min, point.max, tuple(point.bucket_counts), tuple(point.explicit_bounds))
        )
        for scope in scopes
        for metric in scope.metrics
        for point in metric.data.data_points
    }


def test_the_histograms_are_those_that_the_sdk_would_make():
    reader = InMemoryMetricReader()
    views = [View(instrument_name=n, aggregation=ExplicitBucketHistogramAggregation(b)) for n, b in BUCKETS.items()]
    sdk = SdkHistograms(MeterProvider([reader], views=views, shutdown_on_exit=False))
    own = FixedHistograms(deltas=False)
    failed = record(outcome="failed", reason="stream_cut", total_ms=700.0)
    for each in record(), record(1e7), record(route="/v1/responses"), record(route="/v1/messages"), failed:
        sdk.observe(each, "m")
        own.observe(each, "m")
    expected = points(reader.get_metrics_data().resource_metrics[0].scope_metrics)
    assert points(own.produce()) == points(own.produce()) == expected
    assert len(expected) == 7


def test_each_delta_starts_where_the_last_ended():
    own, exported = FixedHistograms(deltas=True), []
    for e2e_ms in 2000.0, 1000.0:
        own.observe(record(e2e_ms), "m")
        [scope] = own.produce()
        exported += scope.metrics[0].data.data_points
    assert [(point.count, point.max) for point in exported] == [(1, 2.0), (1, 1.0)]
    assert exported[1].start_time_unix_nano == exported[0].time_unix_nano
    assert own.produce() == []


@pytest.mark.parametrize(
    ("variables", "kind", "temporality"),
    [
        ({}, "histogram", "CUMULATIVE"),
        ({"TEMPORALITY_PREFERENCE": "Delta"}, "histogram", "DELTA"),
        ({"TEMPORALITY_PREFERENCE": "lowmemory"}, "histogram", "DELTA"),
        (
            {"DEFAULT_HISTOGRAM_AGGREGATION": "base2_exponential_bucket_histogram"},
            "exponential_histogram",
            "CUMULATIVE",
        ),
    ],
)
def test_the_standard_variables_choose_temporality_and_buckets(monkeypatch, variables, kind, temporality):
    with Collector("http/protobuf") as collector:
        chosen = {f"OTEL_EXPORTER_OTLP_METRICS_{name}": value for name, value in variables.items()}
        for name, value in (collector.env | chosen).items():
            monkeypatch.setenv(name, value)
        otel = start_otel()
        otel.finish(record(), None, "m", None)
        otel.close(60)
    data = getattr(collector.metrics[DURATION], kind)
    assert [point.sum for point in data.data_points] == [0.5]
    assert AggregationTemporality.Name(data.aggregation_temporality).endswith(temporality)
