"""A real model, sampled greedily, says the same whether or not its stream moved to another replica."""

from itertools import islice

import pytest

from tests.vllm.servers import MODEL, REAL_VLLM, servers
from tests.vllm.streams import chat, server_of, streaming, text_of, whole_stream

pytestmark = REAL_VLLM
GREEDY = {"temperature": 0, "max_tokens": 60, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def models():
    with servers(2, worker="model") as started:
        yield started


def assert_same(resumed, uninterrupted, record):
    assert text_of(resumed) == text_of(uninterrupted)
    for count in ("prompt_tokens", "completion_tokens"):
        assert resumed[-1]["usage"][count] == uninterrupted[-1]["usage"][count]
    assert len({event["id"] for event in resumed}) == 1
    assert (record["outcome"], record["attempts"]) == ("ok", 2)


def test_a_completion_survives_a_frozen_engine(models, serve):
    body = {"model": MODEL, "prompt": "A weir is a low dam across a river. It", **GREEDY}
    uninterrupted = whole_stream(models[0], body, "/v1/completions")
    weir = serve(models, "--resume-streams", "--stall-timeout", "10s")
    with streaming(weir, body, "/v1/completions") as (response, events):
        resumed = list(islice(events, 12))
        with server_of(response, models).frozen():
            resumed += events
    assert_same(resumed, uninterrupted, weir.records(1)[0])


def test_a_chat_survives_a_killed_replica(models, serve):
    body = chat("Explain how a river weir works.") | GREEDY
    uninterrupted = whole_stream(models[0], body)
    weir = serve(models, "--resume-streams")
    with streaming(weir, body) as (response, events):
        resumed = list(islice(events, 12))
        server_of(response, models).kill()
        resumed += events
    assert_same(resumed, uninterrupted, weir.records(1)[0])
    print(f"killed after {text_of(resumed[:12])!r}; whole text {text_of(resumed)!r}")
