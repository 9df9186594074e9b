import json
import os
import shlex
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from tests.processes import WEIR, Process, free_port, listening, run_weir, wait_for
from weir.__main__ import main

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}], "stream": True}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Four GPUs and a stand-in for vLLM. Gives the record of its starts."""
    scripts = {"vllm": f'exec {shlex.quote(sys.executable)} -m tests.up.fake_vllm "$@"', "nvidia-smi": "seq 0 3"}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("STARTS", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (tmp_path / "starts.jsonl").touch()

    def starts():
        return [json.loads(line) for line in (tmp_path / "starts.jsonl").read_text().splitlines()]

    yield starts
    for start in starts():
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(start["pid"], signal.SIGKILL)


@contextmanager
def up(*args, replicas=1, env=None):
    port = free_port()
    with Process([*WEIR, "up", "a/model", "--port", port, "--replicas", replicas, *args], port, env) as process:
        process.wait_for(lambda: listening(port) and process.metric("weir_replica_up") == replicas)
        yield process


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_replicas_get_their_own_gpus_and_a_dead_one_returns_to_the_same(machine):
    flags = ["--tp", 2, "--backend-api-key", "secret", "--", "--max-model-len", "4096"]
    with up(*flags, replicas=2, env={"WEIR_ADMIN_KEY": "admin"}) as weir:
        assert sorted(start["CUDA_VISIBLE_DEVICES"] for start in machine()) == ["0,1", "2,3"]
        first = machine()[0]
        assert first["args"][:4] == ["serve", "a/model", "--tensor-parallel-size", "2"]
        assert first["args"][-2:] == ["--max-model-len", "4096"]
        assert (first["VLLM_API_KEY"], first["WEIR_ADMIN_KEY"]) == ("secret", None)

        os.kill(first["pid"], signal.SIGKILL)
        weir.wait_for(lambda: len(machine()) == 3 and weir.metric("weir_replica_up") == 2)
        assert gone(first["worker"])
        again = machine()[2]
        assert (again["args"], again["CUDA_VISIBLE_DEVICES"]) == (first["args"], first["CUDA_VISIBLE_DEVICES"])


def test_ctrl_c_lets_streams_finish_and_leaves_nothing_running(machine, tmp_path):
    with up(env={"CUDA_VISIBLE_DEVICES": "5,7"}) as weir:
        with weir.http.stream("POST", "/v1/chat/completions", json=CHAT) as response:
            os.killpg(weir.pid, signal.SIGINT)
            weir.wait_for(lambda: "draining" in weir.output())
            (tmp_path / "release").touch()
            body = response.read()
        assert b"error" not in body
        assert body.endswith(b"[DONE]\n\n")
        assert weir.popen.wait(60) == 0
    (start,) = machine()
    assert start["CUDA_VISIBLE_DEVICES"] == "5"
    wait_for(lambda: gone(start["pid"]) and gone(start["worker"]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's parent-death signal")
def test_vllm_does_not_outlive_a_killed_supervisor(machine):
    with up() as weir:
        weir.kill()
        wait_for(lambda: gone(machine()[0]["pid"]))


def test_a_model_that_never_starts_ends_the_command(machine):
    result = run_weir("up", "broken", "--port", 0)
    assert result.returncode == 1
    assert result.stderr.count("no such model") == 3
    assert "vLLM did not start" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--replicas 3 --tp 2", "need 6 GPUs, but only 4"),
        ("--tp 2 -- --pipeline_parallel_size=4", "need 8 GPUs"),
        ("--replicas 2 --gpus 1,1", "listed twice"),
        ("-- --port 9000", "use --replica-port"),
        ("-- -tp=2", "use --tp"),
        ("--vllm absent", "cannot find the command absent"),
        ("--max-inflight 0", "--max-inflight"),
    ],
)
def test_bad_input_starts_nothing(machine, args, cause):
    result = CliRunner().invoke(main, ["up", "a/model", *args.split()])
    assert result.exit_code == 2
    assert cause in result.stderr
    assert machine() == []
