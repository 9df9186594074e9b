"""The meter follows the definitions, and does not depend on how a response is split."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.request import Progress
from gateway.proxy.body import Body
from gateway.proxy.limits import Limits
from gateway.proxy.meter import Meter
from gateway.proxy.resume import Transcript
from gateway.proxy.routes import ANTHROPIC, CHAT, OPENAI, RESPONSES
from tests.proxy.recordings import events_of, recording
from tests.proxy.strategies import PROPERTY, cuts_of, damaged, json_values
from tests.scripted import DONE, FINISH, ROLE, chunk, error_event, event, token, usage_chunk

RECORDINGS = {  # dialect, outputs, usage
    "chat-stream": (OPENAI, 7, (37, 8, None)),
    "tool-call-stream": (OPENAI, 16, None),
    "llama-cpp-chat-stream": (OPENAI, 7, (37, 8, 0)),
    "messages-stream": (ANTHROPIC, 3, (31, 3, 0)),
    "responses-stream": (RESPONSES, 2, (31, 2, 0)),
    "vllm-0.26-chat-stream-continuous-usage": (OPENAI, 4, (33, 4, 32)),
    "vllm-0.26-chat-stream-n2": (OPENAI, 6, None),
    "vllm-0.26-chat-stream-one-token": (OPENAI, 1, None),
    "vllm-0.26-completion-stream-usage": (OPENAI, 4, (1, 4, 0)),
    "vllm-0.26-messages-stream": (ANTHROPIC, 4, (33, 4, 32)),
    "vllm-0.26-responses-stream": (RESPONSES, 2, (33, 4, 32)),
}


def new_meter(dialect=OPENAI, hide_usage=False, resumable=False, kind=Meter):
    transcript = Transcript(CHAT, Body(b'{"messages":[]}', Limits()), hide_running_usage=True) if resumable else None
    return kind(dialect, Progress(), hide_usage=hide_usage, transcript=transcript)


def measure(meter, timed_pieces):
    passed = b"".join(meter.feed(piece, now) for piece, now in timed_pieces) + meter.close(99.0)
    times = meter.first, meter.last, meter.max_gap, meter.finished
    return passed, meter.outputs, meter.usage, meter.complete, meter.fault, meter.position, times


def by_event(events):
    return [(event, float(number)) for number, event in enumerate(events, 1)]


def resplit(timed_pieces, data):
    """The same bytes at the same times, in smaller reads."""
    return [
        (piece[start:end], now)
        for piece, now in timed_pieces
        for start, end in pairwise(data.draw(cuts_of(len(piece))))
    ]


@pytest.mark.parametrize("name", RECORDINGS)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_real_streams(name, newline):
    dialect, outputs, usage = RECORDINGS[name]
    body = recording(name).replace(b"\n", newline)
    bytewise = [(body[at : at + 1], 1.0) for at in range(len(body))]
    for pieces in ([(body, 1.0)], bytewise, by_event(e.replace(b"\n", newline) for e in events_of(name))):
        assert measure(new_meter(dialect), pieces)[:5] == (body, outputs, usage, True, None)


@pytest.mark.parametrize(
    ("events", "first", "last", "gap"),
    [
        ([ROLE, b": hi\n\n", token("a"), token(""), token("b"), token("c"), FINISH, DONE], 3, 6, 2),
        ([ROLE, chunk({"reasoning": "a"}), chunk({"reasoning_content": "b"}), FINISH], 2, 3, 1),
        ([ROLE, chunk({"content": None, "tool_calls": []}), chunk({"tool_calls": [{"index": 0}]}), FINISH], 3, 3, 0),
        ([ROLE, token("a"), token("b", finish="stop"), usage_chunk(), DONE], 2, 3, 1),
        ([ROLE, token('data: {"error":{}}'), token("[DONE]"), FINISH], 2, 3, 1),
    ],
)
def test_only_generated_output_is_timed(events, first, last, gap):
    meter = new_meter()
    assert measure(meter, by_event(events))[0] == b"".join(events)
    assert (meter.first, meter.last, meter.max_gap, meter.fault) == (first, last, gap, None)


def test_answer_without_output_is_released_and_timed_by_its_finish():
    meter = new_meter()
    assert [meter.feed(event, now) for event, now in by_event([ROLE, FINISH, DONE])] == [b"", ROLE + FINISH, DONE]
    assert (meter.first, meter.finished) == (None, 2)


@pytest.mark.parametrize(
    ("dialect", "opening"),
    [
        (ANTHROPIC, {"type": "content_block_start", "content_block": {"type": "tool_use", "name": "f"}}),
        (RESPONSES, {"type": "response.output_item.added", "item": {"type": "function_call"}}),
    ],
)
def test_opening_a_tool_call_is_output(dialect, opening):
    assert measure(new_meter(dialect), by_event([event(opening)]))[1] == 1


def test_tokens_after_the_first_are_not_decoded(monkeypatch):
    meter, events = new_meter(), events_of("chat-stream")
    measure(meter, by_event(events[:2]))
    monkeypatch.setattr(type(OPENAI), "read_event", None)
    assert measure(meter, by_event(events[2:8]))[:2] == (b"".join(events[2:8]), 7)


texts = st.text(st.sampled_from('ab "\\\n{}:é😀'), max_size=4) | st.sampled_from(["content", "id", "chatcmpl-1"])
chat_events = st.one_of(
    texts.map(token),
    texts.map(lambda text: token(text, usage={"prompt_tokens": 7, "completion_tokens": 1})),
    texts.map(lambda text: token(text, finish="length")),
    texts.map(lambda text: chunk({"reasoning": text})),
    st.sampled_from([ROLE, FINISH, DONE, usage_chunk(), error_event(503), b": ping\n\n", b"\n"]),
)


@PROPERTY
@given(st.lists(st.lists(chat_events, min_size=1, max_size=3), max_size=10), st.booleans(), st.booleans(), st.data())
def test_any_split_gives_the_same_bytes_and_measurements(reads, hide_usage, resumable, data):
    pieces = by_event(b"".join(read) for read in reads)
    meters = [new_meter(OPENAI, hide_usage, resumable) for _ in range(2)]
    assert measure(meters[0], pieces) == measure(meters[1], resplit(pieces, data))


@PROPERTY
@given(st.lists(chat_events, max_size=12), st.booleans())
def test_skipping_the_decoding_changes_nothing(events, resumable):
    class AlwaysDecodes(Meter):
        def _learn_template(self, event, text):
            pass

    meters = [new_meter(resumable=resumable, kind=kind) for kind in (Meter, AlwaysDecodes)]
    assert measure(meters[0], by_event(events))[:2] == measure(meters[1], by_event(events))[:2]
    assert len({(meter.first, meter.last, meter.max_gap, meter.complete, meter.finishes) for meter in meters}) == 1
    assert not resumable or len({meter._transcript.continuation() for meter in meters}) == 1


@PROPERTY
@given(st.sampled_from(list(RECORDINGS)), st.data())
def test_damaged_streams_pass_whole_events_however_split(name, data):
    body = data.draw(damaged(recording(name)))
    whole = measure(new_meter(RECORDINGS[name][0]), [(body, 1.0)])
    assert whole == measure(new_meter(RECORDINGS[name][0]), resplit([(body, 1.0)], data))
    assert body.startswith(whole[0])


@settings(PROPERTY, max_examples=PROPERTY.max_examples * 2)
@given(st.sampled_from([OPENAI, ANTHROPIC, RESPONSES]), json_values, st.booleans())
def test_any_json_in_an_event_is_survived(dialect, value, resumable):
    meter = new_meter(dialect, resumable=resumable)
    measure(meter, by_event([event(value)] * 2))
    assert meter.outputs <= 2 and all(count is None or count >= 0 for count in meter.usage or ())
