"""Retries, whole responses, the gate on tokens, and limits that grow with the prompt."""

import json
from types import SimpleNamespace

import pytest

from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.studies.goal import Goal
from loadtest.studies.summary import summarize
from loadtest.workload.spec import WorkloadSpec
from tests.live.stranger import Stranger

TWIN = "--sim llama-8b-h100 --workload 2000x16 --rate 40 --limit 30"
GROWING = "ttft=1s+60ms/1k,tpot=50ms"


def test_retries_are_reported_and_a_studys_rows_all_replay(weir):
    run = weir(f"bench {TWIN} --policy least-inflight --max-inflight 1 --max-queue 0 --retries 2")
    rows, summary = run.rows(), run.summary
    assert summary["retried"] == sum(row["client_attempts"] > 1 for row in rows) > 0
    assert 0 < summary["served_share"] == sum(row["outcome"] == "ok" for row in rows) / 30 < 1
    assert all(word in text for word in ("Retried", "Served") for text in (run.stdout, run.page))
    assert len(WorkloadSpec(trace=run.folder).build().requests) == 30


def test_a_gateways_rows_of_retries_are_no_new_demand(tmp_path):
    row = {"arrival_s": 0, "time": 1.7e9, "input_tokens": 9, "output_tokens": 2}
    rows = [row | {"client_attempts": n} for n in (None, 1, 2, 3)] + [row | {"client_attempts": 2, "lag_ms": 0.0}]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    workload = WorkloadSpec(trace=log).build()
    assert len(workload.requests) == 3 and "Left out 2 rows" in workload.notes[0]


def test_a_live_run_without_streams_records_its_slo(weir):
    with Stranger() as server:
        run = weir(f"bench --url {server.url} --workload 20x5 --concurrency 1 --limit 2 --no-stream --slo {GROWING}")
    assert [(row["stream"], row["slo"], row["client_attempts"]) for row in run.rows()] == [(False, GROWING, 1)] * 2


def test_token_attainment_is_a_gate(weir):
    weir(f"bench {TWIN} --min-token-attainment 99%")
    run = weir(f"bench {TWIN} --policy lmetric --slo tpot=1ms --min-token-attainment 50%", status=1)
    assert "below --min-token-attainment" in run.output and run.summary["served_share"] == 1


def test_a_growing_limit_survives_the_run_folder(weir):
    run = weir(f"bench {TWIN} --slo {GROWING} --shedding none")
    assert run.summary["slo"] == run.json("manifest.json")["flags"]["--slo"] == GROWING
    assert "SLO 1s+60ms/1k" in weir("report out", out="again.html").folder.read_text()


def measured(slo, *records):
    settings = Settings(slo=Slo.parse(slo))
    subject = SimpleNamespace(settings=settings, slo=settings.slo)
    return SimpleNamespace(subject=subject, records=records, result=summarize(records, settings, 1.0))


def test_a_percentile_holds_each_request_to_its_own_limit():
    long = Record(arrival_s=0, input_tokens=50_000, output_tokens=1, ttft_ms=3000, e2e_ms=3000)
    short = Record(arrival_s=0, input_tokens=0, output_tokens=1, ttft_ms=1500, e2e_ms=1500)
    whole = Record(arrival_s=0, input_tokens=0, output_tokens=21, stream=False, e2e_ms=3000)
    margins = [Goal(percentile=99).margin(measured(GROWING, record)) for record in (long, short, whole)]
    assert margins == pytest.approx([0.25, -0.5, -0.5])


def test_a_goal_on_tokens_fails_a_load_that_sheds_the_long_prompts():
    short = Record(arrival_s=0, input_tokens=9, output_tokens=1, ttft_ms=1, e2e_ms=1)
    run = measured("ttft=1s", *[short] * 19, Record(arrival_s=0, input_tokens=190, outcome="refused"))
    assert Goal().margin(run) == pytest.approx(0.05)
    assert Goal(token_attainment=0.8).margin(run) == pytest.approx(-0.3)
