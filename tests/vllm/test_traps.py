"""Behaviour of real vLLM that loses or misroutes requests unless a gateway allows for it."""

import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import islice

import pytest

from tests.processes import run_weir
from tests.vllm.servers import CONTEXT, KEY, KV_TOKENS, MODEL, REAL_VLLM, RELEASE, servers, two_ranks
from tests.vllm.streams import CHAT, chat, server_of, streaming, text_of, whole_stream

pytestmark = REAL_VLLM
EIGHT = " one two three four five six seven eight"


def test_limits_are_found_and_the_doctor_agrees(pair, serve):
    rows = serve(pair).http.get("/admin/status").json()["replicas"]
    assert [(row["models"], row["max_model_len"], row["kv_tokens"]) for row in rows] == [
        ([MODEL], CONTEXT, KV_TOKENS)
    ] * 2

    urls = [server.url for server in pair]
    checked = run_weir("doctor", *urls, "--api-key", KEY, "--full-context", "--strict")
    assert checked.returncode == 0, checked.stdout
    assert f"{KV_TOKENS:,} tokens" in checked.stdout
    assert "not authorised" in run_weir("doctor", *urls).stdout


def test_routes_that_vllms_key_leaves_open_are_closed(pair, serve):
    assert pair[0].http.post("/invocations", json=chat(), headers={"authorization": ""}).status_code == 200
    weir = serve(pair, "--api-key", "k")
    assert weir.http.post("/invocations", json=chat()).status_code == 401
    assert weir.http.post("/invocations", json=chat(), headers={"x-api-key": "k"}).status_code == 200
    for path in ("/v1/%2e%2e/invocations", "/v1/chat/completions/..%2f..%2f..%2finvocations"):
        assert weir.http.post(path, json=chat()).status_code == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_engine(pair, serve, stream):
    server, weir = pair[0], serve(pair[:1])
    before = server.metric("vllm:generation_tokens_total")
    with closing(HTTPConnection("127.0.0.1", weir.port)) as client:
        client.request("POST", CHAT, json.dumps(chat(tokens=4000, stream=stream)), {"content-type": "application/json"})
        server.wait_for(lambda: server.metric("vllm:num_requests_running") == 1)
    assert weir.records(1)[0]["outcome"] == "cancelled"
    server.wait_for(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:generation_tokens_total") - before < 4000


def test_a_connection_that_vllm_closed_as_idle_costs_nothing(pair, serve):
    weir = serve(pair[:1])
    for pause in (0, 5):  # vLLM's keep-alive time
        time.sleep(pause)
        assert text_of(whole_stream(weir, chat())) == EIGHT


def test_a_frozen_engine_is_found_behind_a_healthy_page(pair, serve):
    weir = serve(pair, "--policy", "round-robin", "--stall-timeout", "3s")
    with pair[0].frozen():
        assert pair[0].http.get("/health").status_code == 200
        assert [text_of(whole_stream(weir, chat())) for _ in range(4)] == [EIGHT] * 4
        assert weir.metric("weir_replica_up", replica=pair[0].url) == 0
    assert sorted(record["attempts"] for record in weir.records(4)) == [1, 1, 1, 2]
    weir.wait_for(lambda: weir.metric("weir_replica_up") == 2, what="the thawed replica")


def test_a_long_response_that_is_not_streamed_is_no_stall(pair, serve):
    weir = serve(pair, "--stall-timeout", "2s")
    assert weir.http.post(CHAT, json=chat(tokens=200)).json()["usage"]["completion_tokens"] == 200
    assert weir.records(1)[0]["attempts"] == 1


@pytest.mark.parametrize("stream", [True, False])
def test_follow_ups_reach_the_replica_that_stored_the_response(pair, serve, stream):
    weir, other = (serve(pair, "--policy", "round-robin") for _ in range(2))
    body = {"model": MODEL, "input": "Say[[Yes.]]", "store": True}
    for _ in pair:
        if stream:
            stored = whole_stream(weir, body, "/v1/responses")[-1]["response"]["id"]
        else:
            stored = weir.http.post("/v1/responses", json=body).json()["id"]
        assert sorted(server.http.get(f"/v1/responses/{stored}").status_code for server in pair) == [200, 404]
        for gateway in (weir, weir, other, other):
            assert gateway.http.post("/v1/responses", json=body | {"previous_response_id": stored}).status_code == 200
            assert gateway.http.get(f"/v1/responses/{stored}").json()["id"] == stored


@pytest.mark.skipif(RELEASE < (0, 35), reason="it has no --max-num-queued-reqs")
def test_overload_is_retried_and_sigterm_is_no_clean_end(pair, serve):
    with servers(1, "--max-num-queued-reqs", 1) as (narrow,):
        weir = serve([narrow, pair[0]], "--policy", "round-robin")
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda _: whole_stream(weir, chat(tokens=40)), range(16)))
        assert [text_of(events) for events in answers] == [EIGHT * 5] * 16
        assert narrow.metric("vllm:admission_rejections_total") == weir.metric("weir_retries_total") > 0

        weir = serve([narrow], "--stall-timeout", "3s")
        with streaming(weir, chat(tokens=4000)) as (_, events):
            assert text_of(islice(events, 5))
            narrow.signal(signal.SIGTERM)
            *_, last = events
        assert "error" in last
        assert weir.records(1)[0]["outcome"] == "failed"


def test_each_rank_is_a_replica_and_an_engines_death_is_survived(pair, serve):
    with servers(1, *two_ranks(), "--api-server-count", 1) as (both,):
        weir = serve([both], "--ranks", "auto", "--policy", "round-robin", replicas=2)
        for _ in range(4):
            assert weir.http.post(CHAT, json=chat(), headers={"x-data-parallel-rank": "0"}).status_code == 200
        both.wait_for(lambda: both.metric("vllm:request_success_total") == 4)
        assert [both.metric("vllm:request_success_total", engine=rank) for rank in "01"] == [2, 2]
        assert [row["kv_tokens"] for row in weir.http.get("/admin/status").json()["replicas"]] == [KV_TOKENS] * 2

        weir = serve([both, pair[0]], "--policy", "round-robin")
        while True:
            with streaming(weir, chat(tokens=4000)) as (response, events):
                if server_of(response, [both, pair[0]]) is both:
                    both.engine().kill()
                    *_, last = events
                    break
        assert "error" in last
        assert [text_of(whole_stream(weir, chat())) for _ in range(4)] == [EIGHT] * 4
