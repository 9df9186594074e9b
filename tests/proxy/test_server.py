"""uvicorn as the server: inference and admin routes on one connection, signals, and TLS."""

import json
import re
import signal
import socket
import ssl
from http.client import parse_headers
from threading import Event

import httpx
import pytest
import trustme
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

from gateway.core.errors import InputError
from gateway.serve import command
from tests.processes import WEIR, Process, gateway, run_weir, wait_for
from tests.proxy.rig import CHAT, STREAM, raw, read_response, read_until
from tests.proxy.test_clients import flood
from tests.scripted import DONE, FINISH, ScriptedReplica, hang, stream, token

HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"
ADMIN = b"authorization: Bearer admin-key\r\n"


def answers(connection, count):
    with connection.makefile("rb") as file:
        for _ in range(count):
            status = int(file.readline().split()[1])
            yield status, json.loads(file.read(int(parse_headers(file)["content-length"])))


def test_one_connection_mixes_inference_and_admin_routes_in_order(start):
    rig = start(admin_key="admin-key")
    chunked = b"POST /admin/replicas/drain HTTP/1.1\r\n%btransfer-encoding: chunked\r\n\r\n" % ADMIN
    chunked += b'7\r\n{"url":\r\n15\r\n"http://127.0.0.1:1"}\r\n0\r\n\r\n'
    unread = raw(b"x" * 200_000, "/health")  # past the size at which uvicorn pauses reading
    requests = [HEALTH, raw(), chunked, unread, raw(), HEALTH.replace(b"health", b"nothing"), raw(b"[]"), HEALTH]
    expected = [200, 200, 404, 405, 200, 404, 400, 200]
    with rig.connect(b"".join(requests)) as connection:
        found = list(answers(connection, len(requests)))
        assert [status for status, _ in found] == expected
        assert "choices" in found[1][1] and "127.0.0.1:1" in found[2][1]["detail"]
        for request, status in zip(requests, expected, strict=True):
            connection.sendall(request)
            assert read_response(connection)[0] == status
    wait_for(lambda: not rig.server.clients and not rig.server.server_state.connections)


def test_admin_routes_keep_the_limits_and_the_connection_rules(start):
    rig = start(limits={"idle_timeout": 0.5})
    assert rig.exchange(raw(b"x" * (1 << 20) + b"x", "/admin/reload"))[0] == 413
    with rig.connect(raw(b"{}", "/health", b"expect: 100-continue\r\n")[:-2]) as connection:
        assert read_until(connection, b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"{}")
        assert read_until(connection, b"}").startswith(b"HTTP/1.1 405")
        assert connection.recv(1) == b""  # idle
    for last in (HEALTH.replace(b"1.1", b"1.0"), HEALTH.replace(b"host: x", b"connection: close")):
        with rig.connect(last + raw()) as connection:
            assert b"connection: close" in read_until(connection, b"alive")
            assert connection.recv(1) == b""
    assert rig.received == []


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
def test_second_signal_stops_at_once(second):
    with ScriptedReplica() as replica, gateway("--grace-period", "10m", backends=[replica.url]) as process:
        replica.next(stream(token("a"), then=hang))
        with process.http.stream("POST", CHAT, json=STREAM) as response:
            process.signal(signal.SIGINT)
            wait_for(lambda: process.http.get("/ready").status_code == 503)
            process.signal(second)
            assert b'"reason":"draining"' in response.read()
        assert process.popen.wait(60) == 0 and "Traceback" not in process.output()


def test_port_in_use_is_one_clear_error():
    with ScriptedReplica() as replica, socket.create_server(("127.0.0.1", 0)) as taken:
        result = run_weir("serve", "--backend", replica.url, "--port", taken.getsockname()[1])
    assert result.returncode == 2 and result.stderr.lower().count("address already in use") == 1
    assert "change --host or --port" in result.stderr


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture
def tls(authority, tmp_path):
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(tmp_path / "key.pem")
    return {"tls_cert": str(tmp_path / "cert.pem"), "tls_key": str(tmp_path / "key.pem")}


@pytest.fixture
def trust(authority):
    return ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())


