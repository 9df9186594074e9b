import pytest

from loadtest.workload.model import Arrival, Workload
from tests.vllm.servers import CONTEXT, KEY, REAL_VLLM, servers

pytestmark = REAL_VLLM


@pytest.fixture(scope="module")
def vllm():
    with servers(1) as (server,):
        yield server


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_lengths_are_exact_up_to_the_context_limit(send, vllm, api):
    sizes = [(40, 1), (513, 7), (2000, 3), (CONTEXT - 5, 5)]
    load = [Arrival(0.0, *size) for size in [*sizes, (CONTEXT - 4, 5)]]
    records = send(vllm, load, api=api, api_key=KEY).records
    assert [(r.outcome, r.input_tokens, r.output_tokens) for r in records] == [("ok", *size) for size in sizes]


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_the_cache_is_hit_where_the_hashes_agree_and_each_run_starts_cold(send, vllm, api):
    chains = [(1, 2, 3), (1, 2, 4), (1, 5, 3), (6, 2, 3), ()]
    one_by_one = Workload([Arrival(0.0, 1500, 2, chain) for chain in chains], float("inf"), concurrency=1)
    for _ in range(2):
        records = send(vllm, one_by_one, api=api, api_key=KEY).records
        assert [record.cached_tokens for record in records] == [0, 1024, 512, 0, 0]


def test_a_real_body_is_served_and_its_salt_accepted(send, vllm):
    body = {"messages": [{"role": "user", "content": "Hello there. " * 100}], "max_tokens": 3}
    for _ in range(2):
        [record] = send(vllm, [Arrival(0.0, 325, 3, body=body)], api_key=KEY).records
        assert (record.outcome, record.cached_tokens, record.estimated) == ("ok", 0, False)


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_the_agents_apis_give_exact_lengths_and_cache_hits(send, vllm, api):
    turns = [Arrival(0.0, 1500, 7, (1, 2, 3)), Arrival(0.0, 1400, 5, (1, 2, 4), stream=False)]
    records = send(vllm, Workload(turns, float("inf"), concurrency=1), api=api, api_key=KEY).records
    found = [(r.outcome, r.input_tokens, r.output_tokens, r.cached_tokens) for r in records]
    assert found == [("ok", 1500, 7, 0), ("ok", 1400, 5, 1024)]
