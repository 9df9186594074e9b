"""Reloading, the admin API, keys and shutdown, through a real gateway."""

import json
import signal
import socket
import threading

import pytest

from tests.fleet.traffic import (
    ADMIN,
    SLOW_ANSWER,
    TAKE_TURNS,
    Traffic,
    answer_after,
    chat,
    is_whole,
    replicas,
    served_by,
    status,
)
from tests.processes import gateway, run_weir
from tests.scripted import ROLE, hang, stream, token


def mount(folder, **settings):
    """Replace weir.yaml as Kubernetes does in a ConfigMap volume: by swapping a link to its folder."""
    version = folder / f"version-{len(list(folder.iterdir()))}"
    version.mkdir()
    (version / "weir.yaml").write_text(json.dumps({"admin_key": "admin-secret", **settings}))
    (folder / "next").symlink_to(version)
    (folder / "next").replace(folder / "data")
    return folder / "data/weir.yaml"


def test_reloading_under_load_fails_no_request(a, b, tmp_path, background):
    a.default = b.default = SLOW_ANSWER
    released = threading.Event()
    a.next(answer_after(released.wait))
    with gateway("--config", mount(tmp_path, backends=[a.url], api_keys=["k"], stall_timeout="1h")) as weir:
        long_stream = background(chat, weir, key="k", stream=True)
        weir.wait_for(lambda: a.received)
        with Traffic(weir, key="k") as traffic:
            settings = {"backends": [b.url], "tenants": {"t": {"api_keys": ["k"]}}, "stall_timeout": "1h"}
            mount(tmp_path, **settings, policy="lmetric", port=1)
            weir.wait_for(lambda: traffic.go_on() == {b.url})
            assert (status(weir)["policy"], status(weir)["config"]["needs_restart"]) == ("lmetric", [])

            for policy in ["slack", "kv-cost", "round-robin"] * 2:
                mount(tmp_path, **settings, policy=policy, host="::1")
                assert weir.http.post("/admin/reload", headers=ADMIN).json()["policy"] == policy
                traffic.go_on(8)
            assert status(weir)["config"]["needs_restart"] == ["host"]

            mount(tmp_path, **settings, policy="fastest")
            weir.signal(signal.SIGHUP)
            assert "policy: unknown policy" in weir.wait_for(lambda: status(weir)["config"]["error"])
            for bad in ({**settings, "request_log": str(tmp_path)}, {"backends": [a.url]}):
                mount(tmp_path, **bad)
                assert weir.http.post("/admin/reload", headers=ADMIN).status_code == 400
            assert (status(weir)["policy"], traffic.go_on()) == ("round-robin", {b.url})

        assert replicas(weir)[a.url]["state"] == "draining"
        released.set()
        assert is_whole(long_stream.result())
        weir.wait_for(lambda: set(replicas(weir)) == {b.url})


def test_replicas_are_added_drained_and_removed_with_the_admin_key(a, b):
    with gateway("--admin-key", "admin-secret", *TAKE_TURNS, backends=[a.url]) as weir:

        def post(action, url, headers=ADMIN):
            return weir.http.post(f"/admin/replicas{action}", content=json.dumps({"url": url}), headers=headers)

        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert post("", b.url, headers).status_code == 401
            assert weir.http.get("/admin/status", headers=headers).status_code == 401
        assert "url" in post("", ["no", "text"]).json()["detail"]
        assert [post("", "ftp://b").status_code, post("/drain", b.url).status_code] == [400, 404]
        assert "drain it" in post("/remove", a.url).json()["detail"]

        post("", b.url + "/v1").raise_for_status()
        weir.wait_for(lambda: served_by(weir) == {a.url, b.url})
        post("/drain", a.url).raise_for_status()
        weir.http.post("/admin/reload", headers=ADMIN).raise_for_status()
        assert served_by(weir) == {b.url}
        post("/resume", a.url).raise_for_status()
        post("/remove", b.url).raise_for_status()
        assert (served_by(weir), set(replicas(weir))) == ({a.url}, {a.url})


