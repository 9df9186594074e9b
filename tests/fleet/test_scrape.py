"""The files in pages/ are real servers' /metrics, less their comments and histogram buckets."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.replica import Replica
from gateway.fleet.backend import parse_backend
from gateway.fleet.member import Member
from gateway.fleet.scrape import SERIES, context_limit, read_models, read_page


def real(name):
    return read_page((Path(__file__).parent / "pages" / f"{name}.txt").read_bytes())


def test_vllm():
    page = real("vllm-0.26")
    assert (page.running, page.waiting, page.kv_usage, page.kv_tokens) == (0, 0, 0, 462944)
    assert (page.cache_queries, page.cache_hits, page.generation_tokens) == (8406439, 81216, 786582)
    assert page.cache_config["enable_prefix_caching"] == "True"


def test_data_parallel_counts_add_up_and_usage_is_the_mean():
    page = real("vllm-0.35-two-ranks")
    assert (page.running, page.kv_tokens, page.kv_usage) == (1, 2 * 16384, pytest.approx(0.01176 / 2, rel=0.01))
    assert [(rank.running, rank.kv_tokens) for rank in page.ranks.values()] == [(0, 16384), (1, 16384)]


def test_llama_cpp():
    page = real("llama.cpp")
    assert (page.running, page.waiting, page.kv_usage, page.generation_tokens) == (0, 0, None, 904)


def test_old_vllm_spellings():
    page = read_page(
        b'vllm:num_requests_running{model_name="m"} 3.0\n'
        b'vllm:gpu_cache_usage_perc{model_name="m"} 0.5\n'
        b'vllm:gpu_prefix_cache_hits_total{model_name="m"} 7\n'
        b'vllm:cache_config_info{block_size="16",kv_cache_size_tokens="None",num_gpu_blocks="100"} 1.0\n'
    )
    assert (page.running, page.kv_usage, page.cache_hits, page.kv_tokens) == (3, 0.5, 7, 1600)


def test_a_release_with_both_spellings_is_not_counted_twice():
    page = read_page(b"vllm:gpu_prefix_cache_hits_total 7\nvllm:prefix_cache_hits_total 7\n")
    assert page.cache_hits == 7


def test_sglang_repeats_gauges_by_tensor_rank_and_priority():
    page = read_page(
        b'sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 4.0\n'
        b'sglang:num_running_reqs{dp_rank="0",priority="5",tp_rank="0"} 3.0\n'
        b'sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 4.0\n'
        b'sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="2"} 2.0\n'
        b'sglang:num_queue_reqs{dp_rank="0"} 9 1700000000000\r\n'
        b'sglang:token_usage{dp_rank="0"} 0.25\n'
    )
    assert (page.running, page.waiting, page.kv_usage) == (6, 9, 0.25)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>",
        b"vllm:num_requests_running NaN",
        b"vllm:num_requests_running -1",
        b"vllm:num_requests_waiting_x 5",
    ],
)
def test_anything_else_has_no_load(body):
    assert not read_page(body).has_load


FRAGMENTS = [name.encode() for name in SERIES] + [b"\n", b" ", b"{", b"}", b'engine="1"', b'"', b"1e400", b"7", b"\xff"]


@given(st.lists(st.sampled_from(FRAGMENTS) | st.binary(max_size=4), max_size=40))
def test_no_page_gives_an_impossible_figure(fragments):
    page = read_page(b"".join(fragments))
    assert all(0 <= figure < 1e20 for figure in (page.running or 0, page.waiting or 0, page.kv_tokens or 0))


def test_an_adapter_has_no_context_limit_of_its_own():
    cards = read_models(b'{"data":[{"id":"m","max_model_len":4096},{"id":"lora","max_model_len":null},{"id":5}]}')
    assert [card["id"] for card in cards] == ["m", "lora"]
    assert context_limit(cards) == 4096


@pytest.mark.parametrize("body", [b"", b"[]", b'{"data":null}', b"\xff", b'{"data":[{"id":' + b"[" * 100_000])
def test_what_is_no_model_list_has_no_models(body):
    assert read_models(body) == []


def test_hit_rate_does_not_count_a_waiting_requests_hits_again():
    page = {"prompt_tokens": 1000, "prefix_cache_queries": 9000, "prefix_cache_hits": 8100}
    page |= {"external_prefix_cache_hits": 3000}

    def hit_rate(**more):
        member = Member(parse_backend("a:1"), Replica("a", lambda: None))
        member.scraped(read_page("".join(f"vllm:{n}_total {v}\n" for n, v in (page | more).items()).encode()), 0.0)
        return member.status(0).cache_hit_rate

    assert hit_rate(prompt_tokens_cached=400) == 0.4
    assert hit_rate() == 1.0 and hit_rate(external_prefix_cache_hits=0) == 0.9  # a page with nothing better
