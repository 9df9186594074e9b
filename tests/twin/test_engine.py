"""The scheduler's rules, the cache, and the engine's loop."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadtest.twin.engine import Engine
from loadtest.twin.profile import Costs, Profile
from loadtest.twin.scheduler import Scheduler
from loadtest.twin.sequence import Sequence, chain_blocks

END = sys.float_info.max


def profile(launch_ms=0.0, output_us=0.0, **limits):
    costs = Costs(weights_ms=10, token_us=0, launch_ms=launch_ms, graph_launch_ms=launch_ms, output_us=output_us)
    return Profile(name="m", costs=costs, **{"kv_tokens": 10_000, "block_tokens": 1, **limits})


def sequence(prompt, output, ids=()):
    return Sequence(prompt, output, chain_blocks(ids, 100, prompt))


def steps(scheduler, *sequences):
    scheduler.waiting.extend(sequences)
    return list(iter(scheduler.schedule, None))


def test_decodes_go_first_and_prompts_fill_the_rest_of_the_budget():
    batches = steps(Scheduler(profile(max_num_batched_tokens=100)), sequence(30, 3), sequence(200, 1))
    assert [(batch.decodes, batch.prefill) for batch in batches] == [(0, 100), (1, 99), (1, 31)]
    assert [len(batch.started) for batch in batches] == [1, 0, 1]


def test_a_threshold_lets_a_short_prompt_pass_long_ones():
    first, second, short = sequence(100, 1), sequence(70, 1), sequence(10, 2)
    limits = profile(max_num_batched_tokens=100, long_prefill_token_threshold=40)
    batches = steps(Scheduler(limits), first, second, short)
    assert [(batch.decodes, batch.prefill) for batch in batches] == [(0, 90), (1, 70), (0, 20)]
    assert [batch.started for batch in batches] == [[short], [second], [first]]


def test_prompts_that_are_half_done_hold_their_seats():
    limits = profile(max_num_seqs=2, long_prefill_token_threshold=10)
    assert [batch.prefill for batch in steps(Scheduler(limits), *(sequence(20, 1) for _ in range(3)))] == [
        20,
        20,
        10,
        10,
    ]


def test_no_more_run_than_max_num_seqs():
    batches = steps(Scheduler(profile(max_num_seqs=2)), *(sequence(10, 2) for _ in range(3)))
    assert [len(batch.started) for batch in batches] == [2, 0, 1, 0]


def test_a_prompt_that_does_not_fit_blocks_those_behind_it():
    first, large, small = sequence(600, 5), sequence(600, 1), sequence(10, 1)
    batches = steps(Scheduler(profile(kv_tokens=1000)), first, large, small)
    assert (batches[0].started, batches[5].started) == ([first], [large, small])


def test_the_newest_is_preempted_and_recomputes_only_what_was_overwritten():
    older, newer = sequence(400, 200), sequence(400, 200)
    scheduler = Scheduler(profile(kv_tokens=1000))
    batches = steps(scheduler, older, newer)
    assert [paused for batch in batches for paused in batch.paused] == [newer]
    assert [batch.prefill for batch in batches if batch.prefill] == [800, 100]
    assert scheduler.counters.generation_tokens == 400


def test_a_shared_prefix_is_computed_and_held_once():
    scheduler = Scheduler(profile())
    sharers = [sequence(350, 5, [1, 2, 3, n]) for n in (4, 5)]
    scheduler.waiting.extend(sharers)
    assert scheduler.schedule().prefill == scheduler.cache.used == 400
    assert [each.cached for each in sharers] == [0, 300]


def test_equal_ids_after_different_heads_share_nothing():
    later = sequence(200, 1, [9, 2])
    steps(Scheduler(profile()), sequence(200, 1, [1, 2]), later)
    assert later.cached == 0


def test_other_traffic_evicts_a_prefix_tail_first():
    scheduler, again = Scheduler(profile(kv_tokens=1000)), sequence(500, 1, range(5))
    for each in (sequence(500, 1, range(5)), sequence(700, 1), again):
        steps(scheduler, each)
    assert again.cached == 300


def test_a_slow_launch_holds_back_the_step_before_it():
    engine, early, late = Engine(profile(launch_ms=100)), sequence(10, 1), sequence(10, 1)
    engine.add(early, 0.0)
    engine.add(late, 0.05)
    times = [batch.at for batch in iter(lambda: engine.emit(END), None)]
    assert times == pytest.approx([0.2, 0.2])


@pytest.mark.parametrize(
    ("streams", "stream", "gap", "held"), [(200, True, 0.02, True), (200, False, 0.01, False), (128, True, 0.01, False)]
)
def test_many_streams_slow_the_api_server_and_keep_a_request_out(streams, stream, gap, held):
    engine, late = Engine(profile(output_us=100, kv_tokens=100_000)), sequence(10, 1)
    for _ in range(streams):
        engine.add(Sequence(1, 100, (), stream), 0.0)
    early = list(iter(lambda: engine.emit(0.2), None))
    engine.add(late, 0.2)
    rest = list(iter(lambda: engine.emit(END), None))
    first = next(place for place, batch in enumerate(rest) if late in batch.started)
    assert early[-1].at - early[-2].at == pytest.approx(gap)
    assert first > 16 if held else first <= 3


@settings(max_examples=60, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 500), st.integers(1, 300), st.lists(st.integers(0, 1), max_size=5), st.booleans()),
        max_size=12,
    ),
    st.sampled_from([0, 40]),
)
def test_every_sequence_gets_its_tokens_and_frees_its_room(shapes, cap):
    limits = profile(kv_tokens=900, max_num_batched_tokens=128, block_tokens=16, long_prefill_token_threshold=cap)
    engine = Engine(limits)
    tokens, streaming = {}, set()

    def run(until):
        while batch := engine.emit(until):
            streaming.difference_update(batch.paused)
            streaming.update(batch.started)
            for each in streaming:
                tokens[each] += 1
            streaming.difference_update(batch.finished)
            assert 0 <= engine.kv_usage <= 1

    for index, (prompt, output, ids, leaves) in enumerate(shapes):
        tokens[each := sequence(prompt, output, ids)] = 0
        engine.add(each, index / 20)
        run((index + 1) / 20)
        if leaves:
            engine.abort(each)
    run(END)
    assert all(count == each.output for each, count in tokens.items() if not each.aborted)
    assert (engine.kv_usage, engine.scheduler.running, engine.scheduler.context) == (0, 0, 0)


@pytest.mark.parametrize(
    ("window", "threshold", "order"), [(0, 0.0, "abc"), (3, 0.0, "cba"), (2, 0.0, "bca"), (3, 0.5, "abc")]
)
def test_the_deepest_cached_prefix_in_the_window_is_admitted_first(window, threshold, order):
    flags = {"cache_aware_admission_window": window, "cache_aware_admission_threshold": threshold}
    scheduler = Scheduler(profile(max_num_seqs=1, **flags))
    steps(scheduler, sequence(200, 1, [1, 2]))
    named = {sequence(300, 2, ids): name for name, ids in zip("abc", ([7], [1, 8], [1, 2, 9]), strict=True)}
    assert "".join(named[each] for batch in steps(scheduler, *named) for each in batch.started) == order


def test_whole_prompts_count_as_queued_until_their_first_token():
    engine, first, second = Engine(profile(max_num_queued_tokens=300)), sequence(299, 50), sequence(5000, 1)
    engine.add(first, 0.0)
    assert not engine.full
    engine.add(second, 0.0)
    assert engine.full
    engine.abort(second)
    engine.add(sequence(1, 50), 0.0)
    assert engine.full
    assert first in engine.emit(END).started
    assert not engine.full
