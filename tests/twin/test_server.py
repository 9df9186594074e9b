"""`weir sim` as its clients see it."""

import json

import httpx
import openai
import pytest

from gateway.fleet.scrape import read_page
from tests.processes import WEIR, Process, run_weir, sim

MODEL = "llama-8b-h100"


@pytest.fixture(scope="module")
def server():
    with sim(MODEL, replicas=2) as process:
        yield process


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as official:
        yield official


def complete(server, **body):
    return server.http.post("/v1/completions", json={"model": MODEL, **body})


def test_each_replica_lists_the_model_and_its_cache(server):
    for url in server.urls:
        (card,) = server.http.get(f"{url}/v1/models").json()["data"]
        assert (card["id"], card["max_model_len"]) == (MODEL, 131072)
        assert read_page(server.http.get(f"{url}/metrics").content).kv_tokens == 462944


def test_a_chat_stream_has_a_role_then_one_chunk_a_token_then_usage(client, server):
    messages = [{"role": "user", "content": "How deep is the river?"}]
    options = {"include_usage": True}
    role, *tokens, last = client.chat.completions.create(
        model=MODEL, messages=messages, max_tokens=5, stream=True, stream_options=options
    )
    assert role.choices[0].delta.role == "assistant"
    assert [token.choices[0].finish_reason for token in tokens] == [None] * 4 + ["length"]
    assert all(token.choices[0].delta.content for token in tokens)
    counted = server.http.post("/tokenize", json={"messages": messages}).json()["count"]
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens) == ([], 5, counted)


def test_choices_share_a_prompt_and_add_their_outputs(client):
    answer = client.completions.create(model=MODEL, prompt=[[1, 2, 3], [4, 5]], n=2, max_tokens=3)
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 12)


def test_it_stops_where_it_is_told_to_below_the_cap(server):
    answer = complete(server, prompt="hi", max_tokens=4096, sim_output_tokens=3).json()
    assert (answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]) == (3, "stop")


def test_a_prefix_is_cached_unless_the_salt_differs(server):
    def cached(prompt, **more):
        return complete(server, prompt=prompt, max_tokens=1, **more).json()["usage"]["prompt_tokens_details"]

    head = " abc" * 640
    assert cached(head + " one" * 100) == {"cached_tokens": 0}
    assert cached(head + " two" * 100) == {"cached_tokens": 640}
    assert cached(head + " two" * 100, cache_salt="other") == {"cached_tokens": 0}


def test_embeddings(client):
    answer = client.embeddings.create(model=MODEL, input=["12345678", "1234"])
    assert (len(answer.data), answer.usage.prompt_tokens) == (2, 3)
    assert answer.data[0].embedding


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"prompt": "hi", "max_tokens": 131072}, 400, "maximum context length is 131072"),
        ({"prompt": "hi", "model": "other"}, 404, "does not exist"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "mixes"),
        ({"prompt": "hi", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "hi", "stream_options": {}}, 400, "stream=True"),
    ],
)
def test_bad_requests_get_vllms_errors(server, body, status, words):
    answer = complete(server, **body)
    assert answer.status_code == answer.json()["error"]["code"] == status
    assert words in answer.json()["error"]["message"]


def test_a_client_that_leaves_aborts_its_request(server):
    body = {"prompt": "hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, trust_env=False, timeout=60) as answer:
        lines = answer.iter_lines()
        assert json.loads(next(lines).removeprefix("data: "))["choices"][0]["text"]
        assert server.metric("vllm:num_requests_running") == 1
    server.wait_for(lambda: server.metric("vllm:num_requests_running") == 0)
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_port_zero_prints_the_urls_and_sigterm_ends_it():
    with Process([*WEIR, "sim", f"{MODEL}:2@2", "--port", 0, "--model", "m"]) as process:
        process.wait_for(lambda: process.output().count("http://") == 2)
        url = process.output().split()[-1]
        assert process.http.get(f"{url}/v1/models").json()["data"][0]["id"] == "m"
        assert process.stop() == 0


def test_a_port_in_use_is_a_plain_error(server):
    result = run_weir("sim", MODEL, "--port", server.port)
    assert result.returncode == 2
    assert "in use" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_replica_with_too_many_tokens_queued_answers_503():
    with sim(f"{MODEL}@0.01", "--max-num-queued-tokens", "100") as slow:
        with slow.http.stream("POST", "/v1/completions", json={"prompt": [1] * 5000, "stream": True}) as first:
            refused = complete(slow, prompt="Hello")
        assert (first.status_code, refused.status_code) == (200, 503)
        assert refused.json()["error"]["type"] == "Service Unavailable"
