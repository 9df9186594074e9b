"""Aliases, weighted pools and external pools, over sockets."""

import json
import threading
import time

import pytest

from gateway.proxy.form import read_form
from gateway.proxy.splice import Splice
from tests.processes import wait_for
from tests.proxy.rig import CHAT, HELLO, STREAM, payloads
from tests.scripted import DONE, WHOLE, ScriptedReplica, chunk, event, reset, status, stream, token

ALIASED = {"m": {"aliases": ["gpt", "claude-*"]}}
TRAP = '"model":"m"'


def key(name):
    return {"authorization": f"Bearer {name}"}


@pytest.fixture
def overflowing(start):
    """A replica that is kept at its cap, and a provider."""
    release, threads = threading.Event(), []

    def begin(base_path="", **settings):
        provider = ScriptedReplica(base_path=base_path)
        provider.pages = dict.fromkeys(("/health", "/metrics", "/v1/models"))  # to ask for one is an error
        backend = {"url": provider.url + ("" if base_path else "/v1"), "api_key": "theirs"}
        rig = start(
            replicas=[home := ScriptedReplica(), provider],
            backends=[home.url],
            backend_api_key="fleet",
            max_inflight=1,
            pools={"out": {"backends": [backend], "external": True, "model": "their-m"}},
            models={"m": {"overflow": ["out"]}},
            tenants={"t": {"api_keys": "t", "cache_salt": "salt"}, "inside": {"api_keys": "inside", "external": False}},
            **settings,
        )
        home.next(stream(token("a"), release.wait, DONE))
        threads.append(threading.Thread(target=lambda: rig.http.post(CHAT, json=STREAM, headers=key("t"))))
        threads[0].start()
        wait_for(lambda: home.received)
        return rig, provider, release

    yield begin
    release.set()
    threads[0].join()


def test_a_chat_stream_comes_back_under_its_alias_by_the_splice(start, monkeypatch):
    spliced, relay, texts = [], Splice.relay, ["one", TRAP, "100%", "m", "four"]
    monkeypatch.setattr(Splice, "relay", lambda self, data: spliced.append(relay(self, data)) or spliced[-1])
    steps = [step for text in texts for step in (token(text, model="m"), lambda: time.sleep(0.03))]
    rig = start(stream(*steps, chunk({}, "stop", model="m"), DONE), models=ALIASED)
    events = payloads(rig.http.post(CHAT, json=STREAM | {"model": 'claude-%s"é'}).content)
    assert {each["model"] for each in events} == {'claude-%s"é'}
    assert [each["choices"][0]["delta"].get("content") for each in events] == [*texts, None]
    assert any(spliced) and rig.received[0].json["model"] == "m"
    assert (rig.record().model, rig.record().requested_model, rig.record().pool) == ("m", 'claude-%s"é', "default")


@pytest.mark.parametrize(
    ("path", "envelope", "last"),
    [("/v1/messages", "message", "message_stop"), ("/v1/responses", "response", "response.completed")],
)
def test_other_dialects_are_renamed_in_their_envelope_only(start, path, envelope, last):
    inner = {"content": [{"type": "tool_use", "input": {"model": "m"}}], "model": "m"}
    events = event({"type": "start", envelope: inner}, "start"), event({"type": last}, last)
    rig = start(stream(*events), status(200, inner), models=ALIASED)
    streamed = rig.http.post(path, json=STREAM | {"model": "gpt"}).content
    assert streamed.startswith(b"event: start\n") and payloads(streamed)[0][envelope] == inner | {"model": "gpt"}
    assert rig.http.post(path, json=HELLO | {"model": "gpt"}).json() == inner | {"model": "gpt"}


def test_a_form_is_renamed_and_its_file_is_not(start):
    rig, audio = start(models=ALIASED), b'\r\n--x\r\nContent-Disposition: form-data; name="model"\r\n\r\ngpt'
    rig.http.post("/v1/audio/transcriptions", data={"model": "gpt", "language": "no"}, files={"file": audio})
    fields = read_form(rig.received[0].headers["content-type"].encode(), rig.received[0].body)
    assert fields == {"model": "m", "language": "no", "file": audio.decode()}


def test_an_alias_is_listed_and_allowed_as_its_model_is(start):
    tenants = {"a": {"api_keys": "a", "models": ["m"]}, "b": {"api_keys": "b", "models": ["gpt", "other"]}}
    rig = start(replicas=[ScriptedReplica(["m", "other"])], models=ALIASED, tenants=tenants)
    listed = [[card["id"] for card in rig.http.get("/v1/models", headers=key(k)).json()["data"]] for k in "ab"]
    assert listed == [["m", "gpt"], ["other"]]
    assert rig.http.get("/v1/models/claude-x", headers=key("a")).json()["id"] == "claude-x"
    assert [rig.http.post(CHAT, json=HELLO | {"model": "gpt"}, headers=key(k)).status_code for k in "ab"] == [200, 403]


