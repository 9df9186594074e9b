import json
import ssl
import time
from contextlib import ExitStack

import pytest
import trustme
from click.testing import CliRunner

from tests.processes import free_port
from tests.scripted import DONE, ROLE, ScriptedReplica, error_event, hang, status, stream, token
from weir.__main__ import main

PACED = stream(*[step for _ in range(16) for step in (token("a"), lambda: time.sleep(0.005))], DONE)


def metrics(dtype="auto", tokens=8192, prefix_caching=True):
    labels = f'cache_dtype="{dtype}",kv_cache_size_tokens="{tokens}",enable_prefix_caching="{prefix_caching}"'
    return 200, f"vllm:num_requests_running 0\nvllm:cache_config_info{{{labels}}} 1\n".encode()


@pytest.fixture
def replica():
    """Starts a replica that is healthy unless told otherwise."""

    def start(model="m", context=2048, listing=None, tls=None, **cache):
        started = stack.enter_context(ScriptedReplica(tls=tls))
        started.default = PACED
        started.pages["/metrics"] = metrics(**cache)
        started.pages["/v1/models"] = listing or (200, {"data": [{"id": model, "max_model_len": context}]})
        return started

    with ExitStack() as stack:
        yield start


def doctor(*args):
    """The exit status, and what was not in order, by check."""
    result = CliRunner().invoke(main, ["doctor", "--json", *[getattr(arg, "url", arg) for arg in args]])
    problems = [row for row in json.loads(result.stdout)["findings"] if row["level"] != "ok"]
    assert all(row["change"] for row in problems)
    return result.exit_code, {row["check"]: row["found"] for row in problems}


def test_a_healthy_fleet_passes_and_gets_no_long_prompt(replica):
    first, second = replica(), replica()
    assert doctor(first, "--backend", second, "--api-key", "k") == (0, {})
    assert [request.headers["authorization"] for request in first.received] == ["Bearer k"]


def test_an_unreachable_replica_does_not_hide_the_others(replica):
    code, problems = doctor(f"127.0.0.1:{free_port()}", replica(prefix_caching=False))
    assert (code, set(problems)) == (1, {"reachable", "prefix caching"})


@pytest.mark.parametrize(
    ("settings", "code", "check"),
    [
        ({"listing": (401, {"error": "Unauthorized"})}, 1, "authorised"),
        ({"listing": (200, b"<html>")}, 1, "models"),
        ({"listing": (200, {"data": [{"id": name, "max_model_len": 2048} for name in "mn"]})}, 0, "same model"),
        ({"context": 4096}, 1, "same context"),
        ({"tokens": 1024}, 1, "cache"),
        ({"context": None}, 0, "context"),
        ({"dtype": "fp8"}, 0, "same cache dtype"),
        ({"prefix_caching": False}, 0, "prefix caching"),
    ],
)
def test_each_fault_is_the_only_finding(replica, settings, code, check):
    found_code, problems = doctor(replica(), replica(**settings))
    assert (found_code, list(problems)) == (code, [check])


def test_missing_metrics_fail_only_a_strict_check(replica):
    silent = replica()
    del silent.pages["/metrics"]
    assert doctor(silent)[0] == 0
    code, problems = doctor(silent, "--strict")
    assert (code, list(problems)) == (1, ["metrics"])


@pytest.mark.parametrize(
    ("script", "words"),
    [
        (stream(lambda: time.sleep(0.1), token("a") * 48 + DONE), "buffered"),
        (stream(ROLE, error_event(503, "overloaded"), DONE), "overloaded"),
        (stream(then=hang), "not finished in 2 s"),
        (status(200, {"choices": []}), "not a stream"),
        (status(500), "status 500"),
    ],
)
def test_a_bad_stream_fails(replica, script, words):
    broken = replica()
    broken.default = script
    code, problems = doctor(broken, "--timeout", "2s")
    assert code == 1
    assert words in problems["streaming"]


