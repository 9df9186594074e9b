"""Clients that wait, leave or stop reading, and a gateway that shuts down."""

import threading

from tests.processes import gateway, wait_for
from tests.proxy.rig import CHAT, HELLO, STREAM, raw, read_response, read_until
from tests.scripted import DONE, FINISH, ScriptedReplica, hang, stream, token


def test_slot_is_held_to_the_end_and_the_queue_is_bounded(start):
    go = threading.Event()
    rig = start(stream(token("a"), go.wait, FINISH, DONE), max_inflight=1, max_queue=1)
    with rig.connect(raw(STREAM)) as first:
        read_until(first, b'"a"')
        with rig.connect(raw()) as second:
            wait_for(lambda: rig.gateway.dispatcher.queued)
            refused = rig.http.post("/v1/messages", json=HELLO)
            go.set()
            assert read_response(second)[0] == 200
    assert (refused.status_code, refused.json()["error"]["type"]) == (503, "overloaded_error")
    assert int(refused.headers["retry-after"]) >= 1
    assert (rig.record(1).outcome, rig.record(1).reason) == ("refused", "queue_full")
    assert rig.record(3).queue_ms > 0


def test_queue_has_a_deadline(start):
    rig = start(hang, max_inflight=1, queue_timeout="50ms")
    with rig.connect(raw()):
        wait_for(lambda: rig.received)
        assert rig.http.post(CHAT, json=HELLO).json()["error"]["reason"] == "queue_timeout"


def flood(sent, events):
    def script(turn):
        turn.begin()
        for _ in range(events):
            turn.send(token("x" * 60_000))
            sent.append(1)
        turn.send(FINISH, DONE, b"")

    return script


def test_client_that_stops_reading_holds_back_its_replica_and_is_dropped(start):
    sent = []
    rig = start(flood(sent, 10_000), limits={"send_timeout": 0.3})
    with rig.connect(raw(STREAM)):
        wait_for(lambda: sent)
        assert rig.http.post(CHAT, json=HELLO).status_code == 200
        rig.record(2)
    assert {(record.outcome, record.reason) for record in rig.records} == {("ok", None), ("cancelled", "slow_client")}
    assert len(sent) < 2000  # what the kernel's buffers take


def test_pause_in_reading_is_not_the_replicas_stall(start):
    rig = start(flood([], 400), stall_timeout=1)
    with rig.connect(raw(STREAM)) as connection:
        wait_for(lambda: any(client.paused for client in list(rig.server.clients)))
        threading.Event().wait(1.3)
        body = read_response(connection)[1]
    assert body == token("x" * 60_000) * 400 + FINISH + DONE


def test_stream_that_outlasts_the_grace_period_gets_an_error_event(start):
    rig = start(stream(token("a"), then=hang), grace_period="100ms")
    with rig.connect(raw(STREAM)) as connection:
        read_until(connection, b'"a"')
        rig.begin_drain()
        assert b'"reason":"draining"' in read_until(connection, b"0\r\n\r\n")
    assert rig.record().outcome == "failed"


def test_sigterm_refuses_new_work_and_lets_streams_finish():
    go = threading.Event()
    with ScriptedReplica() as replica, gateway(backends=[replica.url]) as process:
        replica.next(stream(token("a"), go.wait, FINISH, DONE))
        with process.http.stream("POST", CHAT, json=STREAM) as response:
            process.popen.terminate()
            wait_for(lambda: process.http.get("/ready").status_code == 503)
            refused = process.http.post(CHAT, json=HELLO)
            go.set()
            assert response.read() == token("a") + FINISH + DONE
        assert refused.status_code == 503 and 1000 <= int(refused.headers["retry-after-ms"]) <= 2000
        assert process.popen.wait(60) == 0
