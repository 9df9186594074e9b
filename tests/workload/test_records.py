from pathlib import Path

import pytest

from gateway.core.errors import InputError
from gateway.core.slo import Slo
from loadtest.workload.logged import read_logged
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


def test_a_log_of_two_models_gives_a_warning_and_a_choice(load, rows, save):
    log = [row(at, 10 + at, model=model, session=model, outcome="ok") for at, model in enumerate(["llama", "qwen"] * 2)]
    (note,) = load(log).notes
    assert "'llama': 2, 'qwen': 2" in note and "--trace-model" in note
    assert rows(log, {"trace_model": "qwen"}) == [(0, 11, 10), (2, 13, 10)]
    assert load(log, {"trace_model": "qwen"}).notes == load(log[::2]).notes == ()
    with pytest.raises(InputError, match="did you mean qwen"):
        load(log, {"trace_model": "qwn"})
    assert read_logged(save(log))[1] == (note,)
    assert [turn.input_tokens for script in read_logged(save(log), "qwen")[0] for turn in script.turns] == [11, 13]


def test_spaces_around_a_models_name_lose_no_row(rows):
    log = [row(at, 10 + at, model=model) for at, model in enumerate(["qwen", " qwen ", "llama"])]
    assert rows(log, {"trace_model": "qwen"}) == [(0, 10, 10), (1, 11, 10)]


def test_rows_of_routes_that_only_prefill_replay_one_token(rows):
    routes = ["/classify", "/v2/embed", "/v1/embeddings", "/v1/chat/completions/batch"]
    assert [output for *_, output in rows([row(0, route=route) for route in routes])] == [1, 1, 1, 10]
