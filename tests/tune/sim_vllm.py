"""Stands in for the `vllm` command: notes how it was started, and becomes `weir sim` with the same batching flags."""

import argparse
import json
import os
import sys
from pathlib import Path

from loadtest.twin.fleet import parse_fleet

parser = argparse.ArgumentParser()
parser.add_argument("serve")
parser.add_argument("model")
for flag in ("--host", "--port", "--tensor-parallel-size", "--load-format"):
    parser.add_argument(flag)
parser.add_argument("--disable-uvicorn-access-log", action="store_true")
TUNED = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold", "kv_offloading_size")
for name in TUNED:
    parser.add_argument(f"--{name.replace('_', '-')}", type=int)
given = parser.parse_args()

folder = Path(os.environ["STARTS"])
with (folder / "starts.jsonl").open("a") as log:
    print(json.dumps({"args": sys.argv[1:], "pid": os.getpid(), "gpus": os.environ["CUDA_VISIBLE_DEVICES"]}), file=log)
[spec] = parse_fleet(["llama-8b-h100"])
profile = folder / f"profile-{given.port}.json"
profile.write_bytes(spec.with_flags(**{name: getattr(given, name) for name in TUNED}).profile.to_json())
serving = ["--model", given.model, "--host", given.host, "--port", given.port]
os.execv(sys.executable, [sys.executable, "-m", "weir", "sim", str(profile), *serving])
