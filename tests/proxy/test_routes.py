"""What reaches a replica, and what comes back."""

import json
import ssl
import threading

import pytest
import trustme

from tests.proxy.recordings import events_of, recording
from tests.proxy.rig import CHAT, HELLO, STREAM, raw, read_response, read_until
from tests.scripted import ANSWER, DONE, FINISH, ROLE, ScriptedReplica, close, status, stream, token, usage_chunk

JSON_ROUTES = [
    *(CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"),
    *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/tokenize", "/v1/messages?beta=true"),
]


def test_bodies_and_answers_pass_byte_for_byte_on_every_route(start):
    rig = start()
    rig.replicas[0].default = status(201, b"\x00odd \xff", content_type="text/odd", x_custom="kept")
    body = b'{ "model":"m", "future": {"big": 123456789012345678901234567890, "x": 1.50}, "input": "\\u00e9" }'
    for path in JSON_ROUTES:
        response = rig.http.post(path, content=body)
        assert (rig.received[-1].path, rig.received[-1].body) == (path, body)
        assert (response.status_code, response.content) == (201, b"\x00odd \xff")
        assert (response.headers["content-type"], response.headers["x-custom"]) == ("text/odd", "kept")
    assert len({request.connection for request in rig.received}) == 1


def test_whole_response_is_recorded_with_its_usage(start):
    rig = start()
    response = rig.http.post(CHAT, json=HELLO, headers={"x-request-id": "mine-1"})
    record = rig.record()
    assert response.headers["x-request-id"] == rig.received[0].headers["x-request-id"] == record.request_id == "mine-1"
    assert response.headers["x-weir-replica"] == record.replica == rig.replicas[0].url
    assert float(response.headers["x-weir-queue-ms"]) == 0
    assert (record.outcome, record.input_tokens, record.output_tokens, record.estimated) == ("ok", 7, 3, False)
    assert (record.stream, record.ttft_ms, record.attempts, record.status) == (False, None, 1, 200)
    assert record.e2e_ms > 0 and len(record.hash_ids) == 1


@pytest.mark.parametrize(
    ("options", "sent", "shown"),
    [
        (None, {"include_usage": True}, False),
        ({"include_usage": True}, {"include_usage": True}, True),
        ({"include_usage": False, "new": 1}, {"include_usage": True, "new": 1}, False),
        ({"continuous_usage_stats": True}, {"include_usage": True, "continuous_usage_stats": False}, False),
    ],
)
def test_usage_is_always_measured_and_shown_only_if_asked_for(start, options, sent, shown):
    rig = start()
    response = rig.http.post(CHAT, json=STREAM | {"stream_options": options, "unknown": [1]})
    assert rig.received[0].json == STREAM | {"stream_options": sent, "unknown": [1]}
    assert response.content == b"".join(ANSWER) + usage_chunk() * shown + DONE
    assert (rig.record().output_tokens, rig.record().estimated) == (3, False)


@pytest.mark.parametrize(
    ("path", "name", "tokens"),
    [("/v1/messages", "messages-stream", (31, 3)), ("/v1/responses", "responses-stream", (31, 2))],
)
def test_named_events_pass_unchanged(start, path, name, tokens):
    rig = start(stream(*events_of(name)))
    assert rig.http.post(path, json=STREAM).content == recording(name)
    record = rig.record()
    assert "stream_options" not in rig.received[0].json
    assert (record.outcome, record.input_tokens, record.output_tokens) == ("ok", *tokens)


def test_each_token_is_relayed_before_the_next_exists(start):
    seen = threading.Event()
    rig = start(stream(ROLE, token("first"), seen.wait, FINISH, DONE))
    with rig.connect(raw(STREAM)) as connection:
        read_until(connection, b"first")
        seen.set()
        read_until(connection, b"\r\n0\r\n\r\n")
    assert (rig.record().output_tokens, rig.record().estimated) == (1, True)


def test_requests_go_by_model_and_models_are_merged(start):
    rig = start(replicas=[ScriptedReplica(["m"]), ScriptedReplica(["m", "lora/x"])])
    assert sorted(card["id"] for card in rig.http.get("/v1/models").json()["data"]) == ["lora/x", "m"]
    assert rig.http.get("/v1/models/lora%2Fx").json()["id"] == "lora/x"
    for _ in range(3):
        assert rig.http.post(CHAT, json=HELLO | {"model": "lora/x"}).headers["x-weir-replica"] == rig.replicas[1].url
    rig.replicas[0].models.append("new")
    assert rig.http.post(CHAT, json=HELLO | {"model": "new"}).status_code == 200
    assert rig.http.post(CHAT, json={"messages": []}).status_code == 400


def test_model_may_be_left_out_where_there_is_one(start):
    assert start().http.post("/tokenize", json={"prompt": "a"}).status_code == 200


def test_unknown_model_is_refused_in_the_callers_dialect(start):
    rig = start()
    openai, anthropic = (rig.http.post(path, json={"model": "nope"}) for path in (CHAT, "/v1/messages"))
    assert (openai.status_code, openai.json()["error"]["code"]) == (404, 404)
    assert (anthropic.json()["type"], anthropic.json()["error"]["type"]) == ("error", "not_found_error")
    assert (rig.record().outcome, rig.record().model, rig.received) == ("invalid", None, [])


def test_audio_is_routed_by_its_form(start):
    rig = start(replicas=[ScriptedReplica(["m"]), ScriptedReplica(["whisper"])])
    audio = bytes(range(256)) * 4000 + b'\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n'
    request = rig.http.build_request(
        "POST", "/v1/audio/transcriptions", files=[("file", ("a.wav", audio)), ("model", (None, "whisper"))]
    )
    assert rig.http.send(request).status_code == 200
    assert rig.replicas[1].received[0].body == request.read()
    assert rig.http.post("/v1/audio/translations", json={"model": "whisper"}).status_code == 400


def test_https_backend_below_a_path(start, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    replica = ScriptedReplica(tls=context, base_path="/llm")
    rig = start(replicas=[replica], backend_ca_file=str(tmp_path / "ca.pem"))
    for _ in range(2):
        assert rig.http.post(CHAT, json=STREAM).content == b"".join(ANSWER) + DONE
    assert replica.received[0].path == "/llm" + CHAT


def test_response_that_ends_by_closing(start):
    def script(turn):
        turn.wfile.write(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        turn.wfile.write(b"".join(ANSWER) + b"data: [DONE]")
        close(turn)

    rig = start(script)
    assert rig.http.post(CHAT, json=STREAM).content == b"".join(ANSWER) + b"data: [DONE]"
    assert rig.record().outcome == "ok"


def test_large_whole_response_is_relayed(start):
    body = json.dumps({"data": "x" * (20 << 20)}).encode()
    rig = start(status(200, body))
    assert rig.http.post("/v1/embeddings", json={"model": "m", "input": "a"}).content == body
    assert rig.record().outcome == "ok"


def test_ways_of_sending_a_request(start):
    rig, body = start(), json.dumps(HELLO).encode()
    assert rig.http.post(CHAT, content=iter([body[:9], body[9:]])).status_code == 200
    assert rig.exchange(raw(headers=b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\n"))[0] == 200
    assert rig.exchange(raw(b"\xef\xbb\xbf" + body))[0] == 200
    with rig.connect(raw(headers=b"expect: 100-continue\r\n").removesuffix(body)) as connection:
        assert read_until(connection, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert read_response(connection)[0] == 200
    assert [request.body for request in rig.received] == [body] * 4
    assert rig.exchange(raw(STREAM).replace(b"HTTP/1.1", b"HTTP/1.0")) == (200, b"".join(ANSWER) + DONE)


def test_pipelined_requests_are_answered_in_order(start):
    rig = start(*(status(200, b"<%d>" % number) for number in range(20)))
    with rig.connect(raw() * 20 + b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n") as connection:
        data = connection.makefile("rb").read()
    places = [data.index(b"<%d>" % number) for number in range(20)]
    assert places == sorted(places) and data.count(b"HTTP/1.1 200") == 21


def test_no_spelling_reaches_another_route(start):
    rig = start()
    paths = [
        *("/sleep", "/invocations/", "/reset_prefix_cache", "/v1/load_lora_adapter", "//sleep", "/%73leep"),
        *("/v1/completions/../../sleep", "/v1/responses/../cancel", "/v1/responses/%2e%2e/cancel", "/v1/models/../x"),
        *("/v1/responses/a%2f..%2f..%2fsleep/cancel", "/v1/completions;/sleep", "/v1/completions#/../sleep"),
    ]
    assert {rig.exchange(raw(path=path))[0] for path in paths} <= {400, 404, 405}
    assert rig.http.get("/v1/completions").headers["allow"] == "POST"
    assert rig.received == []
