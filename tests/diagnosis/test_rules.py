import re
from pathlib import Path
from random import Random

import pytest

from gateway.core.record import Record
from gateway.diagnosis.reasons import MEANINGS
from gateway.diagnosis.rules import diagnose
from gateway.diagnosis.symptoms import Symptoms

ROOT = Path(__file__).parents[2]
NAMED = re.compile(
    r'\b(?:Refusal|Rejected|end|on_broken|_abandon|_blame|_break|give_up)\([^()"]*(?:"\w+", )??"(\w+_\w+)"'
)


def row(second, **fields):
    usual = {"input_tokens": 500, "output_tokens": 11, "ttft_ms": 50, "e2e_ms": 150, "slo": "ttft=1s", "replica": "a"}
    return Record(arrival_s=second, **usual | fields)


def test_every_reason_in_the_source_has_a_meaning():
    files = [file for package in ("gateway", "loadtest/live") for file in (ROOT / package).rglob("*.py")]
    codes = {code for file in files for code in NAMED.findall(file.read_text())}
    assert len(codes) > 30 and codes - MEANINGS.keys() == set()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "healthy"),
        ({"outcome": "failed", "reason": "connect_failed"}, "failures"),
        ({"outcome": "refused", "reason": "token_budget"}, "tenant_limit"),
        ({"outcome": "refused", "reason": "kv_full"}, "kv_cache"),
        ({"outcome": "invalid", "reason": "invalid_api_key"}, "bad_requests"),
        ({"lag_ms": 400}, "tester"),
        ({"ttft_ms": 5000, "e2e_ms": 5100}, "gateway"),  # late, with nothing running
    ],
)
def test_the_cause_of_most_requests_is_named_with_a_next_step(fields, cause):
    found = diagnose(Symptoms.of(row(second, **fields if second > 20 else {}) for second in range(100)))
    assert found.cause == cause and bool(found.advice) == bool(found.command) == (cause != "healthy")
    assert MEANINGS.get(fields.get("reason"), "") in " ".join(found.evidence)


@pytest.mark.parametrize(("until", "named"), [(60, False), (100, True)])
def test_a_replica_is_slow_only_if_it_stays_so(until, named):
    def answer(second, replica):
        slow = replica == "a" and 40 <= second < until
        return row(second, replica=replica, slo="tpot=50ms", e2e_ms=1050 if slow else 150)

    found = diagnose(Symptoms.of(answer(second, replica) for second in range(100) for replica in "abc"))
    assert (found.cause == "slow_replica") == named


def test_a_short_incident_in_a_long_log_is_found_in_any_order():
    broken = {"outcome": "failed", "reason": "stream_cut", "replica": "b"}
    rows = [row(second, **broken if 9000 <= second < 9040 else {}) for second in range(20_000)]
    found = diagnose(Symptoms.of(rows))
    assert (found.cause, found.culprit, found.start, found.end) == ("failures", "b", 9000, 9039)
    Random(0).shuffle(rows)
    assert diagnose(Symptoms.of(rows)) == found
