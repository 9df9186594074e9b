"""Two gateways and a real Redis."""

import json
import signal
import threading
import time
from contextlib import contextmanager

import pytest

from tests.fleet.traffic import SLOW_ANSWER, Traffic, answer_after, chat, served_by, status
from tests.processes import free_port, gateway, redis_server

pytestmark = pytest.mark.services

LONG_ANSWER = answer_after(lambda: time.sleep(0.3))  # news of a request has many report intervals to travel


@contextmanager
def two_gateways(redis_url, *flags):
    with gateway("--redis", redis_url, *flags) as first, gateway("--redis", redis_url, *flags) as second:
        yield first, second


def see(gateways, redis, peers):
    for weir in gateways:
        weir.wait_for(lambda weir=weir: (status(weir)["redis"], status(weir)["peers"]) == (redis, peers))


def test_redis_dying_freezing_and_returning_fails_no_request(a, b):
    a.default = b.default = SLOW_ANSWER
    port = free_port()
    url = f"redis://:redis-secret@127.0.0.1:{port}/2"
    with two_gateways(url, "--backend", a.url, "--backend", b.url) as pair, Traffic(*pair) as traffic:
        see(pair, "down", 0)  # they start without it
        for fault in (signal.SIGKILL, signal.SIGSTOP, signal.SIGKILL):
            with redis_server("--requirepass", "redis-secret", port=port) as redis:
                see(pair, "up", 1)
                traffic.go_on()
                redis.signal(fault)
                see(pair, "down", 0)
                traffic.go_on()
        assert not any("redis-secret" in weir.output() for weir in pair)


def test_load_is_shared_and_a_dead_gateways_expires(a, b, background):
    released = threading.Event()
    flags = ("--backend", a.url, "--backend", b.url, "--policy", "least-inflight", "--stall-timeout", "1h")
    with redis_server() as redis, two_gateways(redis.url, *flags) as (first, second):
        see((first, second), "up", 1)
        a.default = b.default = answer_after(released.wait)
        background(chat, first, stream=True)
        first.wait_for(lambda: a.received or b.received)
        idle = b if a.received else a
        a.default = b.default = SLOW_ANSWER
        second.wait_for(lambda: served_by(second, 16, stream=True) == {idle.url})

        first.kill()
        see([second], "up", 0)
        second.wait_for(lambda: served_by(second, stream=True) == {a.url, b.url})
    released.set()


def test_a_conversation_finds_its_prefix_through_either_gateway(a, b):
    flags = ("--backend", a.url, "--backend", b.url, "--policy", "cache-aware")
    a.default = b.default = LONG_ANSWER
    with redis_server() as redis, two_gateways(redis.url, *flags) as (first, second):
        see((first, second), "up", 1)
        for topic in range(8):
            messages = [{"role": "user", "content": f"topic {topic} " * 500}]
            assert served_by(first, 1, messages=messages, stream=True) == served_by(
                second, 1, messages=messages, stream=True
            )


def test_a_rate_limit_covers_both_gateways_but_not_another_fleet(a, tmp_path):
    a.default = LONG_ANSWER
    config = tmp_path / "weir.yaml"
    config.write_text(json.dumps({"backends": [a.url], "tenants": {"t": {"api_keys": "k", "requests_per_minute": 6}}}))
    with (
        redis_server() as redis,
        two_gateways(redis.url, "--config", config) as pair,
        gateway("--redis", f"{redis.url}/1", "--config", config) as other,
    ):
        see(pair, "up", 1)
        see([other], "up", 0)
        statuses = [chat(weir, key="k", stream=True).status_code for _ in range(6) for weir in pair]
        assert 6 <= statuses.count(200) <= 8  # alone, each would let all of its six in
        assert [chat(other, key="k", stream=True).status_code for _ in range(6)] == [200] * 6


def test_gateways_without_tenants_tell_each_other_where_a_response_is(a, b):
    a.default = b.default = lambda turn: turn.reply(200, {"id": "resp_1"})
    flags = ("--backend", a.url, "--backend", b.url, "--policy", "round-robin")
    with redis_server() as redis, two_gateways(redis.url, *flags) as (first, second):
        see((first, second), "up", 1)
        for _ in (a, b):
            holder = first.http.post("/v1/responses", json={"model": "m", "input": "a"}).headers["x-weir-replica"]
            second.wait_for(lambda at=holder: second.http.get("/v1/responses/resp_1").headers["x-weir-replica"] == at)
