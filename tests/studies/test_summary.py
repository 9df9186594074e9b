from math import inf

import numpy
import pytest

from gateway.core.record import Record
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo
from loadtest.percentile import percentile
from loadtest.studies.detail import STEPS, detail
from loadtest.studies.summary import output_rate, summarize

SLO = Slo(ttft=1.0, tpot=0.05)


def record(**fields):
    usual = {"arrival_s": 0.0, "input_tokens": 100, "output_tokens": 11, "ttft_ms": 100.0, "e2e_ms": 300.0}
    return Record(**usual | fields)


def unserved(outcome, **fields):
    return record(outcome=outcome, ttft_ms=None, e2e_ms=None, **fields)


def test_each_outcome_counts_as_defined():
    records = [
        record(),
        record(ttft_ms=1500.0, e2e_ms=1600.0),
        record(e2e_ms=700.0),
        record(output_tokens=1, e2e_ms=100.0),
        unserved("refused", reason="no_slack"),
        unserved("failed", status=500),
        unserved("cancelled", total_ms=2000.0),
        unserved("cancelled", total_ms=20.0),
        unserved("invalid"),
    ]
    summary = summarize(records, SLO, window_s=4.0)
    assert (summary.requests, summary.offered, summary.good) == (9, 7, 2)
    assert (summary.attainment, summary.goodput_rps, summary.refused_share) == (2 / 7, 0.5, 1 / 7)
    assert summary.misses == {"ttft": 1, "tpot": 1, "refused": 1, "failed": 1, "cancelled": 1}
    assert summary.reasons == {"cancelled": 2, "refused: no_slack": 1, "failed: HTTP 500": 1, "invalid": 1}


def test_refusing_a_long_prompt_shows_in_tokens_and_by_size():
    records = [record(input_tokens=89)] * 9 + [unserved("refused", input_tokens=9089)]
    summary = summarize(records, SLO, 1.0)
    assert (summary.attainment, summary.token_attainment) == (0.9, 0.09)
    assert [(part.name, part.attainment) for part in summary.by_prompt_size] == [("≤256", 1.0), ("≤16k", 0.0)]


def test_a_class_is_held_to_its_own_slo():
    settings = Settings(slo=SLO, classes={"batch": ServiceClass(Slo(e2e=60.0))})
    slow = {"ttft_ms": 5000.0, "e2e_ms": 5100.0}
    summary = summarize([record(**slow), record(**slow, service_class="batch")], settings, 1.0)
    assert {part.name: part.attainment for part in summary.by_class} == {"batch": 1.0, "default": 0.0}


def test_no_records_give_zeros_and_unknown_latencies():
    summary = summarize([], SLO, 0.0)
    assert (summary.attainment, summary.goodput_rps, summary.ttft_ms.p50) == (0, 0, None)


@pytest.mark.parametrize("percent", [0, 50, 95, 99, 100])
def test_percentiles_are_numpys(percent):
    values = [1.0, 2.0, 4.0, 8.0, 50.0, 51.0]
    assert percentile(values, percent) == pytest.approx(numpy.percentile(values, percent))


def test_a_percentile_among_the_unserved_is_infinite():
    assert [percentile([1.0, 2.0, inf, inf], percent) for percent in (0, 50, 99)] == [1.0, inf, inf]


def test_throughput_counts_only_the_tokens_delivered_in_the_window():
    assert output_rate([record(output_tokens=100, ttft_ms=1000.0, e2e_ms=11000.0)], 0.0, 6.0) == 50 / 6


def test_the_timeline_moves_a_request_from_the_queue_to_its_replica():
    held = record(queue_ms=3000.0, ttft_ms=6000.0, e2e_ms=12000.0, replica="a")
    shape = detail([held], Settings(), window_s=12.0)
    quarters = [STEPS // 8 + quarter * STEPS // 4 for quarter in range(4)]
    assert [shape.queued[step] for step in quarters] == [1, 0, 0, 0]
    assert [shape.starting[step] for step in quarters] == [0, 1, 0, 0]
    assert [shape.inflight["a"][step] for step in quarters] == [0, 1, 1, 1]
