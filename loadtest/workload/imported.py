"""Other load testers' results, as the fields of weir's records. Each function raises ValueError with the cause."""

from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct, convert

from loadtest.workload.cells import Tokens

Fields = dict[str, Any]
Time = Annotated[float, Meta(ge=0, le=1e20)]

_STATUSES = {status.phrase: status.value for status in HTTPStatus}
_OUTCOMES = {429: "refused", 503: "refused", 400: "invalid", 413: "invalid", 422: "invalid", 499: "cancelled"}
_MS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3}


class Tool(NamedTuple):
    name: str
    runs: Callable[[Fields], list[list[Fields]]]  # those in one JSON object
    timed: bool = True  # it says when each request was sent
    logged: bool = False  # an object is one request, and the file one run


def tool_of(fields: Mapping[str, Any]) -> Tool | None:
    """By a file's first object."""
    if "input_lens" in fields:
        timed = "start_times" in fields
        return Tool("vLLM bench result" if timed else "vLLM or SGLang bench result", _bench_serve, timed)
    if isinstance(fields.get("benchmarks"), list):
        return Tool("GuideLLM result", _guidellm)
    if isinstance(metadata := fields.get("metadata"), dict) and "request_start_ns" in metadata:
        return Tool("AIPerf result", _aiperf, logged=True)
    if {"completed", "total_input_tokens"} <= fields.keys():
        raise ValueError(
            "this bench result has only totals; run again with vLLM's --save-detailed or SGLang's --output-details"
        )
    if isinstance(fields.get("experiments"), list):
        raise ValueError("this is GenAI-Perf's export, which has no token counts; AIPerf's profile_export.jsonl has")
    if isinstance(fields.get("request_latency"), dict):
        raise ValueError("this is AIPerf's or GenAI-Perf's summary; give AIPerf's profile_export.jsonl")
    if "custom_id" in fields and fields.keys() & {"response", "result"} and not fields.keys() & {"body", "params"}:
        raise ValueError("these are the answers to a batch; give the file of its requests")
    return None


def _record(
    start_s: float, prompt: float | None, output: float | None, ttft_ms: float | None, e2e_ms: float | None
) -> Fields:
    return {
        "arrival_s": start_s,
        "input_tokens": None if prompt is None else round(prompt),
        "output_tokens": None if output is None else round(output),
        "stream": ttft_ms is not None or e2e_ms is None,
        "ttft_ms": ttft_ms and round(ttft_ms, 3),
        "e2e_ms": e2e_ms and round(e2e_ms, 3),
        "outcome": "ok",
    }


def _unserved(start_s: float, prompt: float | None, status: int | None) -> Fields:
    return _record(start_s, prompt, None, None, None) | {
        "outcome": _OUTCOMES.get(status or 0, "failed"),
        "status": status,
    }


def _from_zero(run: list[Fields]) -> list[Fields]:
    first = min((record["arrival_s"] for record in run), default=0.0)
    return [record | {"arrival_s": round(record["arrival_s"] - first, 6)} for record in run]


class _BenchServe(Struct):
    """Times are seconds. `itls` are the gaps between chunks, or in SGLang between tokens."""

    input_lens: list[Tokens]
    output_lens: list[Tokens]
    ttfts: list[Time]
    itls: list[list[float]]
    errors: list[str | None] | None = None
    start_times: list[Time] | None = None
    model_id: str | None = None


def _bench_serve(fields: Fields) -> list[list[Fields]]:
    result = convert(fields, _BenchServe, strict=False)
    count = len(result.input_lens)
    starts, errors = result.start_times or [0.0] * count, result.errors or [None] * count
    columns: tuple[list[Any], ...] = (starts, result.input_lens, result.output_lens, result.ttfts, result.itls, errors)
    if len(set(map(len, columns))) > 1:
        raise ValueError("its lists differ in length")
    return [_from_zero([record | {"model": result.model_id} for record in _bench_records(*columns)])]


