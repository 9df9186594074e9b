"""Budgets, caps and keys in running gateways, with a real Redis."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
import redis

from gateway.access.state_file import read_state
from tests.fleet.traffic import answer_after
from tests.processes import gateway, redis_server, wait_for
from tests.proxy.rig import CHAT, HELLO
from tests.scripted import ScriptedReplica, status

KEY, ADMIN = {"x-api-key": "k"}, {"x-api-key": "admin"}
COST = 100  # tokens of each answer
ANSWER = status(200, {"choices": [], "usage": {"prompt_tokens": 60, "completion_tokens": 40}})


def hashed(key):
    return "sha256:" + sha256(key.encode()).hexdigest()


@pytest.fixture
def replica():
    with ScriptedReplica() as replica:
        replica.default = ANSWER
        yield replica


@pytest.fixture
def serve(replica, tmp_path):
    def start(*flags, state="state.json", **limits):
        settings = {"tenants": {"acme": {"api_keys": [hashed("k")], **limits}}, "admin_key": hashed("admin")}
        (config := tmp_path / "weir.yaml").write_text(json.dumps(settings | {"state_file": str(tmp_path / state)}))
        return gateway("--config", config, *flags, backends=[replica.url])

    return start


def ask(weir, path=CHAT):
    return weir.http.post(path, json=HELLO, headers=KEY)


def until_refused(weir):
    return next(served for served in range(200) if ask(weir).status_code != 200)


def meet(*gateways):
    for weir in gateways:
        weir.wait_for(lambda weir=weir: weir.http.get("/admin/status", headers=ADMIN).json()["peers"])


def test_a_restart_does_not_renew_a_budget_without_redis(serve, tmp_path):
    with serve(tokens_per_day=5 * COST) as weir:
        assert [ask(weir).status_code for _ in range(2)] == [200, 200]
        assert weir.stop() == 0
    with serve(tokens_per_day=5 * COST) as weir:
        assert ask(weir).status_code == 200
        wait_for(lambda: sum(read_state(tmp_path / "state.json").values()) == 2 * 3 * COST)  # for the day and the month
        weir.kill()
    with serve(tokens_per_day=5 * COST) as weir:
        assert until_refused(weir) == 2
        refusal = ask(weir)
        assert (refusal.status_code, refusal.headers["x-should-retry"]) == (429, "false")
        assert 0 < int(refusal.headers["retry-after"]) <= 86400 and "renews at" in refusal.text
        assert ask(weir, "/tokenize").status_code == 200


@pytest.mark.services
def test_two_gateways_overdraw_by_no_more_than_is_in_flight_and_a_restart_renews_nothing(serve, replica, tmp_path):
    replica.default = lambda turn: (threading.Event().wait(0.05), ANSWER(turn))
    with redis_server() as server:
        start = lambda: serve("--redis", server.url, tokens_per_month=40 * COST)  # noqa: E731
        with start() as first, start() as second, ThreadPoolExecutor(4) as callers:
            meet(first, second)
            served = sum(callers.map(until_refused, [first, second] * 2))
            assert 40 <= served <= 40 + 4
            with redis.Redis(port=server.port, host="127.0.0.1") as client:
                saved = lambda: sum(n for key in client.keys("*budgets*") for _, n in client.zscan_iter(key))  # noqa: E731
                wait_for(lambda: saved() == 2 * served * COST)
        with start() as third:
            assert until_refused(third) == 0
    assert not (tmp_path / "state.json").exists()


@pytest.mark.services
def test_an_outage_of_redis_neither_renews_nor_loses_spending(serve, tmp_path):
    with redis_server() as server, serve("--redis", server.url, tokens_per_day=5 * COST) as weir:
        assert ask(weir).status_code == 200 and not (tmp_path / "state.json").exists()
        server.kill()
        assert ask(weir).status_code == 200
        wait_for(lambda: sum(read_state(tmp_path / "state.json").values()) == 2 * 2 * COST)
    with serve("--redis", server.url, tokens_per_day=5 * COST) as weir:
        assert ask(weir).status_code == 200
        with redis_server(port=server.port) as empty:
            with redis.Redis(port=empty.port, host="127.0.0.1") as client:
                wait_for(lambda: len(client.keys("*budgets*")) == 2)
            weir.kill()
            with serve("--redis", empty.url, state="elsewhere.json", tokens_per_day=5 * COST) as other:
                assert until_refused(other) == 2


@pytest.mark.services
def test_max_inflight_counts_queued_requests_at_every_gateway(serve, replica):
    released = threading.Event()
    with redis_server() as server, ThreadPoolExecutor() as callers:
        flags = ("--redis", server.url, "--max-inflight", 1, "--queue-timeout", "5m")
        with serve(*flags, max_inflight=2) as first, serve(*flags, max_inflight=2) as second:
            meet(first, second)
            replica.default = answer_after(released.wait)
            held = [callers.submit(ask, first) for _ in range(2)]
            first.wait_for(lambda: first.metric("weir_queued_requests") == 1)
            threading.Event().wait(0.3)  # many report intervals
            try:
                assert all("limit of 2 requests in flight" in ask(weir).text for weir in (first, second))
            finally:
                released.set()
            assert [answer.result().status_code for answer in held] == [200, 200]
            second.wait_for(lambda: ask(second).status_code == 200)


def test_calls_without_work_are_free_and_a_refused_edit_shows(serve, replica, tmp_path):
    with serve(requests_per_minute=1) as weir:
        replica.next(status(400))
        assert [ask(weir).status_code, ask(weir, "/tokenize").status_code] == [400, 200]
        assert weir.http.get("/v1/models", headers=KEY).status_code == 200
        assert until_refused(weir) == 1
        assert weir.http.get("/admin/status", headers={"x-api-key": hashed("admin")}).status_code == 401
        assert not (tmp_path / "state.json").exists()

        assert weir.metric("weir_config_last_reload_successful") == 1
        config = tmp_path / "weir.yaml"
        revoked = config.read_text().replace(hashed("k"), "new")
        for text, successful, answer in (revoked.replace("api_keys", "api_kys"), 0, 200), (revoked, 1, 401):
            config.write_text(text)
            weir.http.post("/admin/reload", headers=ADMIN)
            assert weir.metric("weir_config_last_reload_successful") == successful
            assert ask(weir, "/tokenize").status_code == answer
