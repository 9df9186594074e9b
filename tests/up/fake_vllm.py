"""Stands in for the `vllm` command: notes how it was started, keeps one worker, and serves a scripted replica."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.scripted import DONE, FINISH, ScriptedReplica, stream, token

folder = Path(os.environ["STARTS"])
if sys.argv[2] == "broken":
    sys.exit("no such model")


def released():
    while not (folder / "release").exists():
        time.sleep(0.02)


worker = subprocess.Popen(["sleep", "300"])
start = {"args": sys.argv[1:], "pid": os.getpid(), "worker": worker.pid}
start |= {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "VLLM_API_KEY", "WEIR_ADMIN_KEY")}
with (folder / "starts.jsonl").open("a") as log:
    print(json.dumps(start), file=log)
replica = ScriptedReplica(port=int(sys.argv[sys.argv.index("--port") + 1]))
replica.default = stream(token("a"), released, FINISH, DONE)
signal.pause()
