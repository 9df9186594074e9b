"""Stored Responses: whose they are, where they are, and those that run in the background."""

import json
import threading
from itertools import count
from uuid import uuid4

import pytest

from gateway.access.access import Access
from gateway.access.tenant import Tenant
from gateway.proxy.stored import Holder, sealed_id
from tests.fleet.traffic import load_page
from tests.processes import wait_for
from tests.proxy.rig import CHAT, HELLO, payloads, raw, read_until
from tests.scripted import ScriptedReplica, event, hang, status, stream

RESPONSES = "/v1/responses"
ASK = {"model": "m", "input": "a secret"}
TENANTS = {name: {"api_keys": [name]} for name in "ab"}
A, B, ANONYMOUS = ({"x-api-key": key} for key in ("a", "b", "anonymous"))
USAGE = {"input_tokens": 7, "output_tokens": 30}
DELTA = event({"type": "response.output_text.delta", "delta": "one"})


class Storing(ScriptedReplica):
    """Keeps Responses as vLLM does. With `processes`, each new connection reaches the next API process."""

    def __init__(self, processes=1):
        super().__init__()
        self.default, self.made, self.answering = self._answer, [], threading.Event()
        self._stores, self._turns = [{} for _ in range(processes)], count()
        self.pages["/metrics"] = 200, b"".join(load_page(engine=rank) for rank in range(processes))
        self.answering.set()

    def _answer(self, turn):
        if not hasattr(turn, "store"):
            turn.store = self._stores[next(self._turns) % len(self._stores)]
        seen = turn.request_seen
        body = seen.json if seen.path == RESPONSES else {}
        wanted = body.get("previous_response_id") if body else seen.path.partition("?")[0].split("/")[3]
        if wanted and wanted not in turn.store:
            return turn.reply(404, {})
        if not body:
            if seen.path.endswith("/cancel"):
                turn.store[wanted]["status"] = "cancelled"
            made = turn.store[wanted]
            return (_streamed(made) if "stream=true" in seen.path else status(200, made))(turn)
        made = {"id": body.get("request_id", f"resp_{uuid4().hex[:16]}"), "previous_response_id": wanted, "model": "m"}
        made |= {"status": "queued"} if body.get("background") else {"status": "completed", "usage": USAGE}
        turn.store[made["id"]] = made
        self.made.append(made)
        self.answering.wait()
        return (_streamed(made) if body.get("stream") else status(200, made))(turn)


def _streamed(made):
    created, completed = (event({"response": made, "type": f"response.{kind}"}) for kind in ("created", "completed"))
    return stream(created, DELTA, then=hang) if made["status"] == "queued" else stream(created, DELTA, completed)


def make(rig, headers=A, **fields):
    answer = rig.http.post(RESPONSES, json=ASK | fields, headers=headers).raise_for_status()
    if not fields.get("stream"):
        return answer.json()["id"]
    (only,) = {each["response"]["id"] for each in payloads(answer.content) if "response" in each}
    return only


def uses(rig, made, headers=None):
    return [
        rig.http.post(RESPONSES, json=ASK | {"previous_response_id": made}, headers=headers).status_code,
        rig.http.get(f"{RESPONSES}/{made}", headers=headers).status_code,
        rig.http.post(f"{RESPONSES}/{made}/cancel", headers=headers).status_code,
    ]


@pytest.mark.parametrize("secret", [{}, {"prefix_hash_key": "secret"}])
def test_a_gateway_that_never_saw_a_response_gives_it_to_its_owner_alone(start, secret):
    replicas, settings = [Storing(), Storing()], {"tenants": TENANTS, "api_keys": "anonymous"} | secret
    before = start(replicas=replicas, **settings)
    ids = [make(before), make(before, stream=True)]
    unnamed = make(before, ANONYMOUS)
    after = start(replicas=replicas, **settings)
    assert uses(after, unnamed, A) == [404] * 3
    for made, replica in zip(ids, replicas, strict=True):
        assert uses(after, made, B) == uses(after, made, ANONYMOUS) == [404] * 3
        assert uses(after, replica.made[0]["id"], B) == uses(after, made[:-9], A) == [404] * 3
        assert after.http.get(f"{RESPONSES}/{made}/input_items", headers=B).status_code == 404
    assert sum(len(replica.received) for replica in replicas) == 3
    assert uses(after, ids[0], A) == uses(after, ids[1], A) == uses(after, unnamed, ANONYMOUS) == [200] * 3
    assert sum(len(replica.received) for replica in replicas) == 3 + 9  # none was searched for


def test_a_caller_sees_only_the_ids_that_it_was_given(start):
    rig = start(replicas=[Storing()], tenants=TENANTS)
    first = make(rig)
    second = make(rig, previous_response_id=first, stream=True)
    fetched = rig.http.get(f"{RESPONSES}/{second}", headers=A).json()
    assert (fetched["id"], fetched["previous_response_id"]) == (second, first)
    replayed = rig.http.get(f"{RESPONSES}/{second}?stream=true", headers=A)
    assert payloads(replayed.content)[-1]["response"] == fetched
    assert rig.record(1).session == rig.record(2).session


