"""Replicas leaving rotation and coming back, through a real gateway."""

import threading
import time

import pytest

from tests.fleet.traffic import (
    TAKE_TURNS,
    Unanswered,
    answer_after,
    chat,
    is_whole,
    load_page,
    reaches,
    replicas,
    served_by,
)
from tests.processes import gateway
from tests.scripted import ROLE, ScriptedReplica, answer, hang, status, stream, token


def test_a_dead_replica_leaves_and_comes_back_by_itself(a, b):
    with gateway(*TAKE_TURNS, backends=[a.url, b.url]) as weir:
        a.kill()
        assert served_by(weir) == {b.url}
        reaches(weir, a, "down")
        b.pages["/health"] = (503, b"")
        reaches(weir, b, "down")
        assert [weir.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert chat(weir).status_code == 503
        with ScriptedReplica(port=a.port):
            reaches(weir, a, "up")
            assert served_by(weir) == {a.url}


def test_errors_eject_a_replica_but_never_the_last(a, b):
    with gateway(*TAKE_TURNS, backends=[a.url, b.url]) as weir:
        a.default = b.default = status(400)
        assert {chat(weir).status_code for _ in range(10)} == {400}
        assert {row["state"] for row in replicas(weir).values()} == {"up"}

        a.default, b.default = status(500), answer
        assert served_by(weir, 10) == {b.url}
        assert f"{a.url} is failing" in weir.output()

        b.default = status(500)
        assert {chat(weir).status_code for _ in range(10)} == {500}
        assert weir.http.get("/ready").status_code == 200

        a.default = b.default = answer
        weir.wait_for(lambda: served_by(weir) == {a.url, b.url})


def test_overload_ejects_only_a_replica_that_takes_nothing(a, b, background):
    released = threading.Event()
    a.next(answer_after(released.wait))
    a.default = status(503)
    with gateway(*TAKE_TURNS, "--stall-timeout", "1h", backends=[a.url, b.url]) as weir:
        sent = [background(chat, weir, stream=True) for _ in range(2)]
        weir.wait_for(lambda: a.received)
        assert served_by(weir, 12) == {b.url}
        assert "failing" not in weir.output()
        released.set()
        assert all(is_whole(response.result()) for response in sent)
        assert served_by(weir, 12) == {b.url}
        assert f"{a.url} is failing" in weir.output()


def test_a_replica_that_stops_answering_leaves_until_it_answers(a, b):
    with gateway(*TAKE_TURNS, backends=[a.url, b.url]) as weir:
        a.pages["/health"] = a.pages["/metrics"] = hanging = Unanswered()
        reaches(weir, a, "silent")
        assert served_by(weir) == {b.url}
        hanging.set()
        reaches(weir, a, "up")


@pytest.mark.parametrize(
    "pages",
    [{"/metrics": (200, load_page(running=0))}, {"/metrics": (200, load_page(1)), "/health_generate": (503, b"")}],
    ids=["reports no work", "fails /health_generate"],
)
def test_a_frozen_replicas_requests_move_and_it_returns_once_it_generates(a, b, pages, background):
    a.pages |= pages
    a.default = stream(then=hang)
    with gateway(*TAKE_TURNS, "--stall-timeout", "0.5s", backends=[a.url, b.url]) as weir:
        responses = [sent.result() for sent in [background(chat, weir, stream=True) for _ in range(4)]]
        assert all(is_whole(response) and response.headers["x-weir-replica"] == b.url for response in responses)
        assert replicas(weir)[a.url]["state"] == "frozen"
        assert served_by(weir) == {b.url}

        a.default = answer
        a.pages.pop("/health_generate", None)
        reaches(weir, a, "up")


def test_an_older_engine_that_froze_at_work_is_found_after_a_stream_stalls(a):
    a.pages["/metrics"] = (200, load_page(running=1))
    a.next(stream(ROLE, token("one"), then=hang))
    a.default = hang
    with gateway("--stall-timeout", "0.5s", backends=[a.url]) as weir:
        assert '"error"' in chat(weir, stream=True).text
        assert chat(weir, stream=True).status_code == 503
        assert replicas(weir)[a.url]["state"] == "frozen"


def test_long_work_is_not_a_stall(a, b, background):
    a.pages |= {"/metrics": (200, load_page(running=1)), "/health_generate": (200, b"")}
    done = threading.Event()
    a.default = b.default = lambda turn: done.wait() and answer(turn)  # b offers no evidence either way
    with gateway(*TAKE_TURNS, "--stall-timeout", "0.2s", backends=[a.url, b.url]) as weir:
        sent = [background(chat, weir, stream=streamed) for streamed in (True, True, False, False)]
        weir.wait_for(lambda: len(a.received) + len(b.received) == 4)
        time.sleep(1.5)  # the work takes many stall timeouts
        done.set()
        assert [response.result().status_code for response in sent] == [200] * 4
        assert len(a.received) + len(b.received) == 4
        assert "frozen" not in weir.output()


def test_requests_without_output_leave_a_replica_that_is_down(a, b, background):
    a.default = stream(then=hang)
    with gateway(*TAKE_TURNS, "--stall-timeout", "1h", backends=[a.url, b.url]) as weir:
        sent = [background(chat, weir, stream=True) for _ in range(2)]
        weir.wait_for(lambda: a.received)
        a.pages["/health"] = (503, b"")
        assert all(is_whole(response.result()) for response in sent)
