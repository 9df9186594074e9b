"""`weir bench` and `vllm bench serve` take turns to send the same load straight to one replica."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cpu.replica import MODEL
from benchmarks.fronts import bench
from benchmarks.gpu.engines import ENVIRONMENT
from loadtest.workload.records import read_records

INPUT, OUTPUT, RATE, REQUESTS = 1024, 128, 10, 150  # evenly spaced, so that both see the same queueing
ROUNDS = 3
ROWS = ("Median TTFT", "Median TPOT", "Median E2E", "Mean TTFT", "Mean TTFT, by the server")


class Seen(NamedTuple):
    """Milliseconds."""

    ttft: float
    tpot: float
    e2e: float
    mean_ttft: float


def run(url: str, vllm: Sequence[str], tokenizer: Path, out: Path) -> None:
    testers = partial(_ours, url, out), partial(_theirs, url, out, vllm, tokenizer)
    rounds = [[_beside_server(url, partial(tester, seed)) for tester in testers] for seed in range(ROUNDS)]
    click.echo("| ms | `weir bench` | `vllm bench serve` |\n|---|---|---|")
    for row, name in enumerate(ROWS):
        columns = ([figures[row] for figures in runs] for runs in zip(*rounds, strict=True))
        click.echo(f"| {name} | " + " | ".join(f"{median(c):.2f} ({min(c):.2f}-{max(c):.2f})" for c in columns) + " |")


def _beside_server(url: str, tester: Callable[[], Seen]) -> tuple[float, ...]:
    """The server's own TTFT tells a difference in the load from one in the clients."""
    seconds_before, count_before = _server_ttft(url)
    seen = tester()
    seconds, count = _server_ttft(url)
    return *seen, 1000 * (seconds - seconds_before) / (count - count_before)


def _server_ttft(url: str) -> tuple[float, float]:
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    values = {sample.name: sample.value for family in families for sample in family.samples}
    return values["vllm:time_to_first_token_seconds_sum"], values["vllm:time_to_first_token_seconds_count"]


def _ours(url: str, out: Path, seed: int) -> Seen:
    load = ["--workload", f"{INPUT}x{OUTPUT}", "--rate", RATE, "--arrivals", "constant", "--limit", REQUESTS]
    folder = out / f"tester-{seed}"
    found = bench([url], folder, *load, "--api", "completions")
    mean_ttft = mean(record.ttft_ms for record in read_records(folder) if record.ttft_ms)
    return Seen(found.ttft_ms.p50 or 0, found.tpot_ms.p50 or 0, found.e2e_ms.p50 or 0, mean_ttft)


def _theirs(url: str, out: Path, vllm: Sequence[str], tokenizer: Path, seed: int) -> Seen:
    result = out / f"vllm-{seed}.json"
    flags = {
        "base-url": url,
        "model": MODEL,
        "tokenizer": tokenizer,
        "dataset-name": "random",
        "random-input-len": INPUT,
        "random-output-len": OUTPUT,
        "num-prompts": REQUESTS,
        "request-rate": RATE,
        "burstiness": "inf",
        "seed": seed,  # or the prompts of a later round would be cached
        "percentile-metrics": "ttft,tpot,e2el",
        "result-filename": result,
    }
    command = [*vllm, "bench", "serve", "--ignore-eos", "--save-result", *(f"--{k}={v}" for k, v in flags.items())]
    with (out / "vllm-bench.log").open("ab") as log:
        subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log, check=True, timeout=120)
    found = json.loads(result.read_text())
    return Seen(*(found[f"{key}_ms"] for key in ("median_ttft", "median_tpot", "median_e2el", "mean_ttft")))
