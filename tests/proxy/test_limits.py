"""Input past a limit gets a 4xx that names the cause; large real input passes."""

import json

from tests.processes import wait_for
from tests.proxy.rig import CHAT, HELLO, raw, read_response
from tests.scripted import hang


def nested(depth):
    return b'{"model":"m","x":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


BAD = [
    (raw(b'{"model": "m",'), 400, "bad_json"),
    (raw(b""), 400, "bad_json"),
    (raw(b"[]"), 400, "bad_json"),
    (raw(b'{"model":"m","messages":"\xff"}'), 400, "bad_json"),
    (raw({"model": ["m"]}), 400, "bad_model"),
    (raw(nested(129)), 400, "json_too_deep"),
    (raw(b"[" * 3_000_000), 400, "json_too_deep"),
    (raw(b'{"model":"m","x":[' + b"[]," * 600_000 + b"1]}"), 413, "json_too_large"),
    (raw(b'{"model":"m","x":[' + b"1," * 4_100_000 + b"1]}"), 413, "json_too_large"),
    (raw(headers=b"content-encoding: gzip\r\n"), 415, "bad_encoding"),
    (raw(headers=b"x: %b\r\n" % (b"a" * 70_000)), 431, "headers_too_large"),
    (raw(headers=b"x: y\r\n" * 12_000), 431, "headers_too_large"),
    (b"POST / HTTP/1.1\r\nendless: " + b"a" * 300_000, 431, "headers_too_large"),
    (raw(headers=b"transfer-encoding: chunked\r\n"), 400, "bad_http"),
    (b"\x16\x03\x01 not http", 400, "bad_http"),
    (
        b"POST /v1/completions HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 67108865\r\n\r\n",
        413,
        "body_too_large",
    ),
]


def test_bad_input_is_named(start):
    rig = start()
    answers = [rig.exchange(data) for data, *_ in BAD]
    assert [(code, json.loads(body)["error"]["reason"]) for code, body in answers] == [case[1:] for case in BAD]
    assert rig.received == [] and {record.outcome for record in rig.records} == {"invalid"}


def test_large_real_input_passes(start):
    rig = start()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 20_000_000}}
    bodies = [
        {"model": "m", "prompt": list(range(1_000_000))},
        {"model": "m", "prompt": 'f("[{\\' * 700_000},
        {"model": "m", "messages": [{"role": "user", "content": [image]}]},
    ]
    for body in bodies:
        assert rig.http.post("/v1/completions" if "prompt" in body else CHAT, json=body).status_code == 200
    assert rig.exchange(raw(nested(128)))[0] == 200


def test_body_over_the_limit_is_answered_though_the_client_keeps_sending(start):
    rig = start(limits={"max_body_bytes": 1000})
    for content in (b"x" * 8_000_000, iter([b"x" * 100_000] * 80)):
        response = rig.http.post("/v1/messages", content=content)
        assert (response.status_code, response.json()["error"]["type"]) == (413, "request_too_large")


def test_request_must_be_sent_in_time_and_idle_connections_close(start):
    rig = start(limits={"receive_timeout": 0.1, "idle_timeout": 1})
    with rig.connect(raw()[:20]) as in_head, rig.connect(raw()[:-3]) as in_body, rig.connect() as idle:
        assert read_response(in_head)[0] == read_response(in_body)[0] == 408
        assert idle.recv(1) == b""


def test_bodies_in_memory_and_in_the_queue_are_bounded(start):
    rig = start(hang, limits={"max_held_bytes": 5000, "max_queued_bytes": 1000}, max_inflight=1)
    with rig.connect(raw()):
        wait_for(lambda: rig.received)
        answers = [rig.http.post(CHAT, json=HELLO | {"pad": "x" * size}) for size in (2000, 6000)]
    assert [(a.status_code, a.json()["error"]["reason"]) for a in answers] == [
        (429, "queue_bytes"),
        (429, "held_bytes"),
    ]
