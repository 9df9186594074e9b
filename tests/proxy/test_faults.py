"""Replicas that fail, before and after output."""

import threading

import anthropic
import openai
import pytest

from tests.proxy.recordings import events_of
from tests.proxy.rig import CHAT, HELLO, STREAM, payloads, raw, read_until
from tests.scripted import (
    ANSWER,
    DONE,
    FINISH,
    ROLE,
    WHOLE,
    answer,
    chunk,
    close,
    end,
    error_event,
    event,
    hang,
    reset,
    status,
    stream,
    token,
)

ANSWERED = b"".join(ANSWER) + DONE


def half_a_body(turn):
    turn.begin(200, "application/json", content_length=100)
    turn.wfile.write(b'{"id":')
    close(turn)


BEFORE_OUTPUT = {
    "reset": reset,
    "closed": close,
    "500": status(500),
    "503": status(503),
    "not http": lambda turn: turn.wfile.write(b"what?\r\n\r\n"),
    "half a body": half_a_body,
    "headers only": stream(then=reset),
    "empty stream": stream(),
    "role only": stream(ROLE, b": keep-alive\n\n", then=close),
    "half a token": stream(ROLE, token("lost")[:-9], then=close),
    "overload event": stream(error_event(503), DONE),
    "dead engine event": stream(ROLE, error_event(500), DONE),
    "aborted": stream(ROLE, chunk({}, "abort"), DONE),
}


@pytest.mark.parametrize("fault", BEFORE_OUTPUT)
def test_failure_before_output_moves_to_another_replica_unseen(start, fault):
    rig = start(replicas=2)
    first, second = rig.replicas
    first.default = BEFORE_OUTPUT[fault]
    responses = [rig.http.post(CHAT, json=STREAM) for _ in range(2)]
    assert [(r.content, r.headers["x-weir-replica"]) for r in responses] == [(ANSWERED, second.url)] * 2
    assert first.received and rig.record(1).attempts + rig.record(2).attempts == 2 + len(first.received)


def test_replica_that_refuses_connections_costs_no_request(start):
    rig = start(replicas=2)
    rig.replicas[0].kill()
    assert [rig.http.post(CHAT, json=HELLO).json() for _ in range(4)] == [WHOLE] * 4


def test_idle_socket_that_the_server_closed_is_not_its_fault(start):
    rig = start(answer, close)
    blamed = []
    rig.gateway.fleet.failed = lambda *args: blamed.append(args)
    assert [rig.http.post(CHAT, json=HELLO).status_code for _ in range(2)] == [200, 200]
    assert (rig.record(2).attempts, blamed) == (2, [])


@pytest.mark.parametrize(
    ("script", "code", "message"),
    [
        (status(500), 500, "scripted 500"),
        (status(503), 503, "scripted 503"),
        (stream(error_event(503, "full"), DONE), 503, "full"),
        (reset, 502, "connection"),
    ],
)
def test_third_failure_is_the_answer(start, script, code, message):
    rig = start(*[script] * 4, replicas=4)
    response = rig.http.post(CHAT, json=STREAM)
    assert response.status_code == code and message in response.json()["error"]["message"]
    assert ("retry-after" in response.headers) == (code == 503)
    tries = [request.headers["host"] for request in rig.received if request.headers["user-agent"] != "weir-probe"]
    assert len(set(tries)) == len(tries) == 3
    assert (rig.record().outcome, rig.record().attempts) == ("failed", 3)


@pytest.mark.parametrize(
    ("script", "code", "body"),
    [(status(422, b"as is"), 422, b"as is"), (stream(error_event(400), DONE), 200, error_event(400) + DONE)],
)
def test_clients_own_error_is_passed_back_and_blames_no_one(start, script, code, body):
    rig = start(script, replicas=2)
    blamed = []
    rig.gateway.fleet.failed = lambda *args: blamed.append(args)
    response = rig.http.post(CHAT, json=STREAM)
    assert (response.status_code, response.content, len(rig.received)) == (code, body, 1)
    assert (rig.record().outcome, blamed) == ("invalid", [])


@pytest.mark.parametrize(
    ("last", "ending", "reason"),
    [
        (b"", close, "connection_lost"),
        (b"", end, "stream_cut"),
        (b'data: {"half', close, "connection_lost"),
        (b"", hang, "stream_stalled"),
        (chunk({}, "abort") + DONE, end, "replica_error"),
    ],
)
def test_broken_stream_ends_in_an_error_event(start, last, ending, reason):
    rig = start(stream(ROLE, token("a") + last, then=ending), replicas=2, stall_timeout=0.2)
    body = rig.http.post(CHAT, json=STREAM).content
    assert body.startswith(ROLE + token("a") + b'data: {"error"') and DONE not in body
    assert payloads(body)[-1]["error"]["reason"] == rig.record().reason == reason
    assert (rig.record().outcome, rig.record().attempts) == ("failed", 1)


