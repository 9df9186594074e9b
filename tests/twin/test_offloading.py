"""The host's cache tier, from the twin's cache through its /metrics to the gateway and the doctor."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import InputError
from gateway.core.replica import Replica
from gateway.doctor.findings import Examined
from gateway.doctor.offloading import check_offloading
from gateway.fleet.member import Member
from gateway.fleet.offloading import ASSUMED_TOKEN_BYTES, GIB, host_tier
from gateway.fleet.scrape import read_page
from loadtest.twin.engine import Engine
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.profile import Costs, Profile
from loadtest.twin.sequence import Sequence, chain_blocks
from loadtest.twin.server.metrics import EngineMetrics


def small(host_tokens, kv_tokens=1000):
    """A step takes 10 ms, and a token loads in 1 ms."""
    tier = {"kv_bytes_per_token": GIB, "kv_offloading_size": host_tokens, "kv_load_bytes_per_s": 1000 * GIB}
    return Engine(
        Profile(name="m", costs=Costs(weights_ms=10, token_us=0), kv_tokens=kv_tokens, block_tokens=1, **tier)
    )


def turn(session, prompt=800, output=1):
    return Sequence(prompt, output, chain_blocks([session] * prompt, 100, prompt))


def drain(engine):
    return list(iter(lambda: engine.emit(sys.float_info.max), None))


def in_turn(engine, sequences):
    for at, sequence in enumerate(sequences):
        engine.add(sequence, 100.0 * at)
        drain(engine)
    return [sequence.cached for sequence in sequences]


@pytest.mark.parametrize(("host", "cached"), [(0, 0), (1000, 0), (2000, 400), (2400, 799)])
def test_the_host_copies_the_gpu_so_only_the_larger_tier_counts(host, cached):
    assert in_turn(small(host), [turn(session) for session in "abca"])[-1] == cached


def test_a_load_takes_its_time_and_holds_up_nobody():
    engine, back, other = small(5000), turn("a"), turn("z", 100)
    in_turn(engine, [turn(session) for session in "abc"])
    engine.add(back, 1000.0)
    assert (engine.emit(1000.1), engine.scheduler.queued) == (None, 1)
    engine.add(other, 1000.1)
    firsts = {sequence: batch.at for batch in drain(engine) for sequence in batch.started}
    assert firsts == {other: pytest.approx(1000.11), back: pytest.approx(1000.809)}


def test_an_answer_is_found_on_the_gpu_by_the_turn_that_repeats_it_but_is_not_offloaded():
    for between, cached in (("", 449), ("xy", 200)):
        first, second = turn("a", 250, 200), turn("a", 600)
        first.sequel = second.blocks
        assert in_turn(small(5000), [first, *map(turn, between), second])[-1] == cached


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(1, 700), st.integers(1, 250), st.booleans()), max_size=12)
)
def test_every_request_ends_and_all_room_comes_back(rows):
    engine, ended, wanted = small(2000), set(), set()
    for at, (session, prompt, output, leaves) in enumerate(rows):
        sequence = turn(session, prompt, output)
        sequence.sequel = turn(session, 1000).blocks
        engine.add(sequence, at * 0.5)
        while batch := engine.emit(at * 0.5 + 0.1):
            ended.update(batch.finished)
        engine.abort(sequence) if leaves else wanted.add(sequence)
    ended.update(sequence for batch in drain(engine) for sequence in batch.finished)
    assert wanted <= ended
    assert (engine.scheduler.cache.used, engine.scheduler.queued) == (0, 0)


def page_after_agents(fleet, rounds=2):
    engine = Engine(parse_fleet([fleet])[0].profile)
    metrics, sessions = EngineMetrics(engine, "m"), list(range(8)) * rounds
    in_turn(engine, [Sequence(100_000, 1, chain_blocks([session] * 99, 2000, 100_000)) for session in sessions])
    for _ in sessions:
        metrics.finished("stop", 1, 1.0, 1.0)
    return read_page(metrics.page())


@pytest.mark.parametrize("rounds", [1, 3])
def test_the_gateway_learns_the_tier_from_stores_and_then_from_loads(rounds):
    member = Member(None, Replica("r", lambda: None))
    member.scraped(page_after_agents("llama-8b-h100:2@1+128GiB", rounds), 0.0)
    replica = member.replica
    assert (replica.host_tokens, replica.reload_s) == (1 << 20, pytest.approx(131072 / 39e9))
    assert replica.prefixes.capacity > 2 * replica.kv_tokens


def test_the_tier_is_guessed_low_unless_the_replica_states_it():
    config = 'vllm:cache_config_info{kv_offloading_backend="%s",kv_offloading_size="40.0"} 1\n'
    stated = 'vllm:kv_offload_config_info{cpu_kv_cache_size_tokens="655360",engine="0"} 1\n'
    assert host_tier(read_page((config % "native").encode())).tokens == 40 * GIB // ASSUMED_TOKEN_BYTES
    assert host_tier(read_page((config % "native" + stated).encode())).tokens == 655360
    assert host_tier(read_page((config % "lmcache").encode())).tokens == 0


@pytest.mark.parametrize(
    ("ending", "rounds", "level", "words"),
    [
        ("", 2, "warn", "prefill 5,000 tokens, not 100,000"),
        ("+32GiB", 2, "warn", "no more than the GPU's"),
        ("+128GiB", 2, "ok", "an estimated 1,048,"),
    ],
)
def test_the_doctor_on_offloading(ending, rounds, level, words):
    (finding,) = check_offloading(Examined("u", page=page_after_agents("llama-8b-h100" + ending, rounds)))
    assert finding.level == level
    assert words in finding.found


def test_the_doctor_does_not_blame_a_cache_that_has_hardly_turned_over():
    assert check_offloading(Examined("u", page=page_after_agents("llama-8b-h100", 1))) == []


@pytest.mark.parametrize("ending", ["+GiB", "+-1GiB", "+nanGiB", ":2+48"])
def test_a_bad_size_is_refused(ending):
    with pytest.raises(InputError):
        parse_fleet(["llama-8b-h100" + ending])


def test_hits_that_are_counted_again_while_a_request_waits_do_not_shrink_the_tier():
    page = read_page(
        b'vllm:cache_config_info{kv_offloading_backend="native",kv_offloading_size="16.0"} 1\n'
        b"vllm:prompt_tokens_total 1000000\nvllm:prompt_tokens_cached_total 800000\n"
        b"vllm:prefix_cache_hits_total 650000\nvllm:external_prefix_cache_hits_total 300000\n"
        b"vllm:kv_offload_store_bytes_total %d\n" % (200_000 * 131_072)
    )
    assert host_tier(page).tokens == 131_072
