import gzip
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.core.errors import InputError
from loadtest.workload.describe import describe
from loadtest.workload.formats import ReadOptions
from loadtest.workload.trace import TraceSlice

SHARED = Path(__file__).parents[3] / "shared" / "traces"
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
LINES = ["2023-11-16 23:59:58.2500000,1200,7\n", "2023-11-16 23:59:59.7500000,30,8\n", "2023-11-17 00:00:01,5,9\n"]
AZURE = HEADER + "".join(LINES)
EXPECTED = [(0.0, 1200, 7), (1.5, 30, 8), (2.75, 5, 9)]


def at(*times):
    return HEADER + "".join(f'"{time}",{i},{o}\n' for time, (_, i, o) in zip(times, EXPECTED, strict=True))


def mooncake(scale, **more):
    return [{"timestamp": t * scale, "input_length": i, "output_length": o, **more} for t, i, o in EXPECTED]


SAME = {
    "Azure": AZURE,
    "CRLF and no last newline": AZURE.replace("\n", "\r\n").rstrip(),
    "gzip": gzip.compress(AZURE.encode()),
    "byte order mark": "\ufeff" + AZURE,
    "semicolons": AZURE.replace(",", ";"),
    "decimal commas and grouped digits": AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": AZURE.replace("1200", '"1,200"'),
    "tabs": AZURE.replace(",", "\t"),
    "other case and spaces": " timestamp , Context Tokens , generated_tokens\n" + "".join(LINES),
    "title rows in another encoding": "Requêtes, novembre\n,,\n\n".encode("cp1252") + AZURE.encode(),
    "blank lines and comments": HEADER + "\n,,\n# a, b, c\n".join(LINES),
    "joined files": HEADER + LINES[0] + "\ufeff" + HEADER + LINES[1] + LINES[2],
    "unsorted": HEADER + LINES[1] + LINES[2] + LINES[0],
    "mixed zones": at("2024-05-12 00:00:00+00:00", "2024-05-12T02:00:01.5+02:00", "2024-05-12T00:00:02.75Z"),
    "US dates": at("11/30/2023 11:59:58.25 PM", "11/30/2023 11:59:59.75 PM", "12/1/2023 12:00:01 AM"),
    "day first": at("30/11/2023 23:59:58.25", "30/11/2023 23:59:59.75", "01/12/2023 00:00:01"),
    "dotted dates": at("01.02.2023 23:59:58,25", "01.02.2023 23:59:59,75", "02.02.2023 00:00:01"),
    "one unclear date": at("01/02/23 10:00:00", "01/02/23 10:00:01.5", "01/02/23 10:00:02.75"),
    "month names": at("Nov 16, 2023 10:00:00", "Nov 16, 2023 10:00:01.5", "16-Nov-2023 10:00:02.75"),
    "Unix seconds": at(1700000000, 1700000001.5, 1700000002.75),
    "Unix milliseconds": at(1700000000000, 1700000001500, 1700000002750),
    "Mooncake": mooncake(1000, hash_ids=[0]),
    "Mooncake as an indented list": json.dumps(mooncake(1000), indent=2),
    "Bailian": mooncake(1, chat_id=1, parent_chat_id=-1),
    "records": [{"arrival_s": t, "input_tokens": i, "output_tokens": o} for t, i, o in EXPECTED],
}


@pytest.mark.parametrize("saved", SAME)
def test_a_file_gives_the_same_rows_however_it_was_saved(rows, saved):
    assert rows(SAME[saved]) == EXPECTED


BAD = {
    "line 3, column ContextTokens: 'many' is not a number": AZURE.replace(",30,", ",many,"),
    "line 3, column ContextTokens: '-30' is not a whole": AZURE.replace(",30,", ",-30,"),
    "line 3, column ContextTokens: '2.5' is not a whole": AZURE.replace(",30,", ",2.5,"),
    "line 3, column GeneratedTokens: a value is missing": AZURE.replace(",30,8", ",30"),
    "line 2, column 4: the row has 4 cells": AZURE.replace("1200", "1,200"),
    "line 2, column ContextTokens: '1.000' may mean 1 or 1000": AZURE.replace(",", ";").replace("1200", "1.000"),
    "line 7, column TIMESTAMP: 'Total' is not a date": "Title\n\n" + AZURE + "Total,1235,24\n",
    "line 5, column TIMESTAMP: '#REF!'": AZURE + "#REF!,1,1\n",
    "line 2, column TIMESTAMP: '59:58.2' is not a date": at("59:58.2", "59:59.7", "00:01.0"),
    "line 4, column TIMESTAMP: .* give --date-order": at("1/2/2024 9:00", "1/2/2024 9:01", "1/3/2024 9:00"),
    "line 2, column TIMESTAMP: .* --time-unit": at(45246.76, 45246.77, 45246.78),
    "line 1: the columns 'when', 'size' match no trace format.* --column": "when,size\n1,2\n",
    "line 2, column 14: not valid JSON": json.dumps(mooncake(1)[0]) + '\n{"timestamp":',
    "line 1, column hash_ids: .* not a list of whole numbers": mooncake(1, hash_ids=[1.5]),
    "line 1, column input_length: True is not a number": [{**mooncake(1)[0], "input_length": True}],
    "line 1: JSON that is nested too deeply": '{"a":' + "[" * 100_000,
    "line 1, column messages": [{"messages": "hello"}],
    "line 1: the body holds half": '{"timestamp": 0, "prompt": "\\ud83d"}',
    "holds no requests": HEADER,
    "not UTF-8": AZURE.encode("utf-16"),
    "damaged or unfinished gzip": gzip.compress(AZURE.encode())[:-10],
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(rows, message):
    with pytest.raises(InputError, match=message):
        rows(BAD[message], rate=1 if "messages" in message else None)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None, max_examples=300)
