"""Claude Code and Codex finish a task through the default policy."""

import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.agents.clients import claude, codex, running
from tests.agents.model import FILES, play
from tests.processes import PATIENCE, gateway, wait_for
from tests.scripted import ANSWER, DONE, ScriptedReplica, stream

pytestmark = pytest.mark.agents

HOLD_S = float(os.environ.get("HOLD_S", 1))
AGENTS = {claude: "claude-cli/", codex: "codex_exec/"}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def serve(stack, folder, count, **settings):
    replicas = [stack.enter_context(ScriptedReplica()) for _ in range(count)]
    for replica in replicas:
        replica.default = play
    settings |= {"backends": [replica.url for replica in replicas], "request_log": str(folder / "requests.log")}
    (folder / "weir.yaml").write_text(json.dumps(settings))
    return replicas, stack.enter_context(gateway("--config", folder / "weir.yaml"))


def begin(stack, folder, client, weir):
    folder = folder / client.__name__
    folder.mkdir()
    for name, word in FILES.items():
        (folder / name).write_text(word)
    return stack.enter_context(running(client, weir.url, folder, "What do the two text files say?"))


def finish(process):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 0 and f"They say: {' '.join(FILES.values())}" in output, output


def turns(folder, client):
    records = map(json.loads, (folder / "requests.log").read_text().splitlines())
    return [record for record in records if (record.get("user_agent") or "").startswith(AGENTS[client])]


@pytest.mark.parametrize("client", AGENTS)
def test_a_task_of_three_turns_is_one_session_on_one_replica(stack, tmp_path, client):
    replicas, weir = serve(stack, tmp_path, 4)
    finish(begin(stack, tmp_path, client, weir))
    weir.stop()
    records = turns(tmp_path, client)
    assert sorted(len(replica.received) for replica in replicas) == [0, 0, 0, 3]
    assert [(record["outcome"], record["session"]) for record in records] == [("ok", records[0]["session"])] * 3
    assert records[0]["session"]


@pytest.mark.timeout(HOLD_S + 300)
def test_both_outlast_a_hold_without_trying_again(stack, tmp_path):
    (replica,), weir = serve(stack, tmp_path, 1, max_inflight=1, queue_timeout=HOLD_S + 2 * PATIENCE)
    free = threading.Event()
    replica.next(stream(free.wait, *ANSWER, DONE))
    threads = stack.enter_context(ThreadPoolExecutor())
    stack.callback(free.set)
    threads.submit(weir.http.post, "/v1/completions", json={"model": "m", "prompt": "a", "stream": True}, timeout=None)
    wait_for(lambda: replica.received)
    processes = [begin(stack, tmp_path, client, weir) for client in AGENTS]
    wait_for(lambda: weir.metric("weir_queued_requests") == len(AGENTS))
    time.sleep(HOLD_S)
    free.set()
    for process in processes:
        finish(process)
    weir.stop()
    for client in AGENTS:
        records = turns(tmp_path, client)
        assert [record["outcome"] for record in records] == ["ok"] * 3
        assert records[0]["queue_ms"] >= HOLD_S * 1000
