"""Programs and files made for the gateway of release 0.1.0.

That release wrote what is in stored/, or accepted it. Never regenerate those files. Its lists are lower bounds.
"""

import json

import pytest
import redis

from tests.processes import gateway, redis_server
from tests.release.surface import ADMIN, STORED, configured, fields, observe, of_metrics
from tests.scripted import ScriptedReplica, reset, status

SURFACE = json.loads((STORED / "surface.json").read_text())
ROUTES = """/v1/chat/completions /v1/completions /v1/responses /v1/responses/resp_1/cancel /v1/messages
/v1/messages/count_tokens /v1/embeddings /rerank /v1/rerank /v2/rerank /score /v1/score /tokenize"""


def test_statuses_headers_fields_and_metrics_remain(tmp_path):
    seen = observe(tmp_path)
    missing = {name: set(pinned.split()) - seen.get(name, set()) for name, pinned in SURFACE.items()}
    assert {name: lost for name, lost in missing.items() if lost} == {}


def test_every_route_reaches_a_replica_and_failures_keep_their_labels():
    body = {"model": "m", "prompt": "a", "input": "a", "messages": [{"role": "user", "content": "a"}]}
    with ScriptedReplica() as replica, gateway(backends=[replica.url]) as weir:
        replica.default = status(200, {"id": "resp_1"})
        answers = {path: weir.http.post(path, json=body) for path in ROUTES.split()}
        for path in ("/v1/audio/transcriptions", "/v1/audio/translations"):
            answers[path] = weir.http.post(path, data={"model": "m"}, files={"file": b"sound"})
        answers["/v1/responses/resp_1"] = weir.http.get("/v1/responses/resp_1")
        assert {path: answer.status_code for path, answer in answers.items()} == dict.fromkeys(answers, 200)
        assert [each.path for each in replica.received] == list(answers)

        replica.default = reset
        assert weir.http.post("/v1/completions", json=body).status_code >= 500
        metrics = of_metrics(weir)
        assert metrics["metric weir_retries"] >= {"replica", "reason"}


@pytest.mark.services
def test_an_experiment_in_redis_opens_whole(tmp_path):
    then = json.loads((STORED / "experiment.json").read_text())
    with redis_server() as server, redis.Redis("127.0.0.1", server.port) as client:
        for key, rows in json.loads((STORED / "redis.json").read_text()).items():
            client.hset(key, mapping=rows)
        with configured(tmp_path, server.url) as weir:
            now = weir.http.get(f"/admin/experiments/{then['id']}", headers=ADMIN).json()
            assert fields(now) >= fields(then)
            for key in ("state", "started", "ended"):
                assert now[key] == then[key]
            for key in ("arms", "slices"):
                assert [
                    {name: new[name] for name in old} for old, new in zip(then[key], now[key], strict=True)
                ] == then[key]