@given(
    st.sampled_from(sorted(SAME)), st.integers(0, 200), st.integers(0, 8), st.text(' ",;:.-/\n0129e[]{}é', max_size=6)
)
def test_any_damage_gives_rows_or_an_input_error(save, rows, saved, place, cut, junk):
    content = save(SAME[saved]).read_bytes()
    try:
        found = rows(content[:place] + junk.encode() + content[place + cut :])
    except InputError:
        return
    assert found == sorted(found, key=lambda row: row[0])
    assert all(time >= 0 and tokens > 0 and answer > 0 for time, tokens, answer in found)


def test_bad_rows_can_be_skipped_and_are_counted(load):
    workload = load(AZURE.replace(",30,", ",many,"), {"skip_bad_rows": True})
    assert len(workload.requests) == 2
    assert workload.notes == ("Left out 1 row that could not be read.",)


def test_options_settle_what_a_file_leaves_open(rows):
    dates = at("1/2/2024 9:00", "1/2/2024 9:01", "1/3/2024 9:00")
    assert rows(dates, {"date_order": "month-first"})[-1][0] == 86400
    assert rows(dates, {"date_order": "day-first"})[-1][0] == 29 * 86400
    assert rows(at(45246.5, 45246.75, 45247), {"time_unit": "d"})[-1][0] == 43200


def test_other_columns_are_mapped(rows):
    reading = {"columns": (("time", "When"), ("input", "in"), ("output", "out")), "time_unit": "ms"}
    assert rows("out;when;in\n7;0;1200\n8;1500;30\n9;2750;5\n", reading) == EXPECTED
    assert rows(AZURE.replace("Generated", "Answer"), {"columns": (("output", "AnswerTokens"),)}) == EXPECTED
    with pytest.raises(InputError, match="It has no blocks"):
        rows(AZURE, {"columns": (("hashes", "blocks"),)})


def test_bailian_has_smaller_blocks_than_mooncake(load):
    assert load(mooncake(1, hash_ids=[4, 5])).requests[0].block_tokens == 512
    first = load(mooncake(1, hash_ids=[4, 5], chat_id=0)).requests[0]
    assert (first.hash_ids, first.block_tokens) == ((4, 5), 16)


def test_burstgpts_failed_requests_are_left_out_and_counted(load):
    header = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    workload = load(header + "5,,1,A,10,2,12,API log\n6,,1,A,10,0,10,API log\n9,s,1,A,20,4,24,API log\n")
    assert [(r.arrival_s, r.input_tokens, r.output_tokens) for r in workload.requests] == [(0, 10, 2), (4, 20, 4)]
    assert "Left out 1 row" in workload.notes[0]


def test_a_sharegpt_conversation_is_a_session(load):
    said = [
        ("human", "a" * 4000),
        ("gpt", "b" * 399 + "\ud83d"),
        ("human", "c" * 40),
        ("gpt", "d" * 80),
        ("human", "unanswered"),
    ]
    text = json.dumps([{"conversations": [{"from": who, "value": what} for who, what in said]}])
    first, second = load(text, rate=1, think_s=3).requests
    assert (first.output_tokens, second.output_tokens, second.follows, second.think_s) == (100, 20, 0, 3)
    assert [message["role"] for message in second.body["messages"]] == ["user", "assistant", "user"]
    assert second.hash_ids[:7] == first.hash_ids[:7]
    with pytest.raises(InputError, match="has no times of its own: give --rate or --concurrency"):
        load(text)


def test_request_bodies_come_bare_or_in_a_batch_file(load):
    chat, text = {"messages": [{"role": "user", "content": "x" * 396}], "max_tokens": 9}, {"prompt": [1, 2, 3]}
    bare = load([chat, text], concurrency=1).requests
    timed = load([{"timestamp": 7, "body": chat}, {"timestamp": 9, "body": text}]).requests
    for requests in (bare, timed):
        assert [(r.body, r.input_tokens, r.output_tokens) for r in requests] == [(chat, 100, 9), (text, 3, 256)]
    assert timed[1].arrival_s == 2


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public traces")
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("azure_2023_conv.csv", (19366, 3502, 1155, 211, None)),
        ("azure_2023_code.csv", (8819, 3436, 2048, 28, None)),
        ("mooncake_conversation.jsonl.gz", (12031, 3537, 12035, 343, 0.366)),
        ("mooncake_synthetic.jsonl.gz", (3993, 1022, 15325, 149, 0.640)),
    ],
)
def test_the_public_traces_have_their_known_figures(name, published):
    found = describe(SHARED / name, TraceSlice(), ReadOptions(), 1.0, None)
    means = [round(total / found.requests) for total in (found.input_tokens, found.output_tokens)]
    shared = found.reusable_share and round(found.reusable_share, 3)
    assert (found.requests, round(found.duration_s), *means, shared) == published
