import json
import threading
from itertools import count

import pytest

from tests.proxy.rig import CHAT, HELLO, STREAM
from tests.scripted import DONE, FINISH, ScriptedReplica, chunk, hang, status, stream

SYSTEM = "You are a careful agent. " * 100
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
CALL = chunk({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "write"}}]})


@pytest.fixture
def ask(start):
    """Posts, and gives the Request that the dispatcher got."""
    rig, arrived = start(replicas=4, policy="slack"), []
    arrive = rig.gateway.dispatcher.arrive
    rig.gateway.dispatcher.arrive = lambda request, *more: (arrived.append(request), arrive(request, *more))[1]

    def ask(path=CHAT, headers=None, **body):
        assert rig.http.post(path, json=HELLO | body, headers=headers).status_code == 200
        rig.record(len(arrived))
        return arrived[-1]

    ask.rig = rig
    return ask


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input"), ("/v1/completions", "prompt")]
)
def test_a_session_is_told_by_its_prompt_in_every_api(ask, path, field):
    def turn(*texts):
        return ask(path, **{field: "".join(texts) if field == "prompt" else said(*texts)})

    first, other, second = turn(SYSTEM + "a?"), turn(SYSTEM + "b?"), turn(SYSTEM + "a?", "Yes.", "Why?")
    assert (first.turn, other.turn, second.turn) == (0, 0, 1)
    assert first.session == second.session == ask.rig.record(3).session != other.session


@pytest.mark.parametrize(
    "naming",
    [
        lambda name: {"headers": {"x-session-id": name}},
        lambda name: {"headers": {"x-claude-code-session-id": name}},
        lambda name: {"headers": {"session-id": name, "thread-id": name}},
        lambda name: {"metadata": {"user_id": json.dumps({"device_id": "d", "session_id": name})}},
        lambda name: {"metadata": {"user_id": f"user_d_account__session_{name}"}},
        lambda name: {"prompt_cache_key": name},
    ],
)
def test_a_client_names_its_session_and_the_log_keeps_the_name_to_itself(ask, naming):
    first, other, afresh = ask(**naming("secret")), ask(**naming("x")), ask(**naming("secret"), messages=said("new"))
    assert first.named and first.session == afresh.session != other.session
    assert "secret" not in repr(ask.rig.records)


@pytest.mark.parametrize(
    ("session", "agent", "parent"),
    [
        ("x-claude-code-session-id", "x-claude-code-agent-id", "x-claude-code-parent-agent-id"),
        ("session-id", "thread-id", "x-codex-parent-thread-id"),
    ],
)
def test_subagents_know_their_parents(ask, session, agent, parent):
    main = ask(headers={session: "s"})
    child = ask(headers={session: "s", agent: "a"} | ({parent: "s"} if "codex" in parent else {}))
    grandchild = ask(headers={session: "s", agent: "b", parent: "a"})
    assert (main.parent, child.parent, grandchild.parent) == (None, main.session, child.session)
    assert len({record.session for record in ask.rig.records}) == 3


def test_a_side_request_is_placed_on_its_own_and_logged_with_its_session(ask):
    main, title = (ask(headers={"x-session-id": "s"}, messages=said(text)) for text in (SYSTEM, "A title, please"))
    assert title.session != main.session == title.parent == ask.rig.record(2).session


def test_a_stored_response_carries_its_session_on(ask):
    ask.rig.share(*(status(200, {"id": f"resp_{n}"}) for n in range(3)))
    turns = [ask(RESPONSES, input=SYSTEM)]
    turns += [ask(RESPONSES, input="Go on.", previous_response_id=f"resp_{n}") for n in range(2)]
    assert [(each.session, each.turn) for each in turns] == [(turns[0].session, n) for n in range(3)]


def test_records_say_who_asked_within_bounds(ask):
    ask(headers={"user-agent": b"\xff" + b"a" * 999}, user="u" * 999)
    ask(MESSAGES, metadata={"user_id": "someone"})
    ask(user=["odd"], metadata=7, prompt_cache_key={})
    assert ask("/v1/embeddings", input="a").session is None
    assert [record.user for record in ask.rig.records] == ["u" * 256, "someone", None, None]
    assert ask.rig.record().user_agent == "\ufffd" + "a" * 255


def test_a_billing_line_that_changes_keeps_turns_on_their_replica(ask):
    serial, places = count(), set()
    for turn in range(8):
        for talk in range(8):
            line = f"x-anthropic-billing-header: cch={next(serial)};"
            system = [{"type": "text", "text": text} for text in (line, SYSTEM)]
            request = ask(MESSAGES, system=system, messages=said(*[f"talk {talk}. " * 400] * (2 * turn + 1)))
            assert request.turn == turn
            places.add((talk, request.placement.replica))
    assert len(places) == 8


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        (r"cut \ud83d", "cut \ufffd"),
        (r"\uDE00 \ud83d\ud83d\ude00\ude00", "\ufffd \ufffd\U0001f600\ufffd"),
        (r"\\ud83d\ude00 \\\ud83d", "\\ud83d\ufffd \\\ufffd"),
    ],
)
def test_half_a_character_is_served_as_a_replacement_character(start, sent, meant):
    rig = start()
    body = json.dumps(HELLO | {"stop": "hello"}).replace("hello", sent)
    assert rig.http.post(CHAT, content=body).status_code == 200
    assert rig.received[0].json == HELLO | {"messages": said(meant), "stop": meant}


class Working(dict):
    """A replica's pages. Its engine makes tokens for as long as `busy`."""

    busy, made = True, 0

    def __getitem__(self, path):
        self.made += self.busy
        page = f"\nvllm:num_requests_running 1\nvllm:num_requests_waiting 0\nvllm:generation_tokens_total {self.made}\n"
        return 200, page.encode()


@pytest.fixture
def working():
    replica = ScriptedReplica()
    replica.pages = Working.fromkeys(("/health", "/metrics"))
    return replica


def test_a_stream_that_a_parser_keeps_silent_goes_on_while_the_engine_works(start, working):
    rig = start(stream(CALL, lambda: threading.Event().wait(3), FINISH, DONE), replicas=[working], stall_timeout=1.5)
    assert rig.http.post(CHAT, json=STREAM).content == CALL + FINISH + DONE


@pytest.mark.parametrize("lost", [False, True])
def test_a_silent_stream_ends_when_the_engine_stops_or_has_lost_it(start, working, lost, monkeypatch):
    monkeypatch.setattr("gateway.proxy.attempt.MOST_SILENT_TIMEOUTS", 1.5 if lost else 1000)
    working.pages.busy = lost
    rig = start(stream(CALL, then=hang), replicas=[working], stall_timeout=1)
    assert b"stream_stalled" in rig.http.post(CHAT, json=STREAM).content
