import re
import subprocess
import time
from pathlib import Path

import pytest

from gateway.config.experiment import ExperimentSpec
from gateway.core.gauges import Load
from gateway.core.record import Record


def test_counters_exist_before_any_request(bench):
    page = bench.page()
    for line in ('weir_requests_total{outcome="failed"} 0', "weir_good_requests_total 0", "weir_queued_requests 0"):
        assert line in page.splitlines()
    assert 'weir_demand_replicas{model="m"} 0' in page


def test_a_whole_stream_fills_every_histogram(bench):
    bench.finish(queue_ms=30.0, max_gap_ms=70.0)
    labels = {"model": "m", "replica": "r", "policy": "round-robin"}
    for name, seconds in {"ttft": 0.2, "tpot": 0.02, "e2e": 0.4, "queue": 0.03, "max_gap": 0.07}.items():
        assert bench.metric(f"{name}_seconds_sum", **labels) == pytest.approx(seconds)
        assert bench.metric(f"{name}_seconds_bucket", le="+Inf") == bench.metric(f"{name}_seconds_count") == 1
    assert bench.metric("ttft_prediction_ratio_count") == 1
    assert (bench.metric("input_tokens_total"), bench.metric("output_tokens_total")) == (100, 11)


def test_a_bucket_includes_its_bound_as_the_slo_does(bench):
    bench.finish(ttft_ms=1000.0, e2e_ms=1100.0)
    bench.finish(ttft_ms=1001.0, e2e_ms=1100.0)
    assert bench.metric("ttft_seconds_bucket", le="1.0") == bench.metric("good_requests_total") == 1


def test_one_token_and_unstreamed_answers_have_no_tpot(bench):
    bench.finish(output_tokens=1, e2e_ms=200.0)
    bench.finish(stream=False, ttft_ms=None)
    assert [bench.metric(f"{name}_seconds_count") for name in ("ttft", "tpot", "e2e")] == [1, 0, 2]
    assert bench.metric("good_requests_total") == 2


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({}, "good"),
        ({"e2e_ms": 900.0}, "tpot"),
        ({"outcome": "failed"}, "failed"),
        ({"outcome": "cancelled", "ttft_ms": None, "total_ms": 1500.0}, "cancelled"),
        ({"outcome": "cancelled", "ttft_ms": None, "total_ms": 500.0}, None),
        ({"outcome": "invalid"}, None),
    ],
)
def test_what_counts_toward_attainment(bench, fields, verdict):
    bench.finish(**fields)
    assert bench.metric("requests_total", outcome=fields.get("outcome", "ok")) == 1
    assert (
        bench.metric("offered_requests_total") == bench.metric("slo_requests_total", verdict=verdict) == bool(verdict)
    )
    assert bench.metric("good_requests_total") == (verdict == "good")


def test_names_that_a_client_made_up_label_nothing(bench):
    for number in range(50):
        made_up = {"model": f"invented-{number}", "service_class": f"invented-{number}"}
        bench.telemetry.finish(Record(arrival_s=0.0, outcome="refused", reason="no_replica", **made_up))
    assert "invented" not in bench.page()
    assert bench.metric("refusals_total", reason="no_replica") == 50


def test_a_departed_replica_leaves_no_series_even_if_a_request_ends_later(bench):
    bench.finish()
    straggler = bench.place()
    bench.telemetry.retried(straggler, "reset")
    assert bench.metric("retries_total", replica="r", reason="reset") == 1
    bench.dispatcher.remove_replica("r")
    bench.telemetry.metrics.forget("r")
    bench.telemetry.retried(straggler, "reset")
    bench.finish(straggler)
    assert 'replica="r"' not in bench.page()
    assert bench.metric("requests_total") == 2


def test_cache_hits_are_the_replicas_count_or_else_the_estimate(bench):
    bench.finish(bench.place(blocks=[1, 2], block_tokens=30.0))
    bench.finish(bench.place(blocks=[1, 2], block_tokens=30.0))
    assert bench.metric("cached_tokens_total") == 60
    bench.finish(bench.place(blocks=[1, 2], block_tokens=30.0), cached_tokens=16)
    assert bench.metric("cached_tokens_total") == 76


def test_an_arm_is_not_blamed_for_a_callers_rate_limit(bench):
    spec = ExperimentSpec(arms="lmetric,kv-cost", washout=0)
    bench.telemetry.experiments.configure(spec.plan())
    bench.finish()
    bench.telemetry.finish(Record(arrival_s=0.0, time=time.time(), outcome="refused", status=429))
    assert (bench.metric("offered_requests_total"), bench.metric("experiment_offered_requests_total")) == (2, 1)


ODD_NAME = 'a"b\\c\n} 1 é'


@pytest.fixture
def full_page(bench):
    """A page with a sample of every metric."""
    bench.dispatcher.scraped(bench.dispatcher.add_replica(ODD_NAME, [ODD_NAME]), Load(2, 1, 0.5), 0.0)
    bench.telemetry.experiments.configure(ExperimentSpec(arms="lmetric,kv-cost").plan())
    with bench.telemetry.background.reporting("trend"):
        raise KeyError
    bench.finish(bench.place(ODD_NAME), tenant="acme")
    return bench.page()


def test_a_name_stays_one_label_value(bench, full_page):
    assert bench.metric("ttft_seconds_count", model=ODD_NAME, replica=ODD_NAME) == 1


def test_every_metric_is_documented(full_page):
    manual = (Path(__file__).parents[2] / "docs/metrics.md").read_text()
    assert set(re.findall(r"# TYPE (weir_\w+)", full_page)) == set(re.findall(r"`(weir_\w+)", manual))


@pytest.mark.services
def test_promtool_finds_no_fault(full_page):
    checked = subprocess.run(["promtool", "check", "metrics"], input=full_page, text=True, capture_output=True)
    assert checked.returncode == 0, checked.stderr
