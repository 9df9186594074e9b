"""Runs a policy that is not weir's own under an installed weir: in the gateway, the twin and from Python."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from time import sleep

import httpx

import weir

POLICY, WEIR = sys.argv[1], Path(sys.executable).with_name("weir")
LOAD = {"sim": "llama-8b-h100:2", "workload": "chat", "rate": 20, "duration": 5, "slo": "ttft=1s", "repeats": 2}


@contextmanager
def serving(*arguments: str) -> Iterator[str]:
    with subprocess.Popen([WEIR, *arguments, "--port=0"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as server:
        try:
            found = (re.search(r"(?:^|listening on )(http://\S+)", line.decode()) for line in server.stdout or ())
            yield next(filter(None, found))[1]
        finally:
            server.kill()


assert Path(weir.__file__).is_relative_to(sys.prefix)
assert all((files(package) / "py.typed").is_file() for package in ("weir", "gateway", "loadtest"))

with serving("sim", "llama-8b-h100") as replica, serving("serve", "--backend", replica, "--policy", POLICY) as url:
    for _ in range(600):
        if httpx.get(f"{url}/ready", trust_env=False).is_success:
            break
        sleep(0.1)
    assert weir.bench(url=url, workload="64x4", concurrency=2, limit=10).summary["good"] == 10
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    assert re.search(rf'^weir_output_tokens_total{{.*policy="{POLICY}"', metrics, re.MULTILINE)
    assert not re.search(r"^weir_policy_errors_total\S* [1-9]", metrics, re.MULTILINE)

flags = [f"--{name}={value}" for name, value in LOAD.items()]
command = [WEIR, "compare", *flags, "--policy", POLICY, "--policy", "slack", "--out", "compared"]
subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
result = weir.compare(**LOAD, policy=[POLICY, "slack"])
assert result.summary == json.loads(Path("compared/summary.json").read_text())
own = result.summary["arms"][0]
assert (own["policy"], own["policy_errors"]) == (POLICY, 0) and own["good"] > 0
print(f"{POLICY} runs under weir serve, weir compare --sim and weir.compare")
