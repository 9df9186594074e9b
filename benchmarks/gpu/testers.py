"""`weir bench` and `vllm bench serve` take turns to send the same load straight to one replica."""

import json
import os
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import click
import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.cpu.replica import MODEL
from benchmarks.fronts import bench
from benchmarks.gpu.engines import ENVIRONMENT
from loadtest.live.prompts import words
from loadtest.workload.records import read_records

LOADS = ((1024, 10), (4096, 3))  # prompt tokens, and requests a second; evenly spaced, so that both see the same queue
OUTPUT, SECONDS, ROUNDS = 128, 10, 3
ROWS = ("Median TTFT", "Median TPOT", "Median E2E", "Mean TTFT", "Mean TTFT, by the server", "Prompt tokens")
TTFT = "vllm:time_to_first_token_seconds"


class Seen(NamedTuple):
    """Milliseconds."""

    ttft: float
    tpot: float
    e2e: float
    mean_ttft: float


def run(url: str, vllm: Sequence[str], tokenizer: Path, out: Path) -> None:
    click.echo("| Load | Figure | `weir bench` | `vllm bench serve` | Ratio |\n" + "|---" * 5 + "|")
    for tokens, rate in LOADS:
        rounds = [
            Round(url, vllm, tokenizer, tokens, rate, out / f"testers-{tokens}-{number}").run()
            for number in range(ROUNDS)
        ]
        for row, name in enumerate(ROWS):
            ours, theirs = ([figures[row] for figures in runs] for runs in zip(*rounds, strict=True))
            cells = [f"{median(column):.2f} ({min(column):.2f}-{max(column):.2f})" for column in (ours, theirs)]
            load, ratio = f"{tokens}x{OUTPUT} at {rate}/s", f"{median(ours) / median(theirs):.3f}"
            click.echo("| " + " | ".join([load, name, *cells, ratio]) + " |")


@dataclass
class Round:
    url: str
    vllm: Sequence[str]
    tokenizer: Path
    tokens: int
    rate: int
    folder: Path

    def run(self) -> list[tuple[float, ...]]:
        return [self._beside_server(self._ours), self._beside_server(self._theirs)]

    def _beside_server(self, tester: Callable[[], Seen]) -> tuple[float, ...]:
        """The server's own figures tell a difference in the load from one in the clients."""
        before = self._scrape()
        seen = tester()
        grown = {name: value - before.get(name, 0) for name, value in self._scrape().items()}
        requests = grown[f"{TTFT}_count"]
        return *seen, 1000 * grown[f"{TTFT}_sum"] / requests, grown["vllm:prompt_tokens_total"] / requests

    def _scrape(self) -> dict[str, float]:
        families = text_string_to_metric_families(httpx.get(f"{self.url}/metrics", trust_env=False).text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    def _ours(self) -> Seen:
        load = ["--workload", f"{self.tokens}x{OUTPUT}", "--rate", self.rate, "--limit", self.rate * SECONDS]
        found = bench([self.url], self.folder, *load, "--arrivals", "constant", "--api", "completions")
        mean_ttft = mean(record.ttft_ms for record in read_records(self.folder) if record.ttft_ms)
        return Seen(found.ttft_ms.p50 or 0, found.tpot_ms.p50 or 0, found.e2e_ms.p50 or 0, mean_ttft)

    def _theirs(self) -> Seen:
        """It is given prompts of weir's words, since the server takes longer over its own random tokens."""
        prompts, result = self.folder / "prompts.jsonl", self.folder / "vllm.json"
        texts = (words(os.urandom(self.tokens)).decode() for _ in range(self.rate * SECONDS))
        prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
        flags = {
            "base-url": self.url,
            "model": MODEL,
            "tokenizer": self.tokenizer,
            "dataset-name": "custom",
            "dataset-path": prompts,
            "custom-output-len": OUTPUT,
            "num-prompts": self.rate * SECONDS,
            "request-rate": self.rate,
            "burstiness": "inf",
            "percentile-metrics": "ttft,tpot,e2el",
            "result-filename": result,
        }
        command = [*self.vllm, "bench", "serve", "--ignore-eos", "--skip-chat-template", "--save-result"]
        command += [f"--{name}={value}" for name, value in flags.items()]
        with (self.folder / "vllm.log").open("wb") as log:
            subprocess.run(command, env=os.environ | ENVIRONMENT, stdout=log, stderr=log, check=True, timeout=120)
        found = json.loads(result.read_text())
        return Seen(*(found[f"{key}_ms"] for key in ("median_ttft", "median_tpot", "median_e2el", "mean_ttft")))