def test_a_tenant_can_neither_choose_an_id_nor_refer_to_an_item(start):
    rig = start(replicas=[replica := Storing()], tenants=TENANTS)
    make(rig)
    make(rig, B, request_id=replica.made[0]["id"])
    assert replica.made[0]["id"] != replica.made[1]["id"]
    for item in {"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}:
        assert rig.http.post(RESPONSES, json=ASK | {"input": [item]}, headers=B).status_code == 404
    assert make(rig, B, input=[{"id": "msg_1", "role": "assistant", "content": "hi"}])


@pytest.mark.parametrize(("secret", "after_rotation"), [({}, 404), ({"prefix_hash_key": "secret"}, 200)])
def test_ids_outlive_a_key_only_with_a_secret(start, secret, after_rotation):
    replicas = [Storing()]
    rigs = (
        start(replicas=replicas, tenants=TENANTS | {"a": {"api_keys": k}}, **secret) for k in ("a", ["n", "a"], "n")
    )
    made, new = make(next(rigs)), {"x-api-key": "n"}
    assert [uses(rig, made, new) for rig in rigs] == [[200] * 3, [after_rotation] * 3]


def test_an_id_that_a_tenant_seals_itself_reaches_no_other_route(start):
    rig = start(replicas=[replica := Storing()], tenants=TENANTS)
    tenant = Access([Tenant("b", ("b",))]).identify(b"b")
    for inner in "../../sleep", "x/cancel", "x HTTP/1.1\r\n":
        made = sealed_id(tenant, inner, Holder(replica.url))
        assert rig.http.get(f"{RESPONSES}/{made}", headers=B).status_code == 404
    assert not replica.received


def test_a_providers_response_is_its_owners_after_a_restart(start):
    provider = Storing()
    pools = {"out": {"backends": provider.url, "external": True, "model": "m", "apis": "responses"}}
    settings = {"backends": [], "pools": pools, "models": {"m": {"pools": "out", "aliases": "gpt"}}, "tenants": TENANTS}
    made = make(start(replicas=[provider], **settings), model="gpt")
    after = start(replicas=[provider], **settings)
    assert (uses(after, made, B), uses(after, made, A)) == ([404] * 3, [200] * 3)
    assert after.http.get(f"{RESPONSES}/{made}", headers=A).json()["model"] == "gpt"


@pytest.mark.parametrize("tenants", [{}, {"a": TENANTS["a"]}])
def test_a_lone_caller_may_use_the_engines_own_ids(start, tenants):
    replicas = [Storing() for _ in range(3)]
    before, after = (start(replicas=replicas, tenants=tenants) for _ in range(2))
    for name in "xyz":
        make(before, request_id=name)
        assert uses(after, name, A) == [200] * 3
        assert after.http.get(f"{RESPONSES}/{name}", headers=A).json()["id"] == name
    assert uses(after, "resp_none", A) == [404] * 3


@pytest.mark.parametrize("settings", [{}, {"tenants": TENANTS, "ranks": 3}])
def test_a_response_is_found_in_any_api_process_of_a_data_parallel_server(start, settings):
    rig = start(replicas=[replica := Storing(processes=3)], **settings)
    wait_for(lambda: rig.gateway.fleet.engines(next(iter(rig.gateway.dispatcher.replicas))) == 3)
    for _ in range(3):
        made = make(rig)
        rig.call(lambda: rig.proxy.pool.expire(float("inf")))
        assert uses(rig, made, A) == [200] * 3
    assert {record.attempts for record in rig.records} == {1}
    replica.received.clear()
    assert rig.http.get(f"{RESPONSES}/resp_none", headers=A).status_code == 404 and len(replica.received) < 100


@pytest.mark.parametrize("how", ["answered", "left before the answer", "left the stream"])
def test_a_background_response_is_load_until_it_ends(start, how):
    tenants = {"a": {"api_keys": "a", "max_inflight": 1}}
    rig = start(replicas=[replica := Storing(processes=2)], ranks=2, tenants=tenants)
    body = ASK | {"background": True, "stream": how == "left the stream"}
    if how == "answered":
        make(rig, **body)
    else:
        replica.answering.clear()
        with rig.connect(raw(body, RESPONSES, b"x-api-key: a\r\n")) as connection:
            wait_for(lambda: replica.made)
            if body["stream"]:
                replica.answering.set()
                read_until(connection, b"delta")
        wait_for(lambda: not any(client.busy for client in list(rig.server.clients)))
        replica.answering.set()
    wait_for(lambda: any(each.method == "GET" for each in replica.received) or rig.records)
    assert not rig.records and sum(len(each.requests) for each in rig.gateway.dispatcher.replicas.values()) == 1
    assert rig.http.post(CHAT, json=HELLO, headers=A).json()["error"]["reason"] == "tenant_inflight"
    replica.made[0] |= {"usage": USAGE, "status": "completed"}
    assert (rig.record(2).outcome, rig.record(2).output_tokens) == ("ok", 30)


def test_a_background_response_ends_when_it_is_cancelled_fails_or_is_lost(start):
    rig = start(replicas=[replica := Storing()])
    with rig.http.stream("POST", RESPONSES, json=ASK | {"background": True, "stream": True}) as answer:
        rig.http.post(f"{RESPONSES}/{replica.made[0]['id']}/cancel")
        assert payloads(answer.read())[-1]["code"] == "response_cancelled"  # vLLM leaves this stream open for ever
    make(rig, background=True)
    replica.made[1]["status"] = "failed"
    rig.record(2)
    make(rig, background=True)
    replica.default = status(404)
    rig.record(3)
    replica.default = status(200, {"id": "resp_1", "status": "queued"})
    make(rig, background=True)
    rig.begin_drain()
    assert [(rig.record(n).outcome, rig.record(n).reason) for n in (1, 2, 3, 4)] == [
        ("cancelled", "response_cancelled"),
        ("failed", "replica_error"),
        ("failed", "response_lost"),
        ("cancelled", "draining"),
    ]
    assert json.loads(replica.received[0].body)["background"]
