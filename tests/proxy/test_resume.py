"""A cut plain-text stream continues on another replica."""

import pytest

from tests.proxy.rig import CHAT, STREAM, payloads
from tests.scripted import (
    DONE,
    FINISH,
    ROLE,
    chunk,
    close,
    error_event,
    event,
    hang,
    status,
    stream,
    token,
    usage_chunk,
)

WITH_USAGE = STREAM | {"stream_options": {"include_usage": True}}


def usage(prompt, completion):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def rest(prompt, id="other"):
    role = chunk({"role": "assistant", "content": ""}, id=id)
    return stream(role, token(" c", id=id), chunk({}, "stop", id=id), usage_chunk(usage(prompt, 1), id), DONE)


@pytest.mark.parametrize(("last", "ending"), [(b'data: {"ha', close), (b"", hang), (error_event(500) + DONE, close)])
def test_client_sees_one_unbroken_stream(start, last, ending):
    cut = stream(ROLE, token('"é', usage=usage(7, 1)), token(" b b", usage=usage(7, 3)) + last, then=ending)
    rig = start(cut, rest(prompt=11), replicas=2, resume_streams=True, stall_timeout=1)
    body = rig.http.post(CHAT, json=WITH_USAGE | {"max_tokens": 9, "min_tokens": 2}).content
    assert body == ROLE + token('"é') + token(" b b") + token(" c") + FINISH + usage_chunk(usage(7, 4)) + DONE
    first, second = (request.json for request in rig.received)
    assert second == first | {
        "messages": [*STREAM["messages"], {"role": "assistant", "content": '"é b b'}],
        "continue_final_message": True,
        "add_generation_prompt": False,
        "max_tokens": 6,
        "min_tokens": 0,
    }
    record = rig.record()
    assert (record.outcome, record.attempts, record.input_tokens, record.output_tokens) == ("ok", 2, 7, 4)


def test_completion_survives_two_cuts_without_running_usage(start):
    def text(piece, finish=None):
        return event({"id": "1", "choices": [{"index": 0, "text": piece, "finish_reason": finish}]})

    whole = stream(text(" c", "stop"), usage_chunk(usage(9, 1), "1"), DONE)
    rig = start(stream(text(" a"), then=close), stream(text(" b"), then=close), whole, replicas=3, resume_streams=True)
    body = rig.http.post("/v1/completions", json={"model": "m", "prompt": "p", "stream": True}).content
    assert body == text(" a") + text(" b") + text(" c", "stop") + DONE
    assert (rig.received[2].json["prompt"], rig.received[2].json["max_tokens"]) == ("p a b", 14)
    assert (rig.record().input_tokens, rig.record().output_tokens) == (7, 3)


def test_unsafe_streams_get_the_error(start):
    rig = start(resume_streams=True)
    cases = [
        ({"tools": [{"type": "function"}]}, token("a")),
        ({"response_format": {"type": "json_object"}}, token("a")),
        ({"structured_outputs": {"regex": "a+"}}, token("a")),
        ({"n": 2}, token("a")),
        ({"echo": True}, token("a")),
        ({"max_tokens": 1}, token("a")),
        ({}, chunk({"reasoning": "hm"}) + token("a")),
        ({}, token("a") + FINISH),
    ]
    for number, (fields, events) in enumerate(cases, 1):
        rig.share(stream(events, then=close))
        assert "error" in payloads(rig.http.post(CHAT, json=STREAM | fields).content)[-1]
        assert len(rig.received) == number


def test_refused_continuation_is_an_error_event(start):
    rig = start(stream(token("a"), then=close), status(400), resume_streams=True)
    assert "error" in payloads(rig.http.post(CHAT, json=STREAM).content)[-1]
    assert rig.record().outcome == "failed"
