import json
import os
import signal
import subprocess
import sys

import pytest

import weir
from tests.processes import environment, run_weir, sim

LOAD = {"sim": "llama-8b-h100:2", "workload": "256x16", "rate": 10, "duration": 2, "slo": "ttft=1s"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def url():
    with sim("llama-8b-h100@20") as replica:
        yield replica.urls[0]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], env=environment(), capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    ("study", "more"),
    [
        ("bench", {}),
        ("compare", {"policy": ["lmetric", "slack"], "repeats": 2}),
        ("capacity", {"max_load": 12, "repeats": 1}),
    ],
)
def test_a_function_gives_what_its_command_writes_and_leaves_no_trace(study, more, tmp_path, capfd):
    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    result = getattr(weir, study)(**LOAD, **more)
    assert (list(tmp_path.iterdir()), tuple(capfd.readouterr())) == ([], ("", ""))
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers

    listed = {key.replace("_", "-"): each if isinstance(each, list) else [each] for key, each in (LOAD | more).items()}
    run_weir(study, *(f"--{flag}={value}" for flag, values in listed.items() for value in values), "--out", "run")
    assert result.summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert result.records == list(weir.read_records("run"))
    assert len(result.records) == result.summary["requests"] > 0


def test_objects_and_flags_are_taken_and_out_gets_a_folder(tmp_path, capfd):
    given = {"slo": weir.Slo(ttft=0.0125), "sim": ["llama-8b-h100"], "duration": "2s", "model": None}
    result = weir.bench(**LOAD | given, out=tmp_path / "run", prefix_reuse=False, extra_body={"seed": 1})
    flags = json.loads((tmp_path / "run/manifest.json").read_text())["flags"]
    assert (flags["--slo"], flags["--prefix-reuse"], flags["--extra-body"]) == ("ttft=12.5ms", False, {"seed": 1})
    assert result.records == list(weir.read_records(tmp_path / "run"))
    assert (tmp_path / "run/report.html").stat().st_size
    assert tuple(capfd.readouterr()) == ("", "")


def test_a_missed_minimum_is_returned_and_ends_no_program():
    assert weir.bench(**LOAD, min_attainment=0.9).passed
    assert not weir.bench(**LOAD | {"slo": "ttft=1ms"}, min_attainment="90%").passed


@pytest.mark.parametrize(
    ("wrong", "error", "words"),
    [
        ({"rat": 1}, TypeError, "did you mean 'rate'"),
        ({"help": True}, TypeError, "no keyword 'help'"),
        ({"rate": [1, 2]}, TypeError, "rate takes one"),
        ({"rate": True}, TypeError, "rate takes one"),
        ({"prefix_reuse": "no"}, TypeError, "True or False"),
        ({"rate": -1}, ValueError, "--rate"),
        ({"rate": "--help"}, ValueError, "--rate"),
        ({"policy": "fastest"}, ValueError, "fastest"),
        ({"sim": None}, ValueError, "one kind of target"),
    ],
)
def test_bad_input_raises(wrong, error, words):
    with pytest.raises(error, match=words):
        weir.bench(**LOAD | wrong)


async def test_a_live_run_works_inside_an_event_loop(url):
    result = weir.bench(url=url, workload="64x4", concurrency=2, limit=6)
    assert [record.outcome for record in result.records] == ["ok"] * 6


def test_a_script_needs_no_main_guard_for_several_processes(url, tmp_path):
    call = f"weir.bench(url={url!r}, workload='64x4', concurrency=2, limit=6, processes=2)"
    (tmp_path / "study.py").write_text(f"import weir\nprint('once')\nprint({call}.summary['good'])")
    assert python("study.py").split() == ["once", "6"]
    assert os.listdir() == ["study.py"]


def test_the_gateways_names_load_no_load_tester():
    code = "import sys, weir.__main__, gateway.serve; from weir import Policy, Replica, Request; print(*sys.modules)"
    assert [name for name in python("-c", code).split() if name.startswith("loadtest")] == []


def test_every_offered_name_exists():
    assert [getattr(weir, name).__name__ for name in weir.__all__] == weir.__all__
    assert not hasattr(weir, "absent")
