import gzip
import json
from math import inf

import pytest

from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.settings import Settings
from loadtest.live.conversations import Conversations, answer_text
from loadtest.live.endpoint import Counting, Endpoint, ServedModel
from loadtest.live.payload import payload
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from loadtest.workload.model import end_s
from loadtest.workload.published import read_published
from loadtest.workload.records import write_records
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
    simulation = Simulation(
        workload, parse_fleet(["llama-8b-h100"]), settings, 0, Conditions(predicted=True, **conditions)
    )
    seen = []
    simulation.on_record.append(lambda record, request, now: seen.append(request))
    return simulation.run(), seen


def test_a_folder_a_file_a_list_and_packed_lines_hold_the_same_sessions(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    scripts = read_published(saved(folder, PLAIN, DELEGATING))
    (tmp_path / "list.json").write_text(json.dumps([PLAIN, DELEGATING], indent=2))
    (tmp_path / "one.json").write_text(f"// a note\n{json.dumps(PLAIN, indent=2)}\n# another")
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


def test_scale_and_speed_shrink_tokens_and_pauses(tmp_path):
    requests = WorkloadSpec(trace=saved(tmp_path, PLAIN), agents=1, scale=0.25, speed=2, think_cap_s=9).build().requests

    assert [(r.input_tokens, r.output_tokens, r.think_s) for r in requests] == [
        (5120, 160, 0),
        (5440, 160, 3.5),
        (5760, 160, 9),
    ]


def test_a_request_log_gives_its_conversations_with_their_pauses(tmp_path):
    def row(time, session, tokens, ids, **fields):
        sizes = {"input_tokens": tokens, "output_tokens": 100, "block_tokens": 128}
        return Record(arrival_s=0, time=time, session=session, hash_ids=ids, total_ms=2000, **sizes, **fields)

    rows = [
        row(1030, "a", 600, [1, 7, 8, 9, 10], tenant="t"),
        row(1000, "a", 300, [1, 2, 33], tenant="t"),
        row(1005, "alone", 300, [4, 5, 6]),
        row(1006, "a", 500, [1, 2, 3, 44], tenant="t", outcome="refused"),
        row(1009, "a", 500, [1, 2, 3, 44], tenant="t", stream=False),
    ]
    write_records(tmp_path / "log.jsonl", rows)

    workload = WorkloadSpec(trace=tmp_path / "log.jsonl", agents=1).build()

    played = [(r.input_tokens, r.think_s, r.repeated, r.stream, r.tenant) for r in workload.requests]
    assert played == [(300, 0, 0, True, "t"), (500, 7, 400, False, "t"), (600, 19, 128, True, "t")]
    assert workload.notes[0].startswith("Left out 2 of 5 rows")


def test_a_prompts_text_repeats_the_turn_before_and_what_the_server_said(tmp_path):
    conversations = Conversations(
        WorkloadSpec(trace=saved(tmp_path, PLAIN), agents=1).build().requests, b"", Counting()
    )
    [opening] = conversations.prompt(0)
    said = answer_text(b'data: {"choices": [{"delta": {"content": "a \\"b"}}]}\n\ndata: [DONE]\n\n', streamed=True)
    conversations.answered(0, Record(arrival_s=0, input_tokens=20_480, output_tokens=640), said)

    again, answer, added = conversations.prompt(1)

    assert (again, answer) == (opening, {"role": "assistant", "content": 'a "b'})
    assert len(added["content"].split()) == 21_760 - 20_480 - 640


def test_a_subagent_may_begin_before_the_one_whose_head_it_shares(tmp_path):
    twins = session(request(0, 640), subagent(9, 5000, 3, tool_tokens=3200), subagent(9, 5000, 1, tool_tokens=3200))
    requests = WorkloadSpec(trace=saved(tmp_path, twins), agents=1).build().requests
    conversations = Conversations(requests, b"", Counting())

    [second], [first] = conversations.prompt(4), conversations.prompt(1)

    assert first["content"].split()[:3200] == second["content"].split()[:3200]


def test_sessions_are_named_in_headers_only_if_asked(tmp_path):
    subagents = WorkloadSpec(trace=saved(tmp_path, DELEGATING), agents=1).build().requests[1]
    servers = (ServedModel(Endpoint(("http://127.0.0.1:1",), name_sessions=named), "m") for named in (False, True))

    assert [payload(subagents, 1, server, b"run").headers for server in servers] == [
        b"",
        b"x-claude-code-session-id: run-s0\r\nx-claude-code-agent-id: 1\r\n",
    ]