def test_an_unknown_name_is_logged_within_bounds(start):
    rig = start(models=ALIASED)
    assert rig.http.post(CHAT, json=HELLO | {"model": "claude-" + "x" * 999}).status_code == 404
    assert (rig.record().model, len(rig.record().requested_model)) == (None, 256)


def test_a_canary_gets_its_own_name_its_sessions_and_no_request_once_it_is_dead(start):
    stable, canary = ScriptedReplica(), ScriptedReplica(["m-fp8"])
    canary.default = status(200, WHOLE | {"model": "m-fp8"})
    pools, models = {"canary": {"backends": canary.url, "model": "m-fp8"}}, {"m": {"pools": ["default", "canary"]}}
    rig = start(replicas=[stable, canary], backends=[stable.url], pools=pools, models=models)

    def ask(named=True):
        answers = [
            rig.http.post(CHAT, json=HELLO, headers={"x-session-id": str(n)} if named else {}) for n in range(24)
        ]
        assert all(answer.status_code == 200 and answer.json().get("model", "m") == "m" for answer in answers)
        return [answer.headers["x-weir-pool"] for answer in answers]

    assert ask() == ask() and set(ask()) == set(ask(named=False)) == {"default", "canary"}
    assert {seen.json["model"] for seen in canary.received} == {"m-fp8"}
    canary.kill()
    assert set(ask()) == {"default"}


@pytest.mark.parametrize(("base_path", "path"), [("", CHAT), ("/v1beta/openai", "/v1beta/openai/chat/completions")])
def test_a_provider_gets_only_what_is_its_own(overflowing, base_path, path):
    rig, provider, _ = overflowing(base_path, resume_streams=True)
    provider.next(stream(token("a", model="their-m-2026"), DONE))
    private = key("t") | {"x-session-id": "s", "x-api-key": "t", "x-team": "x"}
    answer = rig.http.post(CHAT, json=STREAM | {"top_k": 3, "ignore_eos": True, "seed": 1}, headers=private)
    assert answer.headers["x-weir-pool"] == "out" and payloads(answer.content)[0]["model"] == "m"
    (seen,) = provider.received
    assert seen.json == STREAM | {"model": "their-m", "seed": 1, "stream_options": {"include_usage": True}}
    assert (seen.path, seen.headers["authorization"]) == (path, "Bearer theirs")
    assert set(seen.headers) == {"host", "authorization", "content-type", "content-length", "accept", "user-agent"}
    assert (rig.record().pool, rig.record().home_pool) == ("out", "default")
    assert 'weir_overflow_requests_total{model="m",home="default",pool="out"} 1' in rig.http.get("/metrics").text


def test_what_may_not_leave_is_refused_at_home(overflowing):
    rig, provider, _ = overflowing(max_queue=0)
    for path, body, caller in (
        (CHAT, HELLO, "inside"),
        (CHAT, HELLO | {"structured_outputs": {"regex": "a"}}, "t"),
        ("/v1/messages", HELLO, "t"),
    ):
        assert rig.http.post(path, json=body, headers=key(caller)).status_code == 503
    assert not provider.received


def test_a_providers_429_is_honoured_and_is_a_refusal_at_home(overflowing):
    rig, provider, _ = overflowing(queue_timeout=0.05)
    provider.next(status(429, retry_after="60"))
    assert [rig.http.post(CHAT, json=HELLO, headers=key("t")).status_code for _ in range(2)] == [503, 503]
    assert len(provider.received) == 1 and (rig.record().outcome, rig.record().reason) == ("refused", "queue_timeout")


@pytest.mark.parametrize("failure", [status(400), status(401), status(500), reset])
def test_a_request_that_a_provider_fails_is_served_at_home(overflowing, failure):
    rig, provider, release = overflowing()
    provider.default = lambda turn: (release.set(), failure(turn))
    answer = rig.http.post(CHAT, json=HELLO | {"top_k": 3}, headers=key("t"))
    assert (answer.status_code, answer.headers["x-weir-pool"], rig.received[-1].json["top_k"]) == (200, "default", 3)


def test_a_model_may_live_at_a_provider_alone_with_its_stored_responses(start):
    provider, stored = ScriptedReplica(), status(200, {"id": "resp_1", "model": "their-m"})
    pools = {"out": {"backends": provider.url, "external": True, "model": "their-m", "apis": "responses"}}
    scripts = stored, stored, status(429, retry_after="7")
    rig = start(*scripts, replicas=[provider], backends=[], pools=pools, models={"m": {"pools": "out"}})
    assert [card["id"] for card in rig.http.get("/v1/models").json()["data"]] == ["m"]
    assert json.loads(rig.http.post(CHAT, json=HELLO).content)["error"]["reason"] == "no_pool"
    made = rig.http.post("/v1/responses", json={"model": "m", "input": "hi"}).json()
    assert made == rig.http.get("/v1/responses/resp_1").json() == {"id": "resp_1", "model": "m"}
    assert rig.http.get("/v1/responses/resp_2").status_code == 404
    busy = rig.http.post("/v1/responses", json={"model": "m", "input": "hi"})
    assert (busy.status_code, busy.headers["retry-after"], len(provider.received)) == (503, "7", 3)
