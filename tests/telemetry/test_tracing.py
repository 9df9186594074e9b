import re
import socket
import subprocess
import sys
from itertools import product

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from gateway.core.record import Record
from gateway.core.request import Request
from gateway.telemetry.otel_switch import exporters
from gateway.telemetry.tracing import Tracer
from tests.processes import environment, gateway, wait_for
from tests.scripted import ScriptedReplica, status
from tests.telemetry.collector import Collector, attributes

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE}-{CALLER}-01"
KEY, PROMPT = "sk-client-secret", "the private prompt"


def chat(weir, model="m", stream=True, **headers):
    body = {"model": model, "stream": stream, "messages": [{"role": "user", "content": PROMPT}]}
    return weir.http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {KEY}", **headers})


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_retried_request_arrives_as_one_tree(protocol):
    with (
        Collector(protocol) as collector,
        ScriptedReplica() as replica,
        gateway(backends=[replica.url], env=collector.env) as weir,
    ):
        replica.next(status(500))
        assert chat(weir, traceparent=TRACEPARENT, tracestate="vendor=1").status_code == 200
        assert weir.stop() == 0  # which exports what is left

    [request], [failed, served] = collector.named("chat m"), collector.named("attempt")
    [prefill], [decode], queues = collector.named("prefill"), collector.named("decode"), collector.named("queue")
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE}
    assert request.parent_span_id.hex() == CALLER
    assert [span.parent_span_id for span in (*queues, failed, served)] == [request.span_id] * 4
    assert prefill.parent_span_id == decode.parent_span_id == served.span_id
    edges = [edge for s in (queues[0], failed, queues[1], prefill, decode) for edge in bounds(s)]
    timeline = [request.start_time_unix_nano, *edges, served.end_time_unix_nano, request.end_time_unix_nano]
    assert timeline == sorted(timeline)

    for seen, attempt in zip(replica.received, (failed, served), strict=True):
        assert seen.headers.get_all("traceparent") == [f"00-{TRACE}-{attempt.span_id.hex()}-01"]
        assert seen.headers.get_all("tracestate") == ["vendor=1"]
    assert failed.status.code == failed.status.STATUS_CODE_ERROR != request.status.code
    expected = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "m", "gen_ai.usage.output_tokens": 3}
    assert expected.items() <= attributes(request).items()
    assert collector.resource["service.name"] == "weir"
    for name in ("request.duration", "time_to_first_token", "time_per_output_token"):
        [point] = collector.metrics[f"gen_ai.server.{name}"].histogram.data_points
        assert (point.count, attributes(point)["gen_ai.request.model"]) == (1, "m")


def bounds(span):
    return span.start_time_unix_nano, span.end_time_unix_nano


def test_sampling_bad_parents_and_secrets(tmp_path):
    log = tmp_path / "requests.jsonl"
    with Collector("http/protobuf") as collector, ScriptedReplica() as replica:
        env = collector.env | {"OTEL_SERVICE_NAME": "edge"}
        with gateway("--api-key", KEY, "--request-log", log, backends=[replica.url], env=env) as weir:
            chat(weir, traceparent=f"00-{TRACE}-{CALLER}-00")
            chat(weir, stream=False, traceparent="nonsense")
            assert chat(weir, model="invented").status_code == 404
            shown = weir.http.get("/metrics").text + weir.http.get("/admin/dashboard").text
            weir.stop()
            logged = log.read_text().replace('"requested_model":"invented"', "")  # its one place
            shown += weir.output() + logged + collector.bytes.decode("latin-1")

    unsampled, fresh = (seen.headers["traceparent"].split("-") for seen in replica.received)
    assert (unsampled[1], unsampled[3]) == (TRACE, "00")
    assert TRACE not in {span.trace_id.hex() for span in collector.spans}
    [whole], [unknown] = collector.named("chat m"), collector.named("chat")
    assert (whole.trace_id.hex(), whole.parent_span_id) == (fresh[1], b"")
    assert attributes(unknown)["http.response.status_code"] == 404
    assert collector.resource["service.name"] == "edge"
    assert len(log.read_text().splitlines()) == 3
    assert not [secret for secret in (KEY, PROMPT, "invented") if secret in shown]


