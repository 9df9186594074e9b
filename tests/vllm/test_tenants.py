"""Tenants stay apart on real vLLM: its cache, its stored Responses, and those that it runs in the background."""

import json
import time

import openai
import pytest

from tests.processes import wait_for
from tests.vllm.servers import MODEL, REAL_VLLM, RELEASE, START_TIMEOUT, servers, two_ranks
from tests.vllm.streams import CHAT

pytestmark = REAL_VLLM
ASK = {"model": MODEL, "input": "Say[[Yes.]]"}


@pytest.fixture
def config(tmp_path):
    tenants = {name: {"api_keys": [name], "cache_salt": f"{name}@{tmp_path}"} for name in ("first", "second")}
    (tmp_path / "weir.yaml").write_text(json.dumps({"tenants": tenants}))
    return "--config", tmp_path / "weir.yaml"


def responses(weir, key="first"):
    return openai.OpenAI(base_url=f"{weir.url}/v1", api_key=key, max_retries=0).responses


@pytest.mark.parametrize("path", [CHAT, "/v1/completions", "/v1/responses", "/v1/messages"])
def test_a_salted_tenant_shares_no_cache_or_the_gateway_warns(pair, serve, config, path):
    server, weir, text = pair[0], serve(pair[:1], *config), f"{path} " + "word " * 300
    prompt = {"messages": [{"role": "user", "content": text}], "max_tokens": 1}
    prompts = {
        "/v1/completions": {"prompt": text, "max_tokens": 1},
        "/v1/responses": {"input": text, "max_output_tokens": 1},
    }

    def hit(key):
        hits, done = (server.metric(f"vllm:{name}_total") for name in ("prefix_cache_hits", "request_success"))
        weir.http.post(
            path, json={"model": MODEL} | prompts.get(path, prompt), headers={"x-api-key": key}
        ).raise_for_status()
        server.wait_for(lambda: server.metric("vllm:request_success_total") > done)
        return server.metric("vllm:prefix_cache_hits_total") - hits >= 256

    ignored = path == "/v1/messages" and RELEASE < (0, 27)
    assert [hit("first"), hit("second"), hit("first")] == [False, ignored, True]
    if ignored:
        weir.wait_for(lambda: "ignores tenants' cache_salt on /v1/messages" in weir.output())


def test_after_a_restart_a_response_is_its_owners_alone(pair, serve, config):
    before = serve(pair, *config, "--policy", "round-robin")
    (streamed,) = {
        event.response.id for event in responses(before).create(**ASK, stream=True) if hasattr(event, "response")
    }
    whole = responses(before).create(**ASK).id
    before.kill()
    after = serve(pair, *config)
    owner, other = responses(after), responses(after, "second")
    for made in streamed, whole:
        for use in other.retrieve, other.cancel, lambda made: other.create(**ASK, previous_response_id=made):
            with pytest.raises(openai.NotFoundError):
                use(made)
        fetched, continued = owner.retrieve(made), owner.create(**ASK, previous_response_id=made)
        assert (fetched.id, fetched.output_text, continued.previous_response_id) == (made, "Yes.", made)
        assert continued.usage.input_tokens > fetched.usage.input_tokens


def test_a_background_response_counts_until_it_ends_or_is_cancelled(pair, serve, config):
    weir = serve(pair[:1], *config)
    owner, ask = responses(weir), {"model": MODEL, "input": "Count.", "background": True}
    made = owner.create(**ask, max_output_tokens=40)
    assert made.status == "queued"
    assert [(row["outcome"], row["output_tokens"]) for row in weir.records(1)] == [("ok", 40)]
    assert owner.retrieve(made.id).usage.output_tokens == 40

    with owner.create(**ask, max_output_tokens=4000, stream=True) as events:
        made = next(iter(events)).response
    time.sleep(0.5)
    assert pair[0].metric("vllm:num_requests_running") == len(weir.records(1)) == 1
    assert owner.cancel(made.id).status == "cancelled"
    assert weir.records(2)[1]["reason"] == "response_cancelled"
    wait_for(lambda: pair[0].metric("vllm:num_requests_running") == 0)


def test_a_response_is_found_in_either_api_process_of_a_data_parallel_server(serve, config):
    with servers(1, *two_ranks()) as (both,):
        both.wait_for(lambda: both.output().count("Application startup complete") == 2, START_TIMEOUT, "both processes")
        before = serve([both], *config, "--ranks", "auto", replicas=2)
        made = [responses(before).create(**ASK).id for _ in range(4)]
        unsealed = both.http.post("/v1/responses", json=ASK).json()["id"]
        fetch = lambda: both.http.get(f"/v1/responses/{unsealed}", headers={"connection": "close"})  # noqa: E731
        statuses = [fetch().status_code for _ in range(100)]
        assert set(statuses) == {200, 404}

        owner = responses(serve([both], *config, "--ranks", "auto", replicas=2))
        for each in made * 3:
            assert owner.create(**ASK, previous_response_id=owner.retrieve(each).id).output_text == "Yes."
