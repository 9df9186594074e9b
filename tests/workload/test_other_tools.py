"""Other tools' results, traces that only look like Mooncake's, and the bodies of each API."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.core.errors import InputError
from loadtest.live.endpoint import Endpoint, ServedModel
from loadtest.live.payload import payload
from loadtest.workload.files import TornRows
from loadtest.workload.records import RunRecord, read_log
from weir.__main__ import main

CASES = Path(__file__).parent / "cases"
VLLM = json.loads((CASES / "vllm_bench_result.json").read_text())
SGLANG = {name: value for name, value in VLLM.items() if name != "start_times"}
TIMED = [(0, 200, 3, 50, 70), (1, 300, 3, 60, 80), (2, 400, 3, 70, 90)]  # second, tokens in and out, TTFT, E2E
EPOCH = 1_800_000_000


def aiperf(second, prompt, output, ttft, e2e, phase="profiling"):
    lengths = {"input_sequence_length": prompt, "output_sequence_length": output}
    times = {"time_to_first_token": ttft, "request_latency": e2e}
    metrics = {name: {"value": n, "unit": "ms" if name in times else "tokens"} for name, n in (lengths | times).items()}
    return {"metadata": {"request_start_ns": (EPOCH + second) * 10**9, "benchmark_phase": phase}, "metrics": metrics}


def guidellm(total=3):
    rows = [
        {"request_start_time": EPOCH + second, "prompt_tokens": prompt, "output_tokens": output}
        | {"time_to_first_token_ms": ttft, "inter_token_latency_ms": 10, "request_latency": e2e / 1000 + 0.005}
        for second, prompt, output, ttft, e2e in TIMED
    ]
    requests = {"successful": rows, "errored": [], "incomplete": [], "total": None}
    return {"benchmarks": [{"metrics": {"request_totals": {"total": total}}, "requests": requests}]}


RESULTS = {
    "vLLM": json.dumps(VLLM),
    "vLLM, indented": json.dumps(VLLM, indent=2),
    "vLLM, saved by pandas": json.dumps(VLLM | {"input_lens": [200.0, 300.0, 400.0]}),
    "AIPerf": [aiperf(-5, 1, 1, 1, 1, "warmup"), *(aiperf(*row) for row in TIMED)],
    "GuideLLM": json.dumps(guidellm()),
}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("tool", RESULTS)
def test_a_detailed_result_is_a_trace_and_has_its_timings(save, rows, tool):
    assert rows(RESULTS[tool]) == [row[:3] for row in TIMED]
    timings = [(record.ttft_ms, record.e2e_ms) for record in read_log(save(RESULTS[tool]), TornRows())]
    assert timings == [row[3:] for row in TIMED]


def test_vllms_result_is_described_and_reported(tmp_path):
    found = json.loads(run("trace", CASES / "vllm_bench_result.json", "--json").stdout)
    assert [found[name] for name in ("requests", "duration_s", "input_tokens", "output_tokens")] == [3, 2, 900, 9]
    assert run("report", CASES / "vllm_bench_result.json", "--slo", "ttft=65ms", "--out", tmp_path).exit_code == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["good"], summary["ttft_ms"]["p50"], summary["tpot_ms"]["p50"]) == (2, 60, 10)


def test_failures_stay_failures_and_appended_runs_stay_apart(save, rows):
    failing = VLLM | {"output_lens": [3, 0, 0], "errors": ["", "Too Many Requests", "Traceback"]}
    records = list(read_log(save([VLLM, failing]), TornRows(), RunRecord))
    assert [(r.scenario, r.outcome) for r in records[2:]] == [
        ("1", "ok"),
        ("2", "ok"),
        ("2", "refused"),
        ("2", "failed"),
    ]
    assert rows([VLLM, failing], {"scenario": "2"}) == [row[:3] for row in TIMED]
    cancelled = aiperf(*TIMED[0]) | {"metrics": {"error_isl": {"value": 7}}, "error": {"code": 499}}
    [record] = read_log(save([cancelled]), TornRows())
    assert (record.outcome, record.input_tokens, record.output_tokens) == ("cancelled", 7, None)


def test_sglangs_result_has_lengths_and_no_times(save, load):
    assert [request.input_tokens for request in load([SGLANG], rate=1).requests] == [200, 300, 400]
    assert "does not say when" in run("report", save([SGLANG])).stderr


CHAT = {"messages": [{"role": "user", "content": "x" * 396}]}
REFUSED = {
    "--save-detailed": [{"completed": 3, "total_input_tokens": 900, "duration": 2.5}],
    "differ in length": [VLLM | {"ttfts": [0.1]}],
    r"Expected `int`.*input_lens": [VLLM | {"input_lens": ["many"] * 3}],
    "3 of its 90 requests": [guidellm(90)],
    "GenAI-Perf.*no token counts": [{"experiments": [{"requests": [{"timestamp": 1, "response_timestamps": [2]}]}]}],
    "profile_export.jsonl": [{"request_throughput": {"avg": 1}, "request_latency": {"avg": 1}}],
    "answers to a batch": [{"id": "b", "custom_id": "q", "response": {"body": {}}}],
    "match no trace format": [{"instruction": "Name a river.", "input": "", "output": "Nile"}],
    "Responses or an embedding": [{"model": "m", "input": "a river"}],
    "needs `input`": [{"url": "/v1/responses", "body": {"instructions": "Be brief."}}],
    "previous_response_id": [{"input": "go on", "previous_response_id": "resp_1"}],
    "cannot replay '/v1/images/generations'": [{"url": "/v1/images/generations", "body": {"prompt": "a river"}}],
    "message_mode": [CHAT | {"output_length": 5, "message_mode": "delta"}],
    "--block-tokens": [
        {"timestamp": 0, "input_length": n, "output_length": 1, "hash_ids": [1] * 40} for n in (90, 900)
    ],
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_replayed_is_refused_with_the_cause(load, cause):
    with pytest.raises(InputError, match=cause):
        load(REFUSED[cause], rate=1)


def test_a_trace_is_not_reported_as_if_all_of_it_was_served(save):
    assert "no timings" in run("report", CASES / "small_blocks.jsonl").stderr
    assert "no timings" in run("report", save([{"arrival_s": 0, "input_tokens": 1, "output_tokens": 1}])).stderr


def test_the_block_size_is_taken_from_the_rows(load):
    workload = load((CASES / "small_blocks.jsonl").read_text())
    assert {request.block_tokens for request in workload.requests} == {64}
    assert "64 tokens" in workload.notes[0] and "--time-unit" in workload.notes[1]
    assert load((CASES / "small_blocks.jsonl").read_text(), {"block_tokens": 64, "time_unit": "ms"}).notes == ()


@pytest.mark.parametrize("size", [1, 16, 100, 512, 1024])
@pytest.mark.parametrize("partial", [True, False])
def test_with_or_without_an_id_for_the_last_partial_block(load, size, partial):
    lengths = [2050, 3333, 9001, 20_480]
    ids = [list(range(-(-n // size) if partial else n // size)) for n in lengths]
    lines = [
        {"arrival_s": 0, "input_tokens": n, "output_tokens": 1, "hash_ids": i}
        for n, i in zip(lengths, ids, strict=True)
    ]
    assert {request.block_tokens for request in load(lines).requests} == {size}


def test_mooncakes_names_with_seconds_are_not_taken_for_milliseconds_silently(load):
    def timed(*times):
        return load([{"timestamp": time, "input_length": 9, "output_length": 1} for time in times])

    assert "--time-unit s" in timed(0, 0.35, 61.2).notes[0] and "--time-unit s" in timed(0, 1, 2).notes[0]
    assert timed(0, 3000, 6000).notes == ()
    assert timed(EPOCH, EPOCH + 2).duration_s == timed(EPOCH * 1000, EPOCH * 1000 + 2000).duration_s == 2
    mixed = load([CHAT | {"timestamp": time, "output_length": 7, "session_id": "a"} for time in (0, 2000)]).requests
    assert (mixed[1].arrival_s, mixed[1].body) == (2, CHAT | {"max_tokens": 7})


def test_nor_are_aiperfs_turns_taken_for_whole_prompts_silently(load):
    assert "session_id" in load([{"timestamp": 0, "input_length": 9, "output_length": 1, "session_id": "a"}]).notes[0]


TOOL_RESULT = [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "x" * 396}]}]
CALL_OUTPUT = [{"type": "function_call_output", "call_id": "c", "output": "x" * 400}]
BODIES = [
    ({"instructions": "y" * 200, "input": "x" * 200, "max_output_tokens": 9}, "/v1/responses"),
    ({"input": CALL_OUTPUT, "max_output_tokens": 9}, "/v1/responses"),
    ({"system": "y" * 200, "messages": [{"role": "user", "content": "x" * 196}], "max_tokens": 9}, "/v1/messages"),
    ({"messages": TOOL_RESULT, "max_tokens": 9}, "/v1/messages"),
    ({"custom_id": "q", "params": CHAT | {"max_tokens": 9}}, "/v1/messages"),
    ({"url": "https://host/v1/messages?beta=true", "body": CHAT | {"max_tokens": 9}}, "/v1/messages"),
    ({"path": "/v1/chat/completions", "body": json.dumps(CHAT | {"max_tokens": 9})}, "/v1/chat/completions"),
    ({"prompt": "x" * 400, "output_tokens": 9}, "/v1/completions"),
]


@pytest.mark.parametrize(("row", "path"), BODIES)
def test_a_body_is_sized_whole_and_sent_to_its_own_api(load, row, path):
    [request] = load([row], rate=1).requests
    assert (request.input_tokens, request.output_tokens) == (100, 9)
    assert payload(request, 0, ServedModel(Endpoint(("http://x",)), "m"), b"salt").path == path


def test_a_batch_for_responses(load):
    requests = load((CASES / "responses_batch.jsonl").read_text(), rate=1).requests
    assert [request.output_tokens for request in requests] == [40] * 3


def test_a_body_that_generates_nothing_is_its_prefill(load):
    bodies = {
        "/v1/embeddings": {"input": ["x" * 200, "y" * 200]},
        "/v1/rerank": {"query": "x" * 200, "documents": ["y" * 200]},
        "/v1/messages/count_tokens": CHAT,
    }
    workload = load([{"url": url, "body": body} for url, body in bodies.items()], rate=1)
    assert [(r.input_tokens, r.output_tokens, r.body) for r in workload.requests] == [(100, 1, None)] * 2
    assert "only counted tokens" in workload.notes[0] and "one-token completions" in workload.notes[1]
