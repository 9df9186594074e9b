import gzip
import json
from math import inf

import pytest

from gateway.core.errors import InputError
from gateway.core.settings import Settings
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from loadtest.workload.model import end_s
from loadtest.workload.published import read_published
from loadtest.workload.spec import WorkloadSpec


def request(t, tokens, out=640, think=0.0, kind="s", first=1):
    ids = list(range(first, first + tokens // 64))
    return {"t": t, "type": kind, "in": tokens, "out": out, "hash_ids": ids, "api_time": 2.0, "think_time": think}


def session(*requests, tools=0):
    return {"id": "a", "block_size": 64, "hash_id_scope": "local", "tool_tokens": tools, "requests": list(requests)}


def subagent(t, first, turns, **fields):
    requests = [request(5.0 * turn, 6400 + 1280 * turn, think=3.0 * bool(turn), first=first) for turn in range(turns)]
    return {"t": t, "type": "subagent", "requests": requests, **fields}


PLAIN = session(request(0, 20_480), request(9, 21_760, think=7), request(111, 23_040, think=100, kind="n"))
DELEGATING = session(
    request(0, 20_480),
    subagent(42, 5000, 1, duration_ms=40_000),
    subagent(62, 6000, 3, duration_ms=60_000),
    request(66, 21_760, think=64),
)


def saved(tmp_path, *sessions):
    for number, each in enumerate(sessions):
        (tmp_path / f"trace_{number}.json").write_text(json.dumps(each))
    return tmp_path


def play(workload, settings=None, **conditions):
    settings = settings or Settings(policy="lmetric")
    simulation = Simulation(workload, parse_fleet(["llama-8b-h100"]), settings, 0, Conditions(**conditions))
    seen = []
    simulation.on_record.append(lambda record, request, now: seen.append(request))
    return simulation.run(), seen


def test_a_folder_a_file_a_list_and_packed_lines_hold_the_same_sessions(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    scripts = read_published(saved(folder, PLAIN, DELEGATING))
    (tmp_path / "list.json").write_text(json.dumps([PLAIN, DELEGATING], indent=2))
    (tmp_path / "one.json").write_text(json.dumps(PLAIN, indent=2))
    packed = session(*({**row, "hash_ids": None, "hash_runs": [[1, row["in"] // 64]]} for row in PLAIN["requests"]))
    (tmp_path / "packed.jsonl.gz").write_bytes(
        gzip.compress(f"{json.dumps(packed)}\n{json.dumps(DELEGATING)}".encode())
    )

    assert [len(script.turns) for script in scripts] == [3, 6]
    assert read_published(tmp_path / "list.json") == read_published(tmp_path / "packed.jsonl.gz") == scripts
    assert read_published(tmp_path / "one.json") == scripts[:1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"type": "s", "in": 5}, "needs `in` and `out`"),
        ({"type": "s", "in": -5, "out": 1}, r"requests\[0\].in"),
        ({"type": "x", "in": 5, "out": 1}, r"requests\[0\].type"),
        ({"type": "s", "in": 5, "out": 1, "hash_runs": [[0, 10**8]]}, "block ids"),
    ],
)
def test_a_bad_session_is_named_with_its_cause(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"trace_1.json.*{cause}"):
        read_published(saved(tmp_path, PLAIN, session(row)))


def test_a_turn_waits_out_its_capped_think_time_and_finds_the_last_answer_cached(tmp_path):
    records, _ = play(WorkloadSpec(trace=saved(tmp_path, PLAIN), agents=1, think_cap_s=10).build())

    assert [records[turn + 1].arrival_s - end_s(records[turn]) for turn in (0, 1)] == pytest.approx([7, 10], abs=1e-3)
    assert [record.stream for record in records] == [True, True, False]
    assert [record.cached_tokens for record in records] == [0, 20_480 + 512, 21_760 + 512]
    assert {record.session for record in records} == {"s0"}


def test_subagents_run_side_by_side_within_their_parents_wait(tmp_path):
    records, seen = play(WorkloadSpec(trace=saved(tmp_path, DELEGATING), agents=1).build(), named_sessions=True)

    assert [record.session for record in records] == ["s0", "s0/1", "s0/2", "s0/2", "s0/2", "s0"]
    assert records[1].arrival_s == records[2].arrival_s == pytest.approx(end_s(records[0]), abs=0.01)
    assert records[-1].arrival_s == pytest.approx(end_s(records[-2]) + 4, abs=1e-3)
    assert [request.parent for request in seen] == [None, *[seen[0].session] * 4, None]


def test_the_gateway_is_told_no_name_and_finds_the_session_by_its_prefix(tmp_path):
    _, seen = play(WorkloadSpec(trace=saved(tmp_path, PLAIN), agents=1).build())

    assert [(request.session, request.turn, request.named) for request in seen] == [
        (seen[0].session, turn, False) for turn in range(3)
    ]


def test_a_session_ends_at_its_first_turn_beyond_the_context(tmp_path):
    compacted = session(request(0, 6400), request(5, 64_000), request(9, 6400, first=9000))
    workload = WorkloadSpec(trace=saved(tmp_path, compacted, PLAIN, session(request(0, 64_000))), agents=1).build()

    fitting = workload.within(32_768)

    assert (len(fitting.requests), len(fitting.cut), fitting.dropped) == (4, 1, 3)
    assert fitting.notes == (
        "2 of 3 sessions end at a turn beyond the context of 32,768 tokens, 1 at their very first.",
    )


def test_a_reused_session_shares_only_its_tools(tmp_path):
    trace = saved(tmp_path, {**PLAIN, "tool_tokens": 12_800})
    records, _ = play(WorkloadSpec(trace=trace, agents=1, think_cap_s=0, duration_s=60).build())

    assert max(map(end_s, records)) >= 60
    assert [record.cached_tokens for record in records[::3]][:3] == [0, 12_800, 12_800]
    assert [record.session for record in records[::3]][:3] == ["s0", "s1", "s2"]


@pytest.mark.parametrize(("retries", "outcomes"), [(0, ["ok"] * 3 + ["refused"]), (20, ["ok"] * 6)])
def test_a_refused_turn_is_retried_or_ends_its_session(tmp_path, retries, outcomes):
    workload = WorkloadSpec(trace=saved(tmp_path, PLAIN, PLAIN), agents=2, retries=retries).build()

    records, _ = play(workload, Settings(policy="lmetric", max_inflight=1, max_queue=0))

    assert workload.duration_s == inf
    assert sorted(record.outcome for record in records) == outcomes
