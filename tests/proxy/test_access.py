"""Keys, salts and the engine controls that clients may not touch."""

import json

import pytest

from tests.proxy.rig import CHAT, HELLO, raw
from tests.scripted import ScriptedReplica

TENANTS = {
    "a": {"api_keys": ["key-a"], "cache_salt": "secret", "models": ["m"]},
    "b": {"api_keys": ["key-b"], "requests_per_minute": 1},
}
A, B = {"authorization": "Bearer key-a"}, {"x-api-key": "key-b"}


def test_replica_gets_its_own_key_and_never_the_clients(start):
    rig = start(tenants=TENANTS, backend_api_key="replica-key")
    assert rig.http.post(CHAT, json=HELLO).status_code == rig.http.get("/v1/models").status_code == 401
    assert [rig.http.post(CHAT, json=HELLO, headers=key).status_code for key in (A, B)] == [200, 200]
    for request in rig.received:
        assert request.headers.get_all("authorization") == ["Bearer replica-key"]
        assert "key-" not in str(request.headers)
    assert [rig.record(n).tenant for n in (1, 2, 3)] == [None, "a", "b"]


def test_tenants_limits(start):
    rig = start(replicas=[ScriptedReplica(["m", "other"])], tenants=TENANTS)
    assert [card["id"] for card in rig.http.get("/v1/models", headers=A).json()["data"]] == ["m"]
    assert [rig.http.post(CHAT, json={"model": name}, headers=A).status_code for name in ("other", "no")] == [403, 403]
    first, second = (rig.http.post(CHAT, json=HELLO, headers=B) for _ in range(2))
    assert (first.status_code, second.status_code) == (200, 429) and int(second.headers["retry-after"]) > 1
    assert (rig.record(2).model, rig.record(4).outcome) == (None, "refused")


def test_salt_keeps_a_tenants_cache_apart(start):
    rig = start(tenants=TENANTS)
    rig.http.post(CHAT, json=HELLO, headers=A)
    rig.http.post(CHAT, json=HELLO | {"cache_salt": "mine"}, headers=A)
    rig.http.post(CHAT, json=HELLO, headers=B)
    salts = [request.json.get("cache_salt") for request in rig.received]
    assert len(set(salts)) == 3 and salts[2] is None and not {"secret", "mine"} & set(salts)
    assert len({rig.record(n).hash_ids[0] for n in (1, 2, 3)}) == 3


def test_priority_and_rank_are_stripped_however_spelled(start):
    rig = start()
    body = b'{"priority":-1,"model":"m","pri\\u006frity":-2,"data_parallel_rank":1,"metadata":{"priority":1.0}}'
    headers = b"X-Vllm-Priority: -9\r\nx-DATA-parallel-rank: 1\r\nX_data_parallel_rank: 1\r\nX-Session-ID: s\r\n"
    assert rig.exchange(raw(body, headers=headers))[0] == 200
    assert rig.received[0].body == b'{"model":"m","metadata":{"priority":1.0}}'
    assert {name.lower() for name in rig.received[0].headers} == {
        "host",
        "content-length",
        "x-request-id",
        "x-session-id",
    }


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages", "/invocations"])
def test_no_caller_steers_a_transfer_of_the_cache(start, path):
    rig, peer = start(), "___prefill_addr_host:1___decode_addr_host:2"
    steering = {"kv_transfer_params": {"remote_host": "host"}, "ec_transfer_params": {"a": 1}}
    body = HELLO | steering | {"vllm_xargs": steering | {"ngram_size": 3}, "request_id": peer}
    assert rig.http.post(path, json=body, headers={"x-request-id": peer}).status_code == 200
    assert rig.received[0].json == HELLO | {"vllm_xargs": {"ngram_size": 3}}
    assert "addr" not in str(rig.received[0].headers)


def test_a_form_with_controls_among_its_extras_is_refused(start):
    rig, long = start(), '{"a":"' + "a" * 2000 + '","kv_transfer_params":1}'
    for extras, status in ('{"a":1}', 200), ('{"kv_transfer_\\u0070arams":1}', 400), (long, 400):
        form = {"data": {"model": "m", "vllm_xargs": extras}, "files": {"file": b"sound"}}
        assert rig.http.post("/v1/audio/transcriptions", **form).status_code == status


def test_the_salt_is_on_every_api_and_in_the_names_of_media(start):
    rig = start(tenants=TENANTS)
    paths = [CHAT, f"{CHAT}/batch", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v2/embed"]
    for path in [*paths, "/v1/rerank", "/score", "/classify", "/pooling", "/invocations", "/generative_scoring"]:
        rig.http.post(path, json=HELLO, headers=A).raise_for_status()
    assert len({request.json["cache_salt"] for request in rig.received}) == 1
    image = {"type": "image_url", "image_url": None, "uuid": "logo"}
    for key in A, A, B:
        rig.http.post(CHAT, json=HELLO | {"messages": [{"role": "user", "content": [image]}]}, headers=key)
    first, again, unsalted = (request.json["messages"][0]["content"][0]["uuid"] for request in rig.received[-3:])
    assert first == again != unsalted == "logo"
    escaped = json.dumps(HELLO | {"messages": [{"role": "user", "content": [image]}]}).replace("uuid", r"\u0075uid")
    rig.http.post(CHAT, content=escaped, headers=A)
    assert rig.received[-1].json["messages"][0]["content"][0]["uuid"] == first
