import json
import random
import tracemalloc

import pytest
from click.testing import CliRunner

from gateway.core.errors import InputError
from loadtest.workload import describe, trace
from weir.__main__ import main


def table(seconds):
    return "arrival_s,input_tokens,output_tokens\n" + "".join(f"{100 + s},{s + 1},3\n" for s in seconds)


@pytest.mark.parametrize("order", ["sorted", "reversed", "shuffled"])
@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        ({"start_s": 10, "duration_s": 5}, range(10, 15)),
        ({"start_s": 10, "duration_s": 5, "speed": 4}, range(10, 30)),
        ({"start_s": 10, "limit": 3}, range(10, 13)),
        ({"start_s": 97, "duration_s": 60}, range(97, 100)),
        ({"rate": 2, "duration_s": 4}, range(8)),
    ],
)
def test_a_slice_does_not_depend_on_the_order_of_rows(rows, order, given, seconds):
    orders = {"sorted": range(100), "reversed": range(99, -1, -1), "shuffled": random.Random(1).sample(range(100), 100)}
    assert [tokens - 1 for _, tokens, _ in rows(table(orders[order]), **given)] == list(seconds)


def test_duration_is_the_time_that_load_is_sent_for(load):
    workload = load(table(range(100)), start_s=10, duration_s=5, speed=4)
    assert (workload.duration_s, workload.rate, workload.requests[-1].arrival_s) == (5, 4, 4.75)
    assert load(table(range(11)), duration_s=500).duration_s == 10


def test_a_rate_keeps_a_traces_bursts_unless_arrivals_replace_them(rows):
    bursty = table([0, 0, 0, 40])
    assert [time for time, _, _ in rows(bursty, rate=2)] == [0, 0, 0, 2]
    assert [time for time, _, _ in rows(bursty, rate=2, arrivals="constant")] == [0, 0.5, 1, 1.5]


def test_a_slice_past_the_end_says_how_long_the_trace_is(load):
    with pytest.raises(InputError, match=r"from 500 s; it spans 99\.0 s"):
        load(table(range(100)), start_s=500)


@pytest.mark.parametrize("part", [trace.TraceSlice(20_000, 10), trace.TraceSlice(20_000, limit=10)])
def test_memory_follows_the_slice_and_not_the_file(save, part):
    path = save(table(range(40_000)))
    tracemalloc.start()
    found = trace.read_trace(path, part, trace.ReadOptions())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.requests) == 10
    assert peak < path.stat().st_size / 2


def described(*args):
    result = CliRunner().invoke(main, ["trace", *map(str, args), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.output)


def test_weir_trace_describes_a_slice(save):
    hashes = [[0, 1], [0, 2], [0, 1], [3, 1]]
    path = save(
        [{"timestamp": 2000 * n, "input_length": 1000 + n, "output_length": 5, "hash_ids": hashes[n]} for n in range(4)]
    )
    expected = {"requests": 4, "duration_s": 6, "input_tokens": 4006, "output_tokens": 20, "gap_cv": 0}
    assert described(path, "--max-model-len", 1006).items() >= {**expected, "beyond_context": 2}.items()
    assert described(path)["reusable_share"] == 3 / 8
    assert described(path, "--start", "2s", "--limit", 2, "--speed", 2)["duration_s"] == 1
    assert "37.5% of blocks" in CliRunner().invoke(main, ["trace", str(path)]).output


def test_a_file_too_large_to_replay_can_still_be_described(save, monkeypatch):
    held = described(save(table(range(50))))
    monkeypatch.setattr(describe, "MOST_HELD", 20)
    assert described(save(table(range(50)))) == held
    assert described(save(table(range(49, -1, -1)))) == {**held, "gap_cv": None, "longest_gap_s": None}
    with pytest.raises(InputError, match="--duration or --limit"):
        trace.read_trace(save(table(range(50))), trace.TraceSlice(most=20), trace.ReadOptions())
