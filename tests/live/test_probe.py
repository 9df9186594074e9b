import socket
import ssl

import pytest
import trustme

from gateway.core.errors import InputError
from gateway.fleet.backend import tls_context
from loadtest.live.endpoint import Endpoint
from loadtest.live.probe import probe
from loadtest.workload.model import Arrival
from tests.live.stranger import Stranger


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_may_be_written_in_any_usual_way(suffix):
    with Stranger(context=2048) as server:
        found = probe(Endpoint((server.url + suffix,)))
    assert (found.model, found.max_model_len, found.api) == ("m", 2048, "completions")


def test_a_server_that_can_tokenize_is_not_asked_to_generate():
    with Stranger(routes=["/v1/completions", "/tokenize"], template=1) as server:
        found = probe(Endpoint((server.url,)))
    assert (found.counting.fixed, found.max_model_len, server.probes) == (1, 4096, [])


def test_a_chat_only_server_is_found_although_it_can_tokenize():
    with Stranger(routes=["/v1/chat/completions", "/tokenize"]) as server:
        assert probe(Endpoint((server.url,))).api == "chat"


@pytest.mark.parametrize(
    ("quirks", "given", "message"),
    [
        ({"models": ["a", "b"]}, {}, "serves 'a', 'b'; name one with --model"),
        ({"models": []}, {}, "lists no model"),
        ({}, {"model": "typo"}, "no request for model 'typo'.*404"),
        ({"key": "k"}, {}, "needs an --api-key"),
        ({"key": "k"}, {"api_key": "wrong"}, "refused the API key"),
        ({}, {"api_key": "a\r\nx-evil: 1"}, "printable ASCII"),
        ({"rejects": "top_z"}, {"extra_body": {"top_z": 1}}, "400: Unrecognized request argument supplied: top_z"),
    ],
)
def test_a_run_that_cannot_work_is_stopped_before_any_load(quirks, given, message):
    with Stranger(**quirks) as server, pytest.raises(InputError, match=message):
        probe(Endpoint((server.url,), **given))
    assert server.received == []


def test_a_closed_port_and_a_silent_one_are_errors():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        endpoint = Endpoint((f"127.0.0.1:{listener.getsockname()[1]}",), timeout_s=0.3)
        with pytest.raises(InputError, match="cannot reach"):
            probe(endpoint)
        listener.listen()
        with pytest.raises(InputError, match="did not answer within"):
            probe(endpoint)


def test_a_field_that_the_server_rejects_is_left_out(send):
    with Stranger(rejects="ignore_eos") as server:
        assert "rejects ignore_eos" in probe(Endpoint((server.url,))).notes[0]
        assert send(server).records[0].outcome == "ok"


def test_a_server_that_refuses_even_the_probe_is_still_measured(send):
    with Stranger(script=lambda reply: reply.json({}, 503), script_probes=True) as server:
        assert send(server).records[0].outcome == "refused"


def test_keys_and_extra_fields_reach_the_server(send):
    load = [Arrival(0.0, 20, 2), Arrival(0.0, 20, 2, service_class="batch")]
    with Stranger(key="k") as server:
        send(server, load, api_key="k", class_keys={"batch": "b"}, extra_body={"top_k": 3, "ignore_eos": None})
    assert sorted(server.keys) == ["Bearer b", "Bearer k"]
    assert all(body["top_k"] == 3 and "ignore_eos" not in body for body in server.received)


def test_https_needs_a_trusted_certificate(send, tmp_path, monkeypatch, request):
    issuer, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    issuer.issue_cert("127.0.0.1").configure_cert(context)
    issuer.cert_pem.write_to_path(tmp_path / "ca.pem")
    request.addfinalizer(tls_context.cache_clear)
    with Stranger(tls=context) as server:
        with pytest.raises(InputError, match="SSL_CERT_FILE"):
            send(server)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        tls_context.cache_clear()
        assert send(server).records[0].outcome == "ok"
