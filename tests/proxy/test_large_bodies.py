"""A heavy body is read off the event loop, and goes on exactly as a light one would."""

import json
import os
import signal

import psutil
import pytest

from gateway.proxy import body
from gateway.proxy.exchange import Phase
from gateway.proxy.outline import LARGE
from tests.processes import wait_for
from tests.proxy.rig import CHAT, HELLO, STREAM, raw
from tests.proxy.test_phases import reach
from tests.scripted import ROLE, close, status, stream, token

LONG = 'é "\\' * LARGE
IMAGE = {"type": "image_url", "image_url": {"url": LONG}, "uuid": "mine"}
PAD = {"pad": [[]] * 200}  # so that its shape is checked
CASES = [
    (CHAT, STREAM | {"messages": [{"role": "user", "content": LONG + "\ud83d"}], "priority": -1, "user": "u"}),
    (CHAT, HELLO | {"messages": [{"role": "user", "content": [IMAGE]}], "model": "alias"}),
    (CHAT, HELLO | {"vllm_xargs": {"kv_transfer_params": 1, "other": LONG}, "metadata": {"a": LONG}}),
    ("/v1/completions", {"model": "m", "prompt": [list(range(9000))] * 2}),
    ("/invocations", {"model": "m", "prompt": LONG}),
    ("/tokenize", {"model": "m", "prompt": LONG}),
    ("/v1/responses", {"model": "m", "input": [{"role": "user", "content": LONG}, {"id": "theirs"}]}),
    (CHAT, HELLO | {"model": "unknown", "x": LONG}),
]
TENANTS = {"a": {"api_keys": ["key-a"], "cache_salt": "salt"}, "b": {"api_keys": ["key-b"]}}


def helper_of(rig):
    return rig.proxy.helper._process


def test_it_reaches_the_replica_and_the_log_as_if_it_were_light(start, monkeypatch):
    rig = start(tenants=TENANTS, models={"m": {"aliases": "alias"}})

    def send_all():
        rig.received.clear()
        rig.records.clear()
        key = b"authorization: Bearer key-a\r\n"
        statuses = [rig.exchange(raw(fields | PAD, path, key))[0] for path, fields in CASES]
        rig.record(len(CASES) - 1)
        rows = [(row.hash_ids, row.block_tokens, row.choices, row.user, row.reason) for row in rig.records]
        return statuses, [each.json for each in rig.received], rows

    light = send_all()
    assert light[0] == [200] * 6 + [404] * 2 and not helper_of(rig)
    monkeypatch.setattr(body, "HEAVY_BYTES", 1000)
    assert send_all() == light and helper_of(rig)


@pytest.mark.parametrize("content", ["a" * 2_000_000, [{}] * 50_000, [1] * 300_000], ids=["bytes", "nodes", "values"])
def test_it_is_retried_and_resumed_whole(start, content):
    rig = start(status(503), stream(ROLE, token("a"), then=close), resume_streams=True)
    messages = [{"role": "user", "content": content}]
    assert b"[DONE]" in rig.http.post(CHAT, json=STREAM | {"messages": messages}).content and helper_of(rig)
    resumed = [*messages, {"role": "assistant", "content": "a"}]
    assert [each.json["messages"] for each in rig.received] == [messages, messages, resumed]


def test_others_are_served_meanwhile_and_a_lost_helper_costs_one_request(start):
    rig, heavy = start(), raw(HELLO | {"pad": "a" * 2_000_000})
    assert rig.exchange(heavy)[0] == 200
    os.kill(pid := helper_of(rig).pid, signal.SIGSTOP)
    with rig.connect(heavy) as first:
        reach(rig, Phase.READING)
        with rig.connect(heavy):
            wait_for(lambda: sum(bool(client.exchange) for client in list(rig.server.clients)) == 2)
        assert rig.record(2).outcome == "cancelled"
        assert rig.http.post(CHAT, json=HELLO).status_code == 200
        os.kill(pid, signal.SIGKILL)
        assert b" 503 " in first.recv(100)
    assert rig.exchange(heavy)[0] == 200
    pid = helper_of(rig).pid
    rig.close()
    assert not psutil.pid_exists(pid)


def test_one_of_too_many_fields_is_refused(start):
    code, answer = start().exchange(raw(HELLO | dict.fromkeys(map(str, range(100_000)), 0)))
    assert (code, json.loads(answer)["error"]["reason"]) == (413, "json_too_large")


@pytest.mark.parametrize("model", ["m", "alias"])
def test_an_upload_keeps_its_bytes_and_the_fields_after_it_are_read(start, model):
    rig, sound = start(models={"m": {"aliases": "alias"}}), os.urandom(2_000_000) + b"\r\n\r\n--"
    files = [("file", ("a.wav", sound)), ("model", (None, model))]
    assert rig.http.post("/v1/audio/transcriptions", files=files).status_code == 200
    assert b"\r\n\r\n%b\r\n--" % sound in rig.received[0].body and b'"model"\r\n\r\nm\r\n' in rig.received[0].body
    control = [*files, ("priority", (None, "1"))]
    assert rig.http.post("/v1/audio/transcriptions", files=control).status_code == 400
