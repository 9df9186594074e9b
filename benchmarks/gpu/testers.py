"""`weir bench` and `vllm bench serve` send the same load straight to one replica."""

import json
import os
import subprocess
from pathlib import Path

import click

from benchmarks.cpu.replica import MODEL
from benchmarks.fronts import bench
from benchmarks.gpu.engines import ENVIRONMENT, VLLM

INPUT, OUTPUT, RATE, REQUESTS = 1024, 128, 10, 150  # evenly spaced, so that both see the same queueing


def run(url: str, tokenizer: Path, out: Path) -> None:
    load = ["--workload", f"{INPUT}x{OUTPUT}", "--rate", RATE, "--arrivals", "constant", "--limit", REQUESTS]
    ours = bench([url], out / "tester", *load)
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
        "percentile-metrics": "ttft,tpot,e2el",
        "result-filename": out / "vllm.json",
    }
    command = [*VLLM, "bench", "serve", "--ignore-eos", "--save-result", *(f"--{k}={v}" for k, v in flags.items())]
    with (out / "vllm-bench.log").open("wb") as log:
        subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log, check=True, timeout=120)
    theirs = json.loads((out / "vllm.json").read_text())
    click.echo("| Median, ms | `weir bench` | `vllm bench serve` |\n|---|---|---|")
    for name, key, latency in (
        ("TTFT", "ttft", ours.ttft_ms),
        ("TPOT", "tpot", ours.tpot_ms),
        ("E2E", "e2el", ours.e2e_ms),
    ):
        click.echo(f"| {name} | {latency.p50:.2f} | {theirs[f'median_{key}_ms']:.2f} |")