def _bench_records(starts: list[float], *columns: list[Any]) -> Iterator[Fields]:
    last = min(filter(None, starts), default=0.0)
    for start, prompt, output, ttft, gaps, error in zip(starts, *columns, strict=True):
        if error or not output:
            yield _unserved(start or last, prompt, _STATUSES.get(error))  # one that was never sent starts at 0
        else:
            longest = {"max_gap_ms": round(max(gaps) * 1000, 3) if gaps else None}
            whole = output > 1 and not gaps  # it came in one piece, as when it is not streamed
            yield _record(start, prompt, output, None if whole else ttft * 1000, (ttft + sum(gaps)) * 1000) | longest
        last = start or last


class _GuideRequest(Struct):
    request_start_time: Time | None = None
    start_time: Time | None = None  # its name before 0.4
    prompt_tokens: Tokens | None = None
    output_tokens: Tokens | None = None
    cached_tokens: Tokens | None = None
    time_to_first_token_ms: Time | None = None
    inter_token_latency_ms: Time | None = None
    request_latency: Time | None = None  # seconds


class _GuideRequests(Struct):
    successful: list[_GuideRequest]
    errored: list[_GuideRequest] = []
    incomplete: list[_GuideRequest] = []


class _GuideTotals(Struct):
    request_totals: dict[str, int | None] = {}


class _GuideRun(_GuideTotals, kw_only=True):
    requests: _GuideRequests
    metrics: _GuideTotals | None = None


def _guidellm(fields: Fields) -> list[list[Fields]]:
    return [
        _from_zero(list(_guide_records(run))) for run in convert(fields["benchmarks"], list[_GuideRun], strict=False)
    ]


def _guide_records(run: _GuideRun) -> Iterator[Fields]:
    kinds = {"ok": run.requests.successful, "failed": run.requests.errored, "cancelled": run.requests.incomplete}
    totals = run.request_totals or (run.metrics.request_totals if run.metrics else {})
    if (kept := sum(map(len, kinds.values()))) < (total := totals.get("total") or 0):
        raise ValueError(f"a benchmark kept only {kept:,} of its {total:,} requests; run it again without sampling")
    for outcome, requests in kinds.items():
        for each in requests:
            if (start := each.request_start_time or each.start_time) is None:
                continue  # it was never sent
            if outcome != "ok":
                yield _unserved(start, each.prompt_tokens, None) | {"outcome": outcome}
                continue
            ttft, gap, e2e = each.time_to_first_token_ms, each.inter_token_latency_ms, each.request_latency
            e2e = ttft + gap * ((each.output_tokens or 1) - 1) if ttft and gap else e2e and e2e * 1000
            yield _record(start, each.prompt_tokens, each.output_tokens, ttft, e2e) | {
                "cached_tokens": each.cached_tokens
            }


class _Metric(Struct):
    value: Time
    unit: str = ""


class _Metrics(Struct):
    input_sequence_length: _Metric | None = None
    error_isl: _Metric | None = None
    output_sequence_length: _Metric | None = None
    time_to_first_token: _Metric | None = None
    request_latency: _Metric | None = None


class _AiperfError(Struct):
    code: int | None = None


class _Metadata(Struct):
    request_start_ns: Time
    benchmark_phase: str = "profiling"


class _AiperfRequest(Struct):
    metadata: _Metadata
    metrics: _Metrics | None
    error: _AiperfError | None = None


def _aiperf(fields: Fields) -> list[list[Fields]]:
    request = convert(fields, _AiperfRequest, strict=False)
    metrics, start = request.metrics or _Metrics(), request.metadata.request_start_ns / 1e9
    lengths = metrics.input_sequence_length or metrics.error_isl, metrics.output_sequence_length
    prompt, output = (length.value if length else None for length in lengths)
    if request.metadata.benchmark_phase == "warmup":
        return []
    if request.error:
        return [[_unserved(start, prompt, request.error.code)]]
    times = _millis(metrics.time_to_first_token), _millis(metrics.request_latency)
    return [[_record(start, prompt, output, *times)]]


def _millis(metric: _Metric | None) -> float | None:
    if metric and metric.unit not in _MS:
        raise ValueError(f"{metric.unit[:20]!r} is not a unit of time")
    return metric.value * _MS[metric.unit] if metric else None