def test_a_model_without_a_chat_template_is_asked_for_a_completion(replica):
    base = replica()
    base.next(status(400))
    assert doctor(base) == (0, {})
    assert base.received[1].path == "/v1/completions"


def test_the_full_context_prompt_fills_the_context(replica):
    limited = replica()
    limited.default = lambda turn: (status(413) if len(turn.request_seen.body) > 1000 else PACED)(turn)
    code, problems = doctor(limited, "--full-context")
    assert (code, list(problems)) == (1, ["full context"])
    sent = limited.received[-1].json
    assert len(sent["prompt"]) + sent["max_tokens"] == 2048


def test_a_gateways_file_gives_the_replicas_their_keys_and_authority(replica, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    secure = replica(tls=context)
    entry = {"url": f"dns+https://localhost:{secure.port}", "api_key": "k", "ca_file": str(tmp_path / "ca.pem")}
    (tmp_path / "weir.yaml").write_text(json.dumps({"backends": [entry]}))
    assert doctor("--config", str(tmp_path / "weir.yaml")) == (0, {})
    assert "certificate" in doctor(secure)[1]["reachable"]


@pytest.fixture
def configured(tmp_path):
    def check(*flags, **config):
        (tmp_path / "weir.yaml").write_text(json.dumps(config))
        return doctor("--config", str(tmp_path / "weir.yaml"), *flags)

    return check


def test_replicas_are_compared_within_a_model_and_a_pool(replica, configured):
    short, long, other = replica(), replica(context=4096), replica("other", context=4096, dtype="fp8")
    assert doctor(short, other, "--strict") == (0, {})
    assert list(doctor(short, other, long)[1]) == ["same context"]
    assert configured(pools={"a": {"backends": short.url}, "b": {"backends": long.url}}) == (0, {})
    assert list(configured(pools={"a": {"backends": [short.url, long.url]}})[1]) == ["same context"]


def test_a_misspelt_name_fails_with_a_suggestion(replica, configured):
    code, problems = configured(backends=replica("llama").url, models={"lama": {"slo": "ttft=1s"}})
    assert (code, problems) == (1, {"names": "models.lama: no replica serves 'lama'; did you mean llama?"})


def test_a_provider_gets_its_own_key_and_nothing_to_pay_for_unless_asked(replica, configured):
    own, provider = replica(), replica("theirs")
    del provider.pages["/metrics"]
    pool = {"backends": [{"url": f"{provider.url}/v1"}], "external": True, "model": "theirs"}
    config = {"backends": own.url, "backend_api_key": "ours", "models": {"m": {"overflow": "p"}}, "pools": {"p": pool}}
    assert (configured("--full-context", **config), provider.received) == ((0, {}), [])
    assert configured("--paid", "--full-context", **config) == (0, {})
    (sent,) = provider.received
    assert (sent.json.keys(), sent.headers["authorization"]) == ({"model", "messages", "max_tokens", "stream"}, None)
    pool["model"] = "their"
    assert configured(**config) == (0, {"models": "does not list their; did you mean theirs?"})
    provider.pages["/v1/models"] = 401, {}
    assert configured(**config)[0] == 1


def test_a_provider_is_asked_below_its_own_base_path(replica, configured):
    own, provider = replica(), replica()
    provider.pages["/v1beta/openai/models"] = provider.pages.pop("/v1/models")
    pool = {"backends": [{"url": f"{provider.url}/v1beta/openai/"}], "external": True}
    assert configured("--paid", backends=own.url, models={"m": {"overflow": "p"}}, pools={"p": pool}) == (0, {})
    assert [request.path for request in provider.received] == ["/v1beta/openai/chat/completions"]


def test_a_models_name_cannot_steer_the_terminal(replica):
    result = CliRunner().invoke(main, ["doctor", replica(model="a\x1b[2Jb").url, "--model", "m"], color=True)
    assert "serves a [2Jb, not m" in result.stdout
    assert "--served-model-name m" in result.stdout
