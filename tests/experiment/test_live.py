import json
from contextlib import ExitStack

import pytest
import redis

from tests.processes import free_port, gateway, redis_server, run_weir, wait_for

KEY = "admin-secret"
AUTH = {"authorization": f"Bearer {KEY}"}


def experiment(weir, *args):
    return run_weir("experiment", *args, "--url", weir.url, env={"WEIR_ADMIN_KEY": KEY})


def listed(weir):
    return weir.http.get("/admin/experiments", headers=AUTH).json()


def in_force(weir, policy):
    return weir.metric("weir_info", policy=policy) == 1


def counts(summary):
    return [(arm["requests"], arm["attainment"], arm["ttft_ms"]) for arm in summary["arms"]]


@pytest.mark.services
def test_from_start_to_promotion_through_two_gateways(uneven_fleet, traffic, tmp_path):
    logs = [tmp_path / "first.jsonl", tmp_path / "second.jsonl"]
    with redis_server() as store:
        flags = [*uneven_fleet, "--policy", "round-robin", "--redis", store.url, "--admin-key", KEY]
        with ExitStack() as stack:
            first, second = (stack.enter_context(gateway(*flags, "--request-log", log)) for log in logs)
            with traffic(first, second) as answers:
                assert experiment(first, "start", "round-robin,least-inflight", "--slice", "1s").returncode == 0
                wait_for(lambda: any(each["winner"] for each in listed(second)), what="a winner")
                promoted = experiment(second, "promote")
                assert "least-inflight wins by" in promoted.stdout, promoted.stderr
                wait_for(lambda: listed(first)[0]["state"] == "promoted")
                assert in_force(first, "least-inflight") and in_force(second, "least-inflight")
            assert set(answers) == {(200, True)}
            wait_for(lambda: counts(listed(first)[0]) == counts(listed(second)[0]))
            [before] = listed(first)
            measured = [weir.metric("weir_experiment_offered_requests_total") for weir in (first, second)]
            assert all(measured) and sum(measured) == sum(arm["requests"] for arm in before["arms"])
            assert first.stop() == second.stop() == 0

        with gateway(*flags) as restarted:
            assert in_force(restarted, "least-inflight")
            [after] = listed(restarted)
            assert (after["state"], after["winner"], counts(after)) == ("promoted", "least-inflight", counts(before))

    rows = [json.loads(line) for log in logs for line in log.read_text().splitlines()]
    assert len(rows) == len(answers)
    mid_slice = [row for row in rows if row["arm"] and 0.5 < row["time"] % 1 < 0.8]
    assert len({(int(row["time"]), row["arm"]) for row in mid_slice}) == len({int(row["time"]) for row in mid_slice})
    assert sum(row["policy"] == row["arm"] for row in mid_slice) > 0.9 * len(mid_slice)
    print(len(answers), "requests;", before["finding"])


@pytest.mark.services
def test_it_outlives_a_gateway_and_then_an_emptied_redis(uneven_fleet, traffic):
    port = free_port()
    flags = [*uneven_fleet, "--experiment", "lmetric,kv-cost", "--slice", "1s", "--admin-key", KEY]
    flags += ["--redis", f"redis://127.0.0.1:{port}"]
    with redis_server(port=port) as store:
        with gateway(*flags) as weir:
            with traffic(weir):
                wait_for(lambda: all(arm["requests"] for arm in listed(weir)[0]["arms"]))
            [before] = listed(weir)
        with gateway(*flags) as weir:
            [after] = listed(weir)
            assert (after["started"], counts(after)) == (before["started"], counts(before))
            store.kill()
            assert "Redis is unreachable" in experiment(weir, "stop").stderr
            with redis_server(port=port), gateway(*flags) as other:
                wait_for(lambda: [(e["state"], counts(e)) for e in listed(other)] == [("stopped", counts(before))])


@pytest.mark.services
def test_state_from_a_newer_release_is_reported_and_left_alone(uneven_fleet):
    with redis_server() as store, redis.Redis.from_url(store.url) as client:
        rows = {b"newer": b'{"v": 2, "data": []}', b"broken": b"\xff"}
        client.hset("weir:experiments", mapping=rows)
        with gateway(*uneven_fleet, "--redis", store.url, "--admin-key", KEY) as weir:
            assert listed(weir) == []
            assert weir.output().count("format version 2") == 1
        assert client.hgetall("weir:experiments") == rows


def test_the_command_explains_what_it_cannot_do(uneven_fleet):
    with gateway(*uneven_fleet, "--admin-key", KEY) as weir:
        started = experiment(weir, "start", "lmetric:name=[red]x", "lmetric:max_inflight=4", "--name", "a/b", "--json")
        assert [arm["settings"] for arm in json.loads(started.stdout)["arms"]] == [{}, {"max_inflight": 4}]
        refused = experiment(weir, "promote")
        assert refused.returncode == 2
        assert "there is no winner; wait for one, or name the arm to promote: [red]x or lmetric-b" in refused.stderr
        assert "In force: [red]x" in experiment(weir, "promote", "[red]x", "--experiment", "a/b").stdout
        assert "--admin-key" in run_weir("experiment", "status", "--url", weir.url).stderr
    assert "does not answer as a weir gateway" in run_weir("experiment", "stop", "--url", uneven_fleet[1]).stderr


def test_the_api_refuses_bad_requests_and_strangers(uneven_fleet):
    with gateway(*uneven_fleet, "--admin-key", KEY) as weir:
        for path, body, status, message in (
            ("", b"{", 400, "JSON"),
            ("", b"[" * 100_000, 400, "JSON"),
            ("", b'{"arms": ["slack", "nope"]}', 400, "arms[1].policy: unknown policy"),
            ("/latest/stop", b"", 404, "no experiment has run"),
            ("", b'{"arms": ["slack", {"policy": "lmetric"}]}', 201, "slack vs lmetric"),
            ("", b'{"arms": "slack,kv-cost"}', 409, "is running"),
            ("/latest/promote", b'{"arm": "kv-cost"}', 400, "its arms are slack and lmetric"),
        ):
            assert weir.http.post(f"/admin/experiments{path}", content=body).status_code == 401
            response = weir.http.post(f"/admin/experiments{path}", content=body, headers=AUTH)
            assert (response.status_code, message in response.text) == (status, True), response.text
        for path in ("/admin/experiments", "/admin/experiments/latest", "/admin/dashboard", "/dashboard"):
            assert [weir.http.get(path, headers=headers).status_code for headers in ({}, AUTH)] == [401, 200]


def test_without_an_admin_key_it_can_be_watched_but_not_changed(uneven_fleet, traffic):
    flags = ["--experiment", "round-robin,round-robin:max_inflight=1:max_queue=0", "--slice", "2s", "--guardrail", 0.9]
    with gateway(*uneven_fleet, *flags) as weir, traffic(weir):
        assert weir.http.post("/admin/experiments/latest/stop").status_code == 403
        [ended] = wait_for(lambda: [e for e in weir.http.get("/admin/experiments").json() if e["ended"]])
        assert ended["state"] == "guardrail"
        assert {ended["stopped_arm"], ended["current_arm"]} == {"round-robin-a", "round-robin-b"}
        assert weir.metric("weir_experiment_arm", arm=ended["current_arm"]) == weir.metric("weir_experiment_arm") == 1
