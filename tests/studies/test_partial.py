"""What is left of a study that was killed, or whose disk filled."""

import errno
import json
import resource
import signal
import time

import pytest

from gateway.core.record import Record
from loadtest.report import journal
from loadtest.workload.files import TornRows
from loadtest.workload.records import read_log, read_records
from tests.live.stranger import Stranger
from tests.processes import WEIR, Process

TWIN = "--sim llama-8b-h100 --workload 64x8 --rate 20 --slo ttft=1s"


def written(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


@pytest.mark.parametrize(
    ("study", "rows"),
    [
        ("bench --url {}", "requests.jsonl"),
        pytest.param("bench --url {} --processes 2", "requests.jsonl", marks=pytest.mark.long),
        pytest.param(
            "compare --deployment a,gpus=1,url={0} --deployment b,gpus=1,url={0} --warmup 0",
            "requests.jsonl",
            marks=pytest.mark.long,
        ),
        pytest.param("capacity --url {} --warmup 0", "sweep.jsonl", marks=pytest.mark.long),
    ],
)
def test_a_killed_run_keeps_all_but_its_last_second(weir, tmp_path, study, rows):
    answered = []
    with Stranger(script=lambda reply: (reply.answer(), answered.append(time.monotonic()))) as server:
        line = f"{study.format(server.url)} --workload 64x8 --rate 20 --duration 60 --slo ttft=30s --out run"
        with Process([*WEIR, *line.split()], cwd=tmp_path) as process:
            process.wait_for(lambda: len(answered) >= 40)
            killed = time.monotonic()
            process.signal(signal.SIGKILL)
    kept = written(tmp_path / "run" / rows)
    assert kept >= sum(moment < killed - 1 for moment in answered) > 0
    report = weir("report run", out=None)
    assert report.stdout.startswith("Partial run") and f"{kept} requests" in report.stdout
    assert "ttft=30s" in report.stdout and "Partial run" in (tmp_path / "run/report.html").read_text()
    assert not (tmp_path / "run/summary.json").exists()


@pytest.mark.parametrize("study", ["bench", "compare --repeats 2", "capacity --repeats 1 --max-load 25"])
def test_rows_written_on_the_way_give_way_to_the_finished_runs(weir, monkeypatch, study):
    line = f"{study} {TWIN} --duration 3 --warmup 1"
    monkeypatch.setattr(journal, "FLUSH_S", 1e9)
    at_the_end = weir(line, out="a")
    monkeypatch.setattr(journal, "FLUSH_S", 0.0)
    on_the_way = weir(line, out="b")
    names = sorted(file.name for file in on_the_way.folder.iterdir())
    assert names == sorted(file.name for file in at_the_end.folder.iterdir())
    assert all(on_the_way.rows(name) == at_the_end.rows(name) for name in names if name.endswith(".jsonl"))


def test_a_full_disk_costs_neither_the_answer_nor_the_rows_before_it(weir, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FLUSH_S", 0.0)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, before[1]))
    try:
        run = weir(f"bench {TWIN} --duration 5 --warmup 1", status=2)
        while_full = weir("report out", out=None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "100 requests met the SLO" in run.stdout and "weir report out" in run.output
    assert [file.name for file in run.folder.iterdir()] == ["requests.jsonl"]
    kept = list(read_log(run.folder, TornRows()))
    assert len(kept) > 15 and 0 <= min(record.arrival_s for record in kept) < 0.5
    for report in (while_full, weir("report out", out=None)):
        assert report.stdout.startswith("Partial run") and f"{len(kept)} requests" in report.stdout
        assert "cut short" in report.stdout


def test_a_disk_that_is_freed_again_loses_nothing(tmp_path, monkeypatch):
    room, write, warnings = [900], journal.os.write, []

    def write_while_there_is_room(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        room[0] -= (size := write(descriptor, data[: room[0]]))
        return size

    monkeypatch.setattr(journal.os, "write", write_while_there_is_room)
    rows = journal.Journal(lambda: tmp_path / "rows", warnings.append)
    records = [Record(arrival_s=number) for number in range(6)]
    rows.settle(records[:2])
    rows.settle(records[2:4])
    room[0] = 10**6
    rows.settle(records[4:])
    rows.close()
    assert list(read_records(tmp_path / "rows")) == records
    assert len(warnings) == 1 and "No space left" in warnings[0]


def test_a_partial_comparison_keeps_its_arms_apart_and_names_no_winner(weir):
    run = weir(f"compare {TWIN} --duration 2 --repeats 2")
    finished = {arm["name"]: arm["good"] for arm in run.summary["arms"]}
    (run.folder / "summary.json").unlink()
    report = weir("report out", out="again")
    assert {arm["name"]: arm["good"] for arm in report.summary["arms"]} == finished
    assert report.summary["interrupted"] and "winner" not in report.summary
    assert json.loads(weir("usage out --json", out=None).stdout)[0]["requests"] == 160
