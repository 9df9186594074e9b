"""Commands, flags and stored files of release 0.1.0.

Never regenerate stored/: it stands for what users have kept. For size, its folders lack the page and most rows.
"""

import json
import re

import pytest

from gateway.core.record import Record
from gateway.core.slo import Slo
from loadtest.workload.records import read_records
from tests.release.surface import STORED, fields

COMMANDS = json.loads((STORED / "commands.json").read_text())
STUDIES = json.loads((STORED / "studies.json").read_text())


def stored(name):
    return json.loads((STORED / name).read_text())


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(weir, command):
    shown = weir(command.removeprefix("weir"), "--help", out=None).stdout
    assert set(COMMANDS[command].split()) <= set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", shown))


@pytest.mark.parametrize("kind", ["bench", "compare", "capacity", "autoscale", "demo"])
def test_a_run_folder_opens(weir, kind):
    headline = stored(f"{kind}/summary.json")["headline"]
    assert headline in " ".join(weir("report", str(STORED / kind)).stdout.split())


@pytest.mark.parametrize("line", STUDIES, ids=lambda line: line.split()[0])
def test_a_study_still_writes_every_file_and_field(weir, line):
    run = weir(line)
    seen = {name: fields(run.json(name)) for name in ("summary.json", "manifest.json")}
    seen |= {"requests.jsonl": fields(run.rows()), "files": {path.name for path in run.folder.iterdir()}}
    assert [each for name, pinned in STUDIES[line].items() for each in pinned.split() if each not in seen[name]] == []


def stored_rows(name):
    return [json.loads(line) for line in (STORED / name).read_text().splitlines()]


@pytest.mark.parametrize("name", ["requests.jsonl", "bench/requests.jsonl", "demo/requests.jsonl"])
def test_records_open_whole(name):
    for row, record in zip(stored_rows(name), read_records(STORED / name), strict=True):
        assert isinstance(record, Record)
        row["service_class"] = row.pop("class")
        for label in ("scenario", "repeat"):  # a study's labels, which Record never had
            row.pop(label, None)
        assert {key: getattr(record, key) for key in row} == row


def test_a_request_log_is_judged_and_replays(weir):
    slo, rows = Slo.parse("ttft=60s,tpot=10s"), stored_rows("requests.jsonl")
    offered = [record for record in read_records(STORED / "requests.jsonl") if slo.counts(record)]
    assert sum(slo.miss(record) is None for record in offered) == sum(row["outcome"] == "ok" for row in rows) > 0
    run = weir("bench --sim llama-8b-h100 --trace", str(STORED / "requests.jsonl"))
    assert run.summary["requests"] == sum(row["outcome"] != "invalid" for row in rows)


def test_a_fitted_profile_opens_whole(weir):
    run = weir("bench --workload 700x40 --rate 2 --duration 2 --policy lmetric --sim", str(STORED / "profile.json"))
    (used,) = run.json("manifest.json")["targets"]["lmetric"]["profiles"].values()
    profile = stored("profile.json")
    assert profile.pop("costs").items() <= used["costs"].items()
    assert profile.items() <= used.items()
