"""The load tester against real vLLM: what it sends, and whether its figures agree with others'."""

import json
import random
import subprocess
from datetime import datetime, timedelta
from statistics import median

import pytest

from loadtest.workload.records import read_records
from tests.processes import environment, run_weir
from tests.vllm.servers import CONTEXT, HERE, KEY, MODEL, REAL_VLLM, VLLM, WEIGHTS, vllm_environment

pytestmark = REAL_VLLM
AZURE = HERE.parents[2] / "shared" / "traces" / "azure_2023_conv.csv"
ROWS = 40


def load_tester(*args, out):
    result = run_weir(*args, "--slo", "ttft=30s,tpot=1s", "--out", out, timeout=900)
    print(result.stdout)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def azure_trace(tmp_path):
    """The real trace where it lies beside the checkout, else one made up in its format."""
    if AZURE.exists():
        return AZURE
    draw, start = random.Random(1), datetime(2023, 11, 16, 18)
    rows = [
        f"{start + timedelta(seconds=row * 0.6):%Y-%m-%d %H:%M:%S.%f}0,{draw.randint(20, 4500)},{draw.randint(2, 200)}"
        for row in range(ROWS)
    ]
    (tmp_path / "azure.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    return tmp_path / "azure.csv"


def test_an_azure_slice_replays_under_two_policies(pair, azure_trace, tmp_path):
    rows = [tuple(map(int, line.split(",")[1:])) for line in azure_trace.read_text().splitlines()[1 : ROWS + 1]]
    expected = [row for row in rows if sum(row) <= CONTEXT]
    target = [flag for server in pair for flag in ("--backend", server.url)]
    policies = ["--policy", "round-robin", "--policy", "slack", "--repeats", 1, "--warmup", "0s"]
    slice_ = ["--trace", azure_trace, "--limit", ROWS, "--speed", 2]
    load_tester("compare", *target, "--api-key", KEY, *policies, *slice_, out=tmp_path / "run")

    records = list(read_records(tmp_path / "run"))
    for policy in ("round-robin", "slack"):
        served = [record for record in records if record.policy == policy and record.outcome == "ok"]
        assert [(record.input_tokens, record.output_tokens) for record in served] == expected
        assert not any(record.estimated for record in served)


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_prompts_have_the_traces_lengths_and_prefixes_as_the_server_counts(pair, serve, tmp_path, api):
    # prompt tokens, hashes of its 512-token blocks, tokens shared with an earlier row
    rows = [(1300, [1, 2, 3], 0), (1700, [1, 2, 4, 5], 1024), (900, [1, 6], 512), (1100, [7, 8, 9], 0), (77, [10], 0)]
    lines = [
        json.dumps({"timestamp": 1000 * index, "input_length": tokens, "output_length": 3, "hash_ids": hashes})
        for index, (tokens, hashes, _) in enumerate(rows)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(lines))
    weir = serve(pair[:1])
    load = ["--trace", tmp_path / "trace.jsonl", "--concurrency", 1, "--limit", len(rows), "--api", api]
    load_tester("bench", "--url", weir.url, *load, out=tmp_path / "run")

    counted = [(record["input_tokens"], record["cached_tokens"]) for record in weir.records(len(rows))]
    assert counted[-len(rows) :] == [(tokens, shared) for tokens, _, shared in rows]


def test_three_observers_agree_on_latency(pair, serve, tmp_path):
    # Short prompts, because the two testers' texts differ and the server takes twice as long to tokenise vLLM's.
    prompts, input_tokens, output_tokens = 30, 512, 32

    def medians_at(weir):
        rows = [row for row in weir.records(prompts) if row["output_tokens"] == output_tokens]
        tpots = [(row["e2e_ms"] - row["ttft_ms"]) / (output_tokens - 1) for row in rows]
        return median(row["ttft_ms"] for row in rows), median(tpots)

    first, second = (serve(pair, "--policy", "least-inflight") for _ in range(2))
    load = ["--workload", f"{input_tokens}x{output_tokens}", "--concurrency", 2, "--limit", prompts]
    load_tester("bench", "--url", first.url, *load, out=tmp_path / "run")
    ours = json.loads((tmp_path / "run" / "summary.json").read_text())

    flags = (
        f"--base-url {second.url} --model {MODEL} --tokenizer {WEIGHTS} --dataset-name random --ignore-eos "
        f"--random-input-len {input_tokens} --random-output-len {output_tokens} --num-prompts {prompts} "
        f"--max-concurrency 2 --seed {random.randrange(1 << 30)} --save-result --result-filename theirs.json"
    )
    subprocess.run(
        [VLLM, "bench", "serve", *flags.split()], env=environment(vllm_environment()), cwd=tmp_path, check=True
    )
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    assert theirs["completed"] == ours["requests"] == prompts

    medians = {
        "weir bench": (ours["ttft_ms"]["p50"], ours["tpot_ms"]["p50"]),
        "gateway, under weir bench": medians_at(first),
        "vllm bench serve": (theirs["median_ttft_ms"], theirs["median_tpot_ms"]),
        "gateway, under vllm bench serve": medians_at(second),
    }
    for name, (ttft, tpot) in medians.items():
        print(f"{name:<33}median TTFT {ttft:6.1f} ms, TPOT {tpot:5.2f} ms")
    for figures in zip(*medians.values(), strict=True):
        assert max(figures) - min(figures) <= max(0.1 * min(figures), 5)
