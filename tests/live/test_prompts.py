from itertools import combinations, takewhile

import pytest

from loadtest.workload.model import Arrival
from tests.live.stranger import Stranger, count_words

COUNTERS = {
    "words": count_words,
    "four bytes": lambda text: len(text) // 4,
    "three bytes": lambda text: -(-len(text) // 3),
    "characters": len,
}


def common(one, other):
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))))


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("routes", [["/v1/chat/completions"], ["/v1/completions", "/tokenize"]])
def test_prompts_have_their_length_as_the_server_counts(send, counter, routes):
    sizes = [30, 511, 512, 513, 3000]
    with Stranger(count=COUNTERS[counter], template=9, routes=routes) as server:
        result = send(server, [Arrival(0.0, size, 2, (1, 2)) for size in sizes])
    assert [record.input_tokens for record in result.records] == sizes
    assert result.health.warnings() == [] or result.health.bottleneck


def test_a_prompt_shorter_than_the_template_is_sent_and_reported(send):
    with Stranger(template=9) as server:
        result = send(server, [Arrival(0.0, 2, 2)], api="chat")
    assert [(r.outcome, r.input_tokens) for r in result.records] == [("ok", 10)]
    assert result.health.miscounted_prompts == 1


@pytest.mark.parametrize("block", [16, 512])
def test_prompts_share_what_their_hashes_share_and_no_more(send, block):
    chains = [(0, 1, 2), (0, 1, 3), (0, 4, 2), (5, 1, 2), (), (), (0, 1)]
    with Stranger() as server:
        send(server, [Arrival(0.0, 3 * block, 2 + n, chain, block) for n, chain in enumerate(chains)])
    prompts = {body["max_tokens"] - 2: body["prompt"].split() for body in server.received}
    for a, b in combinations(range(len(chains)), 2):
        shared = block * common(chains[a], chains[b])
        assert shared <= common(prompts[a], prompts[b]) <= shared + 5  # a few words agree by chance


def test_a_partial_last_block_is_the_start_of_the_whole_one(send):
    with Stranger() as server:
        send(server, [Arrival(0.0, 600, 2, (7, 8)), Arrival(0.0, 1024, 2, (7, 8))])
    shorter, longer = sorted(server.prompts, key=len)
    assert longer.startswith(shorter)


def test_each_run_finds_a_cold_cache(send):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
    with Stranger() as server:
        for _ in range(2):
            send(server, [Arrival(0.0, 100, 2, (1,))])
            send(server, [Arrival(0.0, 2, 2, body=body)])
    first, first_body, second, second_body = server.received
    assert first["prompt"][:40] != second["prompt"][:40]
    assert first_body["cache_salt"] != second_body["cache_salt"]


def test_real_bodies_share_a_cache_only_while_they_have_their_hashes(send):
    body = {"prompt": "Hello", "max_tokens": 2}
    with Stranger() as server:
        send(server, [Arrival(0.0, 2, 2, hashes, body=body) for hashes in [(1,), (1,), (), ()]])
    assert len({sent["cache_salt"] for sent in server.received}) == 3


def test_a_real_body_keeps_its_own_fields(send):
    body = {"model": "old", "messages": [{"role": "user", "content": 'Say "é"'}], "temperature": 0.5, "stop": None}
    with Stranger() as server:
        result = send(server, [Arrival(0.0, 2, 256, body=body)])
    assert server.received[0].items() >= {**body, "model": "m", "stream": True}.items()
    assert not server.received[0].keys() & {"ignore_eos", "max_tokens"}
    assert result.health.short_outputs == 0


def test_one_cap_for_all_stays_within_the_context(send):
    with Stranger(context=4096, script=lambda reply: reply.answer(reply.body["sim_output_tokens"])) as server:
        result = send(server, [Arrival(0.0, 96, 7)], max_tokens=4096)
    assert server.received[0]["max_tokens"] == 4000
    assert "ignore_eos" not in server.received[0]
    assert result.records[0].output_tokens == 7
