import errno
import json
import os
import time

import pytest

from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.telemetry import request_log
from gateway.telemetry.request_log import RequestLog
from tests.processes import PATIENCE, wait_for


def row(number, when=None):
    return Record(arrival_s=0.0, time=when or time.time(), input_tokens=number)


def numbers(path):
    return [json.loads(line)["input_tokens"] for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture
def path(tmp_path):
    return tmp_path / "requests.jsonl"


def test_a_restart_appends_and_keeps_the_files_clock(path):
    for number in range(3):
        log = RequestLog(path)
        log.write(row(number, time.time() + 100 * number))
        log.close(PATIENCE)
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert numbers(path) == [0, 1, 2]
    for later in rows[1:]:
        assert later["arrival_s"] - rows[0]["arrival_s"] == pytest.approx(later["time"] - rows[0]["time"], abs=1e-4)


def test_a_row_cut_by_a_crash_does_not_spoil_the_next(path):
    path.write_text('{"arrival_s": 1, "inp')
    log = RequestLog(path)
    log.write(row(7))
    log.close(PATIENCE)
    assert json.loads(path.read_text().splitlines()[1])["input_tokens"] == 7


def test_the_files_clock_outlasts_several_torn_rows(path):
    torn = '{"arrival_s": 9, "user": "語'.encode()[:-1]
    path.write_bytes(b"\n".join([b'{"arrival_s": 5, "time": 1005}', torn, torn]))
    log = RequestLog(path)
    log.write(row(7, 1020))
    log.close(PATIENCE)
    assert json.loads(path.read_bytes().splitlines()[3])["arrival_s"] == 20


@pytest.mark.parametrize(
    "rotate", [lambda path: path.rename(path.with_suffix(".1")), lambda path: os.truncate(path, 0), os.unlink]
)
def test_rotation_needs_no_signal(path, rotate):
    log = RequestLog(path)
    log.write(row(1))
    wait_for(lambda: numbers(path) == [1])
    rotate(path)
    log.write(row(2))
    log.close(PATIENCE)
    assert numbers(path) == [2]


def test_a_disk_that_fills_and_is_freed_tears_no_row(path, monkeypatch, caplog):
    room, write = [700], os.write

    def write_while_there_is_room(descriptor, data):
        if not room[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = write(descriptor, data[: room[0]])
        room[0] -= written
        return written

    log = RequestLog(path)
    monkeypatch.setattr(request_log.os, "write", write_while_there_is_room)
    for number in range(5):
        log.write(row(number))
    wait_for(lambda: "No space left" in caplog.text)
    room[0] = 10**6
    log.close(PATIENCE)
    assert numbers(path) == list(range(5))


def test_a_blocked_file_costs_bounded_memory_and_what_was_kept_arrives(path, monkeypatch):
    monkeypatch.setattr(request_log, "BACKLOG_BYTES", 200_000)
    os.mkfifo(path)
    log = RequestLog(path)
    for number in range(2000):
        log.write(row(number))
    kept = 2000 - log.dropped
    assert 0 < kept < 600
    with path.open() as pipe:
        assert [json.loads(pipe.readline())["input_tokens"] for _ in range(kept)] == list(range(kept))
    log.close(PATIENCE)


def test_a_path_that_cannot_be_opened_is_named(tmp_path):
    with pytest.raises(InputError, match=r"missing/log.*No such file"):
        RequestLog(tmp_path / "missing/log")
