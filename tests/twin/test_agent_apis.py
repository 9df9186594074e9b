"""The Messages and Responses APIs of `weir sim`, as the official clients and the load tester see them."""

import anthropic
import openai
import pytest

from gateway.core.errors import InputError
from loadtest.live.endpoint import Endpoint
from loadtest.live.probe import probe
from loadtest.live.run import run_load
from loadtest.workload.model import Arrival, Workload
from tests.processes import gateway, sim

MODEL = "llama-8b-h100"


@pytest.fixture(scope="module")
def server():
    with sim(f"{MODEL}@50") as process:
        yield process


@pytest.fixture(scope="module")
def messages(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client.messages


@pytest.fixture(scope="module")
def responses(server):
    options = {"api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{server.url}/v1", **options) as client:
        yield client.responses


def user(content):
    return {"role": "user", "content": content}


def test_a_messages_turn_finds_the_last_answer_cached_whatever_its_billing_line(messages):
    def ask(turns, billing):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {billing}", "Be brief.")]
        return {"model": MODEL, "system": system, "messages": turns}

    turns = [user("A first question. " * 50)]
    with messages.stream(**ask(turns, 1), max_tokens=500) as stream:
        assert list(stream.text_stream) == [" tok"] * 128
        first = stream.get_final_message()
    assert (first.stop_reason, first.usage.output_tokens, first.usage.cache_read_input_tokens) == ("end_turn", 128, 0)

    turns += [{"role": "assistant", "content": first.content}, user("And then?")]
    second = messages.create(**ask(turns, 2), max_tokens=3)
    cached, counted = second.usage.cache_read_input_tokens, messages.count_tokens(**ask(turns, 3)).input_tokens
    assert (second.stop_reason, second.content[0].text) == ("max_tokens", " tok" * 3)
    assert (cached, cached + second.usage.input_tokens) == ((first.usage.input_tokens + 127) // 64 * 64, counted)


@pytest.mark.parametrize(
    "more",
    [
        {"system": "x" * 4000},
        {"tools": [{"name": "t", "description": "x" * 4000, "input_schema": {"type": "object"}}]},
        {"messages": [user([{"type": "tool_result", "tool_use_id": "1", "content": "x" * 4000}])]},
        {"messages": [user([{"type": "tool_use", "id": "1", "name": "t", "input": {"path": "x" * 4000}}])]},
    ],
)
def test_all_that_a_model_reads_counts_as_prompt(messages, more):
    assert 1000 < messages.count_tokens(**{"model": MODEL, "messages": [user("Hi")], **more}).input_tokens < 1030


def test_a_response_is_continued_by_its_id_or_by_repeating_it(responses):
    ask = {"model": MODEL, "instructions": "Be brief."}
    opening = user("Another question. " * 50)
    with responses.stream(**ask, input=[opening]) as stream:
        events, first = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(128 + 8))
    assert (first.status, first.output_text) == ("completed", " tok" * 128)

    by_id = responses.create(**ask, input="And then?", previous_response_id=first.id, max_output_tokens=2)
    assert (by_id.status, by_id.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert by_id.usage.input_tokens_details.cached_tokens == (first.usage.total_tokens - 1) // 64 * 64
    answer = {"role": "assistant", "content": [{"type": "output_text", "text": first.output_text}]}
    repeated = responses.create(**ask, input=[opening, answer, user("And then?")], max_output_tokens=2)
    assert repeated.usage == by_id.usage


def test_errors_come_in_each_envelope(server, messages, responses):
    with pytest.raises(anthropic.NotFoundError) as unknown:
        messages.create(model="other", messages=[user("Hi")], max_tokens=1)
    assert (unknown.value.body["type"], unknown.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.BadRequestError, match="maximum context length"):
        messages.create(model=MODEL, messages=[user("x" * 600_000)], max_tokens=1)
    unstored = responses.create(model=MODEL, input="Hi", max_output_tokens=1, store=False)
    with pytest.raises(openai.NotFoundError, match=unstored.id):
        responses.create(model=MODEL, input="Hi", previous_response_id=unstored.id)
    deep = b'{"max_tokens":1,"messages":[{"role":"user","content":%b}]}' % (b"[" * 5000 + b"]" * 5000)
    for path, body in (("messages", deep), ("messages", b'{"messages":[{}]}'), ("responses", b'{"input":[1]}')):
        assert server.http.post(f"/v1/{path}", content=body).status_code == 400


@pytest.fixture(scope="module")
def routed(server):
    with gateway(backends=[server.url]) as weir:
        weir.wait_for(lambda: weir.metric("weir_replica_up") == 1, what="the replica")
        yield weir


@pytest.mark.parametrize("api", ["messages", "responses"])
@pytest.mark.parametrize("cap", [None, 4096])
def test_the_tester_measures_them_as_it_does_a_chat(routed, api, cap):
    turns = [Arrival(0.0, 1500, 200, (1, 2, 3)), Arrival(0.0, 1400, 150, (1, 2, 4), stream=False)]
    found = probe(Endpoint((routed.url,), api=api, max_tokens=cap))
    records = run_load(Workload(turns, float("inf"), concurrency=1), found).records
    assert [(r.outcome, r.input_tokens, r.output_tokens, r.cached_tokens, r.ttft_ms is None) for r in records] == [
        ("ok", 1500, 200, 0, False),
        ("ok", 1400, 150, 1024, True),
    ]


def test_an_end_token_is_refused_where_vllm_would_ignore_it(server):
    with pytest.raises(InputError, match="--end-token"):
        probe(Endpoint((server.url,), api="responses", max_tokens=100, end_token=1000))
