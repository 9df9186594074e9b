"""A gateway that was itself held up blames nobody for it."""

import re
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial
from random import Random

import pytest

from gateway.fleet import server
from tests.fleet.traffic import Traffic, answer_after, chat, is_whole, load_page, status
from tests.processes import gateway, redis_server, wait_for
from tests.proxy.conftest import start as start
from tests.proxy.rig import CHAT, HELLO, STREAM, raw, read_response, read_until
from tests.scripted import DONE, FINISH, ROLE, ScriptedReplica, answer, close, end, stream, token


@contextmanager
def stalled(rig, seconds):
    """The block runs while the event loop is held. The loop then runs its timers before it reads a socket."""
    began, over = threading.Event(), threading.Event()
    rig.call(lambda: (began.set(), over.wait()))
    began.wait()
    try:
        yield
        time.sleep(seconds)
    finally:
        over.set()


class HeldPage:
    def __init__(self, page):
        self.page, self.asked, self.go = page, threading.Event(), threading.Event()

    def __iter__(self):
        self.asked.set()
        self.go.wait()
        return iter(self.page)


def blamed(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_probes_in_flight(start, monkeypatch, caplog):
    monkeypatch.setattr(server, "PROBE_TIMEOUT", 1.0)
    rig = start()
    page = rig.replicas[0].pages["/health"] = HeldPage((200, b""))
    page.asked.wait()
    with stalled(rig, 1.2):
        page.go.set()
    assert rig.http.post(CHAT, json=HELLO).status_code == 200
    assert blamed(caplog) == []


def test_requests_at_every_phase(start, caplog):
    go = threading.Event()
    replica = ScriptedReplica()
    replica.pages["/metrics"] = (200, load_page(running=0))  # with a stall timeout, this is evidence
    limits = {"receive_timeout": 1, "idle_timeout": 1}
    settings = {"stall_timeout": 1, "queue_timeout": 1, "max_inflight": 2, "limits": limits}
    after_go = lambda turn: (go.wait(), time.sleep(1.4), answer(turn))  # noqa: E731
    rig = start(
        stream(token("a"), go.wait, partial(time.sleep, 1.4), FINISH, DONE), after_go, replicas=[replica], **settings
    )
    with rig.connect(raw(STREAM)) as streaming:
        read_until(streaming, b'"a"')
        with rig.connect(raw()) as whole, rig.connect(raw()[:-3]) as sending, rig.connect() as idle:
            wait_for(lambda: len(rig.received) == 2)
            with rig.connect(raw()) as queued:
                wait_for(lambda: rig.gateway.dispatcher.queued)
                with stalled(rig, 1.1):  # and the replica answers only a little after it
                    go.set()
                assert b"error" not in read_until(streaming, b"0\r\n\r\n")
                sending.sendall(raw()[-3:])
                idle.sendall(raw())
                assert [read_response(each)[0] for each in (whole, queued, sending, idle)] == [200] * 4
    assert {rig.record(n).attempts for n in range(1, 6)} == {1} and blamed(caplog) == []


def test_connection_under_way(start):
    rig = start(limits={"connect_timeout": 0.3})
    dispatch, passed = rig.proxy.dispatch, []

    def then_stall(decided):
        dispatch(decided)
        if not passed:
            passed.append(rig._loop.call_soon(time.sleep, 0.5))

    rig.proxy.dispatch = then_stall
    assert rig.http.post(CHAT, json=HELLO).status_code == 200 and rig.record().attempts == 1


def test_replica_that_hung_up_on_a_gateway_that_did_not_read(start, caplog):
    go = threading.Event()
    rig = start(*[stream(ROLE, token("a"), go.wait, then=close)] * 3)
    connections = [rig.connect(raw(STREAM)) for _ in range(3)]
    for connection in connections:
        read_until(connection, b'"a"')
    with stalled(rig, 1.1):
        go.set()
    for connection in connections:
        with connection:
            read_until(connection, b"connection_lost")
    assert blamed(caplog) == []


@pytest.mark.long
def test_process_stopped_for_12_s_with_a_probe_in_flight(a, background):
    go = threading.Event()
    a.next(answer_after(go.wait))
    with gateway("--stall-timeout", "6s", backends=[a.url]) as weir:
        streamed = background(chat, weir, stream=True)
        weir.wait_for(lambda: a.received)
        page = a.pages["/health"] = HeldPage((200, b""))
        page.asked.wait()
        weir.signal(signal.SIGSTOP)
        time.sleep(0.1)
        page.go.set()
        go.set()
        time.sleep(12)
        weir.signal(signal.SIGCONT)
        assert chat(weir).status_code == 200 and is_whole(streamed.result())
        assert f"{a.url} is down" not in weir.output() and f"{a.url} is silent" not in weir.output()
        assert 11.9 < status(weir)["loop_lag_s"] <= weir.metric("weir_loop_lag_seconds")


@pytest.mark.long
def test_process_stopped_for_twice_the_stall_timeout_at_any_moment(a, b, background):
    """At each step of one response, then at random, among streams that are fed for longer than a stop."""
    fed = [step for _ in range(30) for step in (partial(time.sleep, 0.1), token("."))]
    flood = token("x" * 4000) * 4000  # more than the sockets hold, so the replica has to wait for the gateway
    pieces = [ROLE, token("one"), flood, token(" two")[:20], token(" two")[20:], FINISH, DONE]
    stopped, random = threading.Event(), Random(1)

    def stop():
        weir.signal(signal.SIGSTOP)
        stopped.set()

    def resume():
        assert stopped.wait(60)
        stopped.clear()
        time.sleep(2)
        weir.signal(signal.SIGCONT)

    def script(turn):
        if (moment := turn.request_seen.json.get("seed")) is None:
            stream(ROLE, *fed, token(" two"), FINISH, DONE)(turn)
            return
        steps = [turn.begin, *(partial(turn.send, piece) for piece in pieces), partial(end, turn)]
        steps.insert(moment, stop)
        for step in steps:
            step()
            time.sleep(0.02)

    for replica in a, b:
        replica.default = script
        replica.pages["/metrics"] = (200, load_page(running=0))  # so only the streams speak for it
    with gateway("--stall-timeout", "1s", backends=[a.url, b.url]) as weir:
        with Traffic(weir) as traffic:
            for moment in range(len(pieces) + 3):
                streamed = background(chat, weir, stream=True, seed=moment)
                resume()
                assert is_whole(streamed.result()) and flood in streamed.result().content
            for _ in range(10):
                time.sleep(random.uniform(0, 1))
                stop()
                resume()
            assert traffic.go_on(16) == {a.url, b.url}
        assert len(a.received) + len(b.received) == traffic.served.total() + len(pieces) + 3  # none was tried again
        assert weir.metric("weir_replica_up") == 2 and weir.metric("weir_failures_total") == 0
        assert not re.search("is (down|silent|failing|frozen)", weir.output())


@pytest.mark.services
def test_redis_and_a_peer(start, caplog):
    with redis_server() as redis, ScriptedReplica() as replica, gateway("--redis", redis.url, backends=[replica.url]):
        rig = start(redis=redis.url)
        peers = rig.gateway.dispatcher.peers
        wait_for(lambda: len(peers))
        (followed,) = peers._theirs.values()
        with stalled(rig, 3.5):
            pass
        time.sleep(0.5)
        assert rig.gateway.link.up and next(iter(peers._theirs.values())) is followed and blamed(caplog) == []