def test_tenants_keys_and_limits(a, tmp_path):
    a.models.append("large")
    tenants = {
        "acme": {"api_keys": "${ACME}", "models": ["m"], "requests_per_minute": 2, "cache_salt": "salt-secret"},
        "bulk": {"api_keys": "bulk-secret", "tokens_per_minute": 25},
    }
    config = mount(tmp_path, backends=[a.url], tenants=tenants, request_log=str(tmp_path / "log"), log_level="debug")
    with gateway("--config", config, env={"ACME": "acme-secret", "WEIR_BACKEND_API_KEY": "replica-secret"}) as weir:
        assert [chat(weir, key=key).status_code for key in (None, "wrong-secret", "admin-secret")] == [401] * 3
        assert chat(weir, "large", key="acme-secret").status_code == 403
        listed = weir.http.get("/v1/models", headers={"x-api-key": "acme-secret"}).json()["data"]
        assert [card["id"] for card in listed] == ["m"]

        responses = [chat(weir, key="acme-secret") for _ in range(3)]
        assert [response.status_code for response in responses] == [200, 200, 429]
        assert 1 <= int(responses[-1].headers["retry-after"]) <= 45
        assert a.received[0].headers["authorization"] == "Bearer replica-secret"
        assert a.received[0].json["cache_salt"].isalnum()

        statuses = [chat(weir, key="bulk-secret").status_code for _ in range(5)]  # each uses 10 tokens
        assert (statuses[0], statuses[-1]) == (200, 429)
        assert "cache_salt" not in a.received[-1].json

        shown = weir.http.get("/metrics").text + json.dumps(status(weir))
        assert weir.stop() == 0
        shown += weir.output() + (tmp_path / "log").read_text()
        assert '"tenant":"acme"' in shown
        assert "-secret" not in shown
        assert "private question" not in shown


def test_sigterm_refuses_new_work_and_lets_streams_finish(a, background):
    released = threading.Event()
    a.next(answer_after(released.wait))
    with gateway("--grace-period", "1h", "--stall-timeout", "1h", backends=[a.url]) as weir:
        streaming = background(chat, weir, stream=True)
        weir.wait_for(lambda: a.received)
        weir.signal(signal.SIGTERM)
        weir.wait_for(lambda: weir.http.get("/ready").status_code == 503)
        refused = chat(weir)
        assert (refused.status_code, weir.http.get("/health").status_code) == (503, 200)
        assert "retry-after" in refused.headers
        released.set()
        assert is_whole(streaming.result())
        assert weir.popen.wait(60) == 0


def test_with_linger_an_open_connection_is_served_once_more_and_closed(a, background, tmp_path):
    released = threading.Event()
    a.next(answer_after(released.wait))
    (tmp_path / "weir.yaml").write_text("{linger: 200ms, grace_period: 1h, stall_timeout: 1h}")
    with gateway("--config", tmp_path / "weir.yaml", backends=[a.url]) as weir:
        streaming = background(chat, weir, stream=True)
        weir.wait_for(lambda: a.received)
        weir.signal(signal.SIGTERM)
        weir.wait_for(lambda: weir.http.get("/ready").status_code == 503)
        late = chat(weir)
        assert (late.status_code, late.headers["connection"]) == (200, "close")
        released.set()
        assert is_whole(streaming.result())
        assert weir.popen.wait(60) == 0


@pytest.mark.parametrize(("grace", "signals"), [("0.2s", 1), ("1h", 2)])
def test_a_stream_that_outlasts_the_shutdown_ends_with_an_error(a, background, grace, signals):
    a.next(stream(ROLE, token("one"), then=hang))
    with gateway("--grace-period", grace, backends=[a.url]) as weir:
        streaming = background(chat, weir, stream=True)
        weir.wait_for(lambda: a.received)
        for _ in range(signals):
            weir.signal(signal.SIGTERM)
            weir.wait_for(lambda: "draining" in weir.output())
        assert "shutting down" in streaming.result().text
        assert weir.popen.wait(60) == 0
        assert "Traceback" not in weir.output()


def test_mistakes_at_start_are_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for flags, message in [
            (["--check"], "give --backend"),
            (["--check", "--backend", "a", "--api-key", ""], "--api-key: the key is empty"),
            (["--backend", f"127.0.0.1:{port}", "--port", port], "change --host or --port"),
        ]:
            result = run_weir("serve", *flags)
            assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)