def test_a_silent_collector_holds_up_neither_requests_nor_the_exit():
    with socket.create_server(("127.0.0.1", 0)) as silent, ScriptedReplica() as replica:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "100000",
            "OTEL_BSP_MAX_QUEUE_SIZE": "8",
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
        }
        with gateway(backends=[replica.url], env=env) as weir:
            assert {chat(weir).status_code for _ in range(30)} == {200}
            wait_for(lambda: weir.metric("weir_requests_total", outcome="ok") == 30)
            assert weir.stop() == 0
            assert weir.output().count("\n") < 10


def test_when_off_nothing_is_imported_and_the_callers_context_passes():
    start = "from gateway.service import *; Telemetry(None, None, None)"
    check = "import sys; assert not [name for name in sys.modules if name.startswith(('opentelemetry.sdk', 'grpc'))]"
    subprocess.run([sys.executable, "-c", f"{start}; {check}"], env=environment(), check=True)
    with ScriptedReplica() as replica, gateway(backends=[replica.url]) as weir:
        chat(weir, traceparent=TRACEPARENT)
    assert replica.received[0].headers.get_all("traceparent") == [TRACEPARENT]


@pytest.mark.parametrize(
    ("variables", "traces", "metrics"),
    [
        ({}, [], []),
        ({"EXPORTER_OTLP_ENDPOINT": "x"}, ["http"], ["http"]),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "SDK_DISABLED": "TRUE"}, [], []),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "METRICS_EXPORTER": "none"}, ["http"], []),
        ({"EXPORTER_OTLP_ENDPOINT": "x", "EXPORTER_OTLP_METRICS_PROTOCOL": "grpc"}, ["http"], ["grpc"]),
        ({"EXPORTER_OTLP_TRACES_ENDPOINT": "x", "EXPORTER_OTLP_PROTOCOL": "grpc"}, ["grpc"], []),
        ({"TRACES_EXPORTER": "console, otlp", "METRICS_EXPORTER": "prometheus"}, ["console", "http"], []),
    ],
)
def test_the_standard_variables_choose_the_exporters(variables, traces, metrics):
    env = {f"OTEL_{name}": value for name, value in variables.items()}
    assert (exporters("TRACES", env), exporters("METRICS", env)) == (traces, metrics)


def traced(monkeypatch, sampler, traceparent=None, tracestate=None):
    """The header lines that the replica gets for one request, and its spans."""
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", sampler)
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.5")
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    job = Request(arrived=1.0, model="m", prompt_tokens=1)
    trace = Tracer(provider).begin(traceparent and traceparent.encode(), tracestate, job.arrived)
    sent = dict(line.split(": ") for line in trace.attempt(job).decode().splitlines())
    trace.finish(Record(arrival_s=0.0), job, "m")
    return sent, exporter.get_finished_spans()


@pytest.mark.parametrize(
    ("sampler", "sampled"),
    [  # for a low trace id that its caller did not and did sample, then a high one
        ("always_on", "1111"),
        ("always_off", "0000"),
        ("traceidratio", "1100"),
        ("parentbased_always_on", "0101"),
        ("parentbased_always_off", "0101"),
        ("parentbased_traceidratio", "0101"),
    ],
)
def test_every_standard_sampler_continues_the_callers_trace(monkeypatch, sampler, sampled):
    for (trace_id, flags), expected in zip(product(("1" * 32, "e" * 32), ("00", "01")), sampled, strict=True):
        sent, spans = traced(monkeypatch, sampler, f"00-{trace_id}-{CALLER}-{flags}", b"vendor=1")
        assert re.fullmatch(f"00-{trace_id}-[0-9a-f]{{16}}-0{expected}", sent["traceparent"])
        assert (sent["tracestate"], len(spans)) == ("vendor=1", 3 * int(expected))


def test_a_new_trace_is_judged_once_by_the_id_that_it_gets(monkeypatch):
    seen = set()
    for _ in range(64):
        sent, spans = traced(monkeypatch, "parentbased_traceidratio")
        _, trace_id, _, flags = sent["traceparent"].split("-")
        low = trace_id[16] < "8"
        assert (flags, [span.context.trace_id for span in spans]) == (
            ("03", [int(trace_id, 16)] * 3) if low else ("02", [])
        )
        seen.add(low)
    assert seen == {True, False}


def test_a_malformed_tracestate_is_dropped_and_not_logged(monkeypatch, caplog):
    sent, _ = traced(monkeypatch, "always_on", TRACEPARENT, b"not a pair")
    assert (list(sent), caplog.text) == (["traceparent"], "")
