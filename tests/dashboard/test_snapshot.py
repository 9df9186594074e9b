import json

import pytest

from gateway.core.record import Record
from gateway.telemetry.casebook import MOST_BLOCKS, MOST_RECORDS, Casebook
from gateway.telemetry.trend import MOST_ENDS, STEPS, Trend
from tests.processes import gateway
from tests.scripted import ScriptedReplica


def test_an_outage_and_errors_outside_the_log_are_shown_behind_the_key(tmp_path):
    with ScriptedReplica() as one, ScriptedReplica(["other"]) as two, ScriptedReplica() as spare:
        settings = {"admin_key": "admin", "api_keys": ["k"], "slo": "ttft=1s"}
        (tmp_path / "weir.yaml").write_text(json.dumps(settings))
        with gateway("--config", tmp_path / "weir.yaml", backends=[one.url, two.url, spare.url]) as weir:
            weir.wait_for(lambda: weir.metric("weir_replica_up") == 3)
            assert weir.http.get("/admin/dashboard").status_code == 401
            assert weir.http.get("/v1/models").status_code == 401
            assert weir.http.post("/chat/completions").status_code == 404
            assert weir.http.get("/admin/experiments/absent", headers={"x-api-key": "admin"}).status_code == 404
            two.kill()
            spare.kill()

            def settled():
                seen = weir.http.get("/admin/dashboard", headers={"x-api-key": "admin"}).json()
                down = [replica["state"] for replica in seen["replicas"]].count("down")
                return down == 2 and len(seen["reasons"]) == 2 and seen

            seen = weir.wait_for(settled)
    states = [(row["model"], row["state"], row["live"], row["replicas"]) for row in seen["models"]]
    assert states == [("other", "down", 0, 1), ("m", "degraded", 1, 2)]
    assert seen["diagnosis"]["finding"] == "No live replica serves other."
    assert {row["code"]: row["requests"] for row in seen["reasons"]} == {"missing_api_key": 1, "unknown_path": 1}
    assert not any("does not know" in row["meaning"] for row in seen["reasons"])


def test_a_step_keeps_every_count_but_not_every_tenant_and_old_steps_go():
    trend = Trend()
    for number in range(5000):
        trend.add(Record(arrival_s=0, outcome="refused", reason="no_slack", tenant=str(number)), "refused", "m", "")
    trend.close_step(0, 2, 0, 0)
    offered, _, ends = trend.counts()
    assert (len(ends), ends.total(), offered) == (MOST_ENDS + 1, 5000, {("m", ""): 5000})
    assert trend.steps[-1].refusals == {"no_slack": 5000}
    for _ in range(STEPS):
        trend.close_step(0, 2, 0, 0)
    assert not any(trend.counts())


async def known(casebook, now):
    return sum(case.weight for case in (await casebook.symptoms(now)).offered())


@pytest.mark.parametrize(("blocks", "kept"), [(0, MOST_RECORDS), (1024, MOST_BLOCKS // 1024)])
async def test_unread_records_are_bounded(blocks, kept):
    casebook, hashes = Casebook(), list(range(blocks))
    for number in range(MOST_RECORDS + 100):
        casebook.add(Record(arrival_s=0, time=1000 + number / 100, hash_ids=hashes))
    assert await known(casebook, 1100) == pytest.approx(kept)


async def test_symptoms_add_up_while_watched_and_end_with_the_window():
    casebook = Casebook()
    for look in 1, 2:
        for number in range(3000):
            casebook.add(Record(arrival_s=0, time=1000 + look + number / 3000))
        assert await known(casebook, 1010) == pytest.approx(3000 * look)
    assert await known(casebook, 1400) == 0