def connect(rig, trust, data):
    connection = trust.wrap_socket(rig.connect(), server_hostname="127.0.0.1")
    connection.sendall(data)
    return connection


def test_https_is_printed_and_streams_token_by_token(tls, trust):
    go, flags = Event(), ["--tls-cert", tls["tls_cert"], "--tls-key", tls["tls_key"], "--port", 0]
    with ScriptedReplica() as replica, Process([*WEIR, "serve", "--backend", replica.url, *flags]) as process:
        replica.next(stream(token("a"), token("b"), go.wait, token("c"), FINISH, DONE))
        url, port = process.wait_for(lambda: re.findall(r"listening on (https://127.0.0.1:(\d+))", process.output()))[0]
        with httpx.Client(base_url=url, verify=trust, trust_env=False, timeout=60) as http:
            process.wait_for(lambda: http.get("/ready").status_code == 200)
            with http.stream("POST", CHAT, json=STREAM) as response:
                body = b""
                for piece in response.iter_bytes():
                    if token("b") in (body := body + piece):
                        go.set()
            assert body == token("a") + token("b") + token("c") + FINISH + DONE
            with socket.create_connection(("127.0.0.1", int(port))):  # a handshake that never begins
                assert http.get("/health").status_code == 200
                process.signal(signal.SIGTERM)
                assert process.popen.wait(30) == 0
        assert "Traceback" not in process.output()


def test_tls_answers_a_client_that_keeps_sending_and_survives_plain_http(start, tls, trust):
    rig = start(**tls, limits={"max_body_bytes": 1000, "receive_timeout": 1})
    with rig.connect(raw()) as plain, pytest.raises(ConnectionError):
        read_response(plain)
    with connect(rig, trust, raw(b"x" * 4_000_000)) as connection:
        assert read_response(connection)[0] == 413
        wait_for(lambda: not rig.server.clients)
    with connect(rig, trust, HEALTH + raw() + HEALTH.replace(b"host: x", b"connection: close")) as connection:
        assert [status for status, _ in answers(connection, 3)] == [200] * 3
        assert connection.recv(1) == b""


def test_tls_client_that_leaves_or_stops_reading_frees_its_replica(start, tls, trust):
    sent = []
    rig = start(stream(token("a"), then=hang), flood(sent, 10_000), **tls, limits={"send_timeout": 0.3})
    with connect(rig, trust, raw(STREAM)) as connection:
        read_until(connection, b'"a"')
    wait_for(lambda: rig.received[0].aborted)
    with connect(rig, trust, raw(STREAM)):
        assert [rig.record(n).reason for n in (1, 2)] == ["client_left", "slow_client"]
    assert len(sent) < 2000


def test_tls_client_that_pauses_gets_everything(start, tls, trust):
    rig = start(flood([], 400), **tls)
    with connect(rig, trust, raw(STREAM)) as connection:
        wait_for(lambda: any(client.paused for client in list(rig.server.clients)))
        assert read_response(connection)[1] == token("x" * 60_000) * 400 + FINISH + DONE


def test_bad_tls_files_are_named_by_check(authority, tls, tmp_path):
    cert, key, other, locked = tls["tls_cert"], tls["tls_key"], tmp_path / "other.pem", tmp_path / "locked.pem"
    authority.issue_cert("127.0.0.1").private_key_pem.write_to_path(other)
    secret = serialization.load_pem_private_key((tmp_path / "key.pem").read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"pw")
    locked.write_bytes(secret.private_bytes(*form))

    def check(cert, key):
        flags = ["--check", "--backend", "http://127.0.0.1:1", "--tls-cert", str(cert), "--tls-key", str(key)]
        return CliRunner().invoke(command, flags, catch_exceptions=False).output

    assert "valid" in check(cert, key)
    for *files, message in [
        (cert, "", "give both"),
        ("", key, "give both"),
        (cert, tmp_path / "gone.pem", "cannot read .*gone.pem"),
        (tmp_path, key, "cannot read .*directory"),
        (cert, other, "other.pem is not the key of"),
        (cert, locked, "locked.pem has a password"),
        (key, cert, "key.pem must be a PEM certificate"),
    ]:
        with pytest.raises(InputError, match=message):
            check(*files)
