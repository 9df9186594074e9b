"""`weir bench` beside `vllm bench serve`: python -m benchmarks.tester --vllm VENV/bin/vllm [--trace FILE]"""

import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import httpx

from benchmarks.cpu.replica import MODEL
from benchmarks.cpu.routers import Launcher, running
from gateway.fleet.scrape import read_page
from gateway.open_files import raise_file_limit
from loadtest.percentile import percentile
from loadtest.workload.records import read_records

STREAMS, PROMPT_TOKENS, SHORT, LONG = 200, 512, 50, 650
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # vLLM's client needs one to write its prompts
NO_TELEMETRY = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@dataclass(frozen=True)
class TesterCost:
    first_request_s: float
    cpu_s: float  # from the first request to the exit, so that the noise of starting up stays out
    peak_mb: float


@dataclass(frozen=True)
class Bench:
    url: str
    folder: Path
    vllm: Path

    def weir(self, *workload: object) -> TesterCost:
        cost = self._run([sys.executable, "-m", "weir", "bench", "--url", self.url, "--out", self.out, *workload])
        outcomes = {record.outcome for record in read_records(self.out)}
        if outcomes != {"ok"}:
            raise RuntimeError(f"weir bench saw {outcomes}")
        return cost

    def weir_streams(self, tokens: int) -> TesterCost:
        return self.weir("--workload", f"{PROMPT_TOKENS}x{tokens}", "--concurrency", STREAMS, "--limit", STREAMS)

    def vllm_streams(self, tokens: int) -> TesterCost:
        result = self.folder / "vllm.json"
        flags = {
            "--backend": "openai-chat",
            "--base-url": self.url,
            "--endpoint": "/v1/chat/completions",
            "--model": MODEL,
            "--tokenizer": TOKENIZER,
            "--dataset-name": "random",
            "--random-input-len": PROMPT_TOKENS,
            "--random-output-len": tokens,
            "--num-prompts": STREAMS,
            "--result-filename": result,
        }
        options = [f"{flag}={value}" for flag, value in flags.items()]
        cost = self._run([self.vllm, "bench", "serve", *options, "--ignore-eos", "--save-result", "--disable-tqdm"])
        if (received := json.loads(result.read_text())["total_output_tokens"]) != STREAMS * tokens:
            raise RuntimeError(f"vllm bench serve received {received} tokens")
        return cost

    @property
    def out(self) -> Path:
        return self.folder / "run"

    def _run(self, command: Sequence[object]) -> TesterCost:
        log, launched = self.folder / "tester.log", time.monotonic()
        with httpx.Client(trust_env=False, verify=False) as http, running(command, log, NO_TELEMETRY) as process:
            # Two at once, since a probe is no load.
            while (read_page(http.get(f"{self.url}/metrics").content).running or 0) < 2:
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} sent no load:\n{log.read_text()[-2000:]}")
                time.sleep(0.02)
            first_request_s, before = time.monotonic() - launched, sum(process.cpu_times()[:4])
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise RuntimeError(f"{command[0]} failed:\n{log.read_text()[-2000:]}")
        return TesterCost(first_request_s, usage.ru_utime + usage.ru_stime - before, usage.ru_maxrss / 1024)


def compare_per_token(bench: Bench, rounds: int) -> None:
    """A further token's cost is the difference between a run of long answers and one of short ones."""
    testers: dict[str, Callable[[int], TesterCost]] = {
        "weir bench": bench.weir_streams,
        "vllm bench serve": bench.vllm_streams,
    }
    pairs: dict[str, list[tuple[TesterCost, TesterCost]]] = {name: [] for name in testers}
    for _ in range(rounds):
        for name, run in testers.items():
            pairs[name].append((run(SHORT), run(LONG)))
    further = STREAMS * (LONG - SHORT)
    micros = {name: median((b.cpu_s - a.cpu_s) / further * 1e6 for a, b in pairs[name]) for name in testers}
    click.echo("| Tester | µs per further token | Ratio | First request, s | Peak memory, MB |\n|---|---|---|---|---|")
    for name in testers:
        costs = [cost for pair in pairs[name] for cost in pair]
        click.echo(
            f"| {name} | {micros[name]:.1f} | {micros[name] / micros['vllm bench serve']:.2f} "
            f"| {max(cost.first_request_s for cost in costs):.2f} | {max(cost.peak_mb for cost in costs):.0f} |"
        )


def measure_lag(bench: Bench, trace: Path | None, seconds: float) -> None:
    workloads: dict[str, list[object]] = {"chat": ["--workload", "chat"]}
    if trace:
        workloads[trace.name] = ["--trace", trace]
    click.echo("\n| 100 requests/s of | Send lag p50, ms | p99 | First request, s | Peak memory, MB |")
    click.echo("|---|---|---|---|---|")
    for name, flags in workloads.items():
        cost = bench.weir(*flags, "--rate", 100, "--duration", seconds)
        lags = sorted(record.lag_ms or 0.0 for record in read_records(bench.out))
        click.echo(
            f"| {name} | {percentile(lags, 50):.1f} | {percentile(lags, 99):.1f} "
            f"| {cost.first_request_s:.2f} | {cost.peak_mb:.0f} |"
        )


@click.command(help=__doc__)
@click.option("--vllm", type=Path, default=Path(".venv-vllm/bin/vllm"), show_default=True, help="vLLM's command.")
@click.option("--trace", type=Path, help="Also measure send lag on this trace, such as Mooncake's long prompts.")
@click.option("--rounds", type=click.IntRange(0), default=3, show_default=True, help="Of the comparison; 0 skips it.")
@click.option("--seconds", type=click.FloatRange(0), default=15.0, show_default=True, help="For send lag; 0 skips it.")
def main(vllm: Path, trace: Path | None, rounds: int, seconds: float) -> None:
    if rounds and not vllm.exists():
        raise click.UsageError(f"{vllm} does not exist; name vLLM's command with --vllm")
    raise_file_limit()
    with TemporaryDirectory() as folder, Launcher(Path(folder)).replica() as replica:
        bench = Bench(replica.url, Path(folder), vllm)
        if rounds:
            compare_per_token(bench, rounds)
        if seconds:
            measure_lag(bench, trace, seconds)


if __name__ == "__main__":
    main()