def test_replicas_own_late_error_passes_and_is_a_failure(start):
    rig = start(stream(*events_of("engine-death-tail")))
    assert rig.http.post(CHAT, json=STREAM).content == b"".join(events_of("engine-death-tail"))
    assert rig.record().outcome == "failed"


def test_official_clients_raise_on_a_cut_stream(start):
    cut = [stream(*events_of(name)[:5], then=close) for name in ("chat-stream", "responses-stream", "messages-stream")]
    rig = start(*cut)
    with openai.OpenAI(base_url=rig.url + "/v1", api_key="x") as client:
        with pytest.raises(openai.APIError, match="was lost"):
            list(client.chat.completions.create(**STREAM))
        with pytest.raises(openai.APIError, match="was lost"):
            list(client.responses.create(model="m", input="a", stream=True))
    with anthropic.Anthropic(base_url=rig.url, api_key="x") as client:
        events = client.messages.create(**STREAM, max_tokens=9)
        with pytest.raises(anthropic.APIError, match="was lost"):
            list(events)


def test_preamble_of_named_events_is_not_output(start):
    responses, messages = events_of("responses-stream"), events_of("messages-stream")
    overloaded = event({"type": "error", "error": {"type": "overloaded_error", "message": "full"}}, "error")
    rig = start(
        stream(*responses[:4], then=close), stream(*responses), stream(*messages[:2], overloaded), stream(*messages)
    )
    assert rig.http.post("/v1/responses", json=STREAM).content == b"".join(responses)
    assert rig.http.post("/v1/messages", json=STREAM).content == b"".join(messages)


def test_overdue_preamble_is_released_once_and_the_request_can_still_move(start):
    seen = threading.Event()
    rig = start(stream(ROLE, seen.wait, then=close), replicas=2, limits={"hold_timeout": 0.01})
    with rig.http.stream("POST", CHAT, json=STREAM) as response:
        pieces = response.iter_bytes()
        first = next(pieces)
        seen.set()
        assert (first, first + b"".join(pieces)) == (ROLE, ANSWERED)


def test_silence_before_output_is_no_stall(start):
    def slow(script):
        return lambda turn: (threading.Event().wait(0.6), script(turn))

    prefill = stream(ROLE, lambda: threading.Event().wait(0.6), *ANSWER[1:], DONE)
    rig = start(prefill, slow(answer), stall_timeout=0.1)
    assert rig.http.post(CHAT, json=HELLO | {"stream": True}).content.startswith(ROLE + token("one"))
    assert rig.http.post(CHAT, json=HELLO).json() == WHOLE
    assert rig.record(1).ttft_ms >= 600 and rig.record(2).attempts == 1


def test_gateways_own_pause_is_no_stall(start):
    go = threading.Event()
    rig = start(stream(token("a"), go.wait, FINISH, DONE), stall_timeout=1)
    with rig.connect(raw(STREAM)) as connection:
        read_until(connection, b'"a"')
        rig.call(lambda: (go.set(), threading.Event().wait(1.5)))
        assert b"error" not in read_until(connection, b"0\r\n\r\n")


def test_frozen_replicas_request_moves(start):
    rig = start(replicas=2, stall_timeout="300ms")
    frozen = rig.replicas[0]
    frozen.default, frozen.pages["/health_generate"] = stream(then=hang), (503, b"")
    assert [rig.http.post(CHAT, json=STREAM).content for _ in range(2)] == [ANSWERED] * 2
    assert frozen.received


def test_keep_alive_comments_sustain_a_stream_only_until_its_replica_is_found_frozen(start):
    def comments(turn):
        while True:
            turn.send(b": keep-alive\n\n")
            threading.Event().wait(0.02)

    rig = start(stream(token("a"), then=comments), stall_timeout=1)
    with rig.connect(raw(STREAM)) as connection:
        for _ in range(80):
            assert b"error" not in read_until(connection, b"keep-alive")
        rig.replicas[0].pages["/health_generate"] = (503, b"")
        read_until(connection, b"stream_stalled")


@pytest.mark.parametrize("ending", [close, hang])
def test_stream_is_whole_once_done_is_seen(start, ending):
    rig = start(stream(token("a"), FINISH, DONE, then=ending))
    with rig.connect(raw(STREAM)) as connection:
        read_until(connection, DONE)
    assert rig.record().outcome == "ok"
