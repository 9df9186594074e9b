import gzip
import json
import zlib
from pathlib import Path

import pytest
from click.testing import CliRunner

from loadtest.workload.files import TornRows
from loadtest.workload.records import read_log, read_records
from weir.__main__ import main

TORN = (Path(__file__).parent / "cases/torn_log.jsonl").read_bytes()
WHOLE = TORN[: TORN.rindex(b"{")].replace(b"true}", b'true, "session": "s"}')


def unfinished_gzip(content):
    packer = zlib.compressobj(wbits=31)
    return packer.compress(content) + packer.flush(zlib.Z_SYNC_FLUSH)


ENDS = {
    "in a name": WHOLE + TORN[TORN.rindex(b"{") :],
    "in a character": WHOLE + '{"arrival_s": 20, "user": "語'.encode()[:-1],
    "in a number": WHOLE + b'{"arrival_s": 20.',
    "in zeros that a power cut left": WHOLE + b'{"arrival_s": 2' + bytes(300),
    "then gzipped": gzip.compress(WHOLE + b'{"arr'),
    "in an unfinished gzip": unfinished_gzip(WHOLE + b'{"arr'),
    "before a restart": WHOLE.replace(b"\n", b'\n{"arrival_s": 0.2, "us\n', 1),
    "as the first row": b'{"arrival_s": 0.2, "us\n' + WHOLE,
}


@pytest.mark.parametrize("end", ENDS)
def test_a_torn_row_is_skipped_with_a_note_only_when_that_is_asked(save, load, end):
    torn = TornRows()
    assert [record.input_tokens for record in read_log(save(ENDS[end]), torn)] == list(range(500, 2100, 40))
    assert "skipped a row that was cut short" in torn.notes[0]
    with pytest.raises(ValueError, match="trace-"):
        list(read_records(save(ENDS[end])))
    workload = load(ENDS[end])
    assert len(workload.requests) == 40
    assert "cut short" in workload.notes[0]


@pytest.mark.parametrize("end", ["in a character", "in an unfinished gzip"])
@pytest.mark.parametrize(
    "line",
    [
        "trace",
        "usage",
        "bench --sim llama-8b-h100 --trace",
        "bench --sim llama-8b-h100 --agents 1 --trace",
    ],
)
def test_every_command_says_that_it_skipped_one(save, tmp_path, monkeypatch, line, end):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("loadtest.commands.output.interrupt_on_signals", lambda: None)
    done = CliRunner().invoke(main, [*line.split(), str(save(ENDS[end]))])
    assert done.exit_code == 0, done.output
    assert "line 41: skipped a row that was cut short" in " ".join(done.output.split())


def test_a_whole_row_with_half_an_emoji_is_not_taken_for_a_torn_one(save):
    with pytest.raises(ValueError, match="line 1: it holds half of a surrogate pair"):
        list(read_log(save([{"arrival_s": 0, "user": "\ud83d"}]), TornRows()))


def test_a_log_of_bodies_may_be_torn_too(load):
    workload = load(json.dumps({"prompt": "a river"}) + '\n{"prompt": "a ri', rate=1)
    assert len(workload.requests) == 1
    assert "line 2: skipped" in workload.notes[0]
