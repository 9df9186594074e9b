import json
import time
from collections import Counter

import pytest
import redis

from tests.experiment.conftest import CHAT
from tests.experiment.test_live import AUTH, KEY, counts, experiment, listed
from tests.processes import gateway, redis_server, wait_for
from tests.scripted import ScriptedReplica, answer, status


def pools_of(weir, requests=40):
    sessions = ({"x-session-id": f"s{n}"} for n in range(requests))
    return Counter(
        weir.http.post("/v1/chat/completions", json=CHAT, headers=s).headers["x-weir-pool"] for s in sessions
    )


@pytest.mark.services
def test_a_guardrail_and_a_promotion_hold_across_gateways_and_a_restart(tmp_path):
    with ScriptedReplica() as stable, ScriptedReplica() as canary, redis_server() as store:
        pools = {"stable": {"backends": [stable.url]}, "canary": {"backends": [canary.url]}}
        config = {"pools": pools, "models": {"m": {"pools": {"stable": 100, "canary": 0}}}}
        (tmp_path / "weir.yaml").write_text(json.dumps(config))
        flags = ["--config", tmp_path / "weir.yaml", "--redis", store.url, "--admin-key", KEY, "--slo", "ttft=250ms"]
        with gateway(*flags) as first, gateway(*flags) as second:
            assert "canary has no weight" in experiment(first, "start", "--pools", "stable,canary").stderr
            started = experiment(first, "start", "--pools", "stable,canary", "--split", "1,3", "--guardrail", "0.8")
            assert "canary carries 3.0 times" in started.stdout, started.stderr
            assert listed(second)[0]["split"] == [0.25, 0.75]
            served = pools_of(second)
            assert served["canary"] > served["stable"] > 0
            wait_for(lambda: {arm["name"]: arm["requests"] for arm in listed(first)[0]["arms"]} == served)
            assert first.metric("weir_experiment_arm") == 2

            canary.default = lambda turn: (time.sleep(0.3), answer(turn))
            wait_for(lambda: pools_of(second, 10) and listed(first)[0]["state"] == "guardrail")
            wait_for(lambda: listed(second)[0]["state"] == "guardrail")
            assert set(pools_of(first) + pools_of(second)) == {"stable"}
            first.http.post("/admin/experiments/latest/promote", json={"arm": "canary"}, headers=AUTH)
            [before] = listed(first)
        canary.default = stable.default
        with gateway(*flags) as restarted:
            assert set(pools_of(restarted)) == {"canary"}
            assert counts(listed(restarted)[0]) == counts(before)
        with redis.Redis.from_url(store.url) as client:  # all that a release without pools reads
            assert client.keys("weir:experiments*") == []


@pytest.mark.parametrize("fault", ["errors", "down"])
def test_a_canary_is_stopped_though_the_stable_pool_answers_for_it(tmp_path, fault):
    with ScriptedReplica() as stable, ScriptedReplica() as canary:
        pools = {"stable": {"backends": [stable.url]}, "canary": {"backends": [canary.url]}}
        config = {"pools": pools, "models": {"m": {"pools": {"stable": 1, "canary": 1}}}}
        (tmp_path / "weir.yaml").write_text(json.dumps(config))
        with gateway("--config", tmp_path / "weir.yaml", "--admin-key", KEY) as weir:
            weir.http.post("/admin/experiments", json={"pools": list(pools), "guardrail": 0.8}, headers=AUTH)
            canary.default = status(500)
            if fault == "down":
                canary.kill()
            assert pools_of(weir, 80) == {"stable": 80}
            arms = listed(weir)[0]["arms"]
            assert [arm["attainment"] for arm in arms] == [1.0, 0.0]
            assert arms[1]["requests"] >= 20
            wait_for(lambda: listed(weir)[0]["state"] == "guardrail")
