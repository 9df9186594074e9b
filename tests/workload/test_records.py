from pathlib import Path

import pytest

from gateway.core.errors import InputError
from gateway.core.slo import Slo
from loadtest.workload.records import read_records, write_records
from loadtest.workload.spec import WorkloadSpec

# Never edit this file: it stands for the logs that users have stored.
VERSION_1 = Path(__file__).parents[1] / "release/stored/records-v1.jsonl"


def row(arrival_s, input_tokens=100, output_tokens=10, **more):
    return {"arrival_s": arrival_s, "input_tokens": input_tokens, "output_tokens": output_tokens, **more}


def test_a_version_1_file_opens_as_records():
    served, refused, whole = records = list(read_records(str(VERSION_1)))
    assert (served.tpot_ms, served.service_class, served.hash_ids) == (20.0, "interactive", [11, 12, 13])
    assert (refused.output_tokens, refused.reason) == (None, "queue_timeout")
    assert (whole.stream, whole.block_tokens, whole.e2e_ms) == (False, 512, 300.0)
    assert [Slo.parse("ttft=100ms,tpot=50ms").miss(record) for record in records] == [None, "refused", None]


def test_a_version_1_file_replays_across_its_restart():
    workload = WorkloadSpec(trace=VERSION_1).build()
    found = [(r.arrival_s, r.input_tokens, r.output_tokens, r.stream, r.service_class) for r in workload.requests]
    assert found == [(0, 1100, 21, True, "interactive"), (1, 900, 21, True, None), (11, 40, 21, False, None)]
    assert workload.drawn == 1


def test_a_run_folder_gives_back_what_was_written(tmp_path):
    records = list(read_records(VERSION_1))
    write_records(tmp_path / "requests.jsonl", records)
    assert list(read_records(tmp_path)) == records


def test_a_newer_version_is_refused(save, load):
    newer = [row(0), row(1, v=2)]
    with pytest.raises(InputError, match=r"line 2.*upgrade weir"):
        list(read_records(save(newer)))
    with pytest.raises(InputError, match=r"line 2.*upgrade weir"):
        load(newer)


def test_a_bad_record_is_named(save):
    with pytest.raises(InputError, match=r"line 2.*ttft_ms"):
        list(read_records(save([row(0), row(1, ttft_ms="soon")])))


def test_unknown_lengths_are_drawn_from_the_served_rows(load):
    unknown = [row(2 + n, None, None, outcome="failed") for n in range(40)]
    workload = load([{"arrival_s": 0, "outcome": "refused"}, row(1, 100, 10), row(1, 200, 20), *unknown])
    assert {(r.input_tokens, r.output_tokens) for r in workload.requests[3:]} == {(100, 10), (200, 20)}
    assert (len(workload.requests), workload.drawn) == (43, 41)
    assert "41" in workload.notes[0]
    with pytest.raises(InputError, match="none to draw from"):
        load(unknown)


def test_rows_that_gave_the_engine_no_work_are_left_out(rows):
    log = [row(0), row(1, outcome="invalid"), row(2, route="/tokenize"), row(3, 50, 0, route="/v1/embeddings")]
    assert rows(log) == [(0, 100, 10), (3, 50, 1)]


def test_scenarios_follow_one_another_or_one_is_picked(rows):
    measured = [row(0, scenario="a"), row(5, scenario="a"), row(0, 7, scenario="b"), row(2, 7, scenario="b")]
    assert [time for time, _, _ in rows(measured)] == [0, 5, 5, 7]
    assert rows(measured, {"scenario": "b"}) == [(0, 7, 10), (2, 7, 10)]
    with pytest.raises(InputError, match="no scenario 'c'; it has a, b"):
        rows(measured, {"scenario": "c"})


def test_a_gateways_drifting_block_size_does_not_break_shared_prefixes(load):
    log = [row(0, hash_ids=[1, 2], block_tokens=120), row(1, hash_ids=[1, 3], block_tokens=131)]
    assert [request.block_tokens for request in load(log).requests] == [120, 120]
