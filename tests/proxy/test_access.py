"""Keys, salts and the engine controls that clients may not touch."""

from tests.proxy.rig import CHAT, HELLO, raw
from tests.scripted import ScriptedReplica, status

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


def holding(replica):
    """Makes one response named after its port, and knows no other."""

    def script(turn):
        seen = turn.request_seen
        wanted = seen.json.get("previous_response_id") if seen.body else seen.path.split("/")[3]
        own = f"resp_{replica.port}"
        (status(200, {"id": own}) if wanted in (None, own) else status(404))(turn)

    replica.default = script
    return replica


def follow_ups(rig, response_id, headers=None):
    body = {"model": "m", "previous_response_id": response_id}
    return [
        rig.http.post("/v1/responses", json=body, headers=headers).status_code,
        rig.http.get(f"/v1/responses/{response_id}", headers=headers).status_code,
        rig.http.post(f"/v1/responses/{response_id}/cancel", headers=headers).status_code,
    ]


def test_follow_ups_reach_the_replica_that_holds_the_response_and_only_for_its_tenant(start):
    rig = start(replicas=[holding(ScriptedReplica()) for _ in range(3)], tenants=TENANTS)
    made = rig.http.post("/v1/responses", json={"model": "m", "input": "a"}, headers=A).json()["id"]
    assert follow_ups(rig, made, A) == [200] * 3
    assert follow_ups(rig, made, B) == [404] * 3
    assert sorted(len(replica.received) for replica in rig.replicas) == [0, 0, 4]


def test_response_made_through_another_gateway_is_found(start):
    rig = start(replicas=[holding(ScriptedReplica()) for _ in range(5)])
    for replica in rig.replicas:
        assert follow_ups(rig, f"resp_{replica.port}") == [200] * 3
    assert follow_ups(rig, "resp_none") == [404] * 3
