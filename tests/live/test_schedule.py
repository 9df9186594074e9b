import os
import signal
import threading
import time
from itertools import pairwise
from math import inf

import pytest

from gateway.core.errors import InputError
from loadtest.live import schedule
from loadtest.workload.model import Arrival, Workload
from loadtest.workload.spec import WorkloadSpec
from tests.live.stranger import Stranger


def together(count):
    """No request is answered until this many are in flight."""
    barrier = threading.Barrier(count, timeout=60)

    def script(reply):
        barrier.wait()
        reply.answer()

    return script


@pytest.mark.parametrize("processes", [1, 2])
def test_an_open_loop_does_not_wait_for_answers(send, processes):
    load = [Arrival(n / 100, 20 + n, 2) for n in range(12)]
    with Stranger(script=together(12)) as server:
        records = send(server, load, processes).records
    assert [(r.arrival_s, r.input_tokens, r.outcome) for r in records] == [(n / 100, 20 + n, "ok") for n in range(12)]
    assert len({prompt[:60] for prompt in server.prompts}) == 12


@pytest.mark.parametrize("processes", [1, 2])
def test_a_closed_loop_keeps_exactly_its_clients_in_flight(send, processes):
    workload = Workload([Arrival(0.0, 20, 2)] * 12, inf, concurrency=4)
    with Stranger(script=together(4)) as server:
        result = send(server, workload, processes)
    spans = [(r.arrival_s, r.arrival_s + r.total_ms / 1000 - 1e-5) for r in result.records]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 4
    assert [record.outcome for record in result.records] == ["ok"] * 12
    assert result.window_s == pytest.approx(max(end for _, end in spans), abs=1e-3)


def test_a_closed_loop_starts_nothing_after_its_duration(send):
    with Stranger() as server:
        result = send(server, WorkloadSpec(name="20x2", concurrency=1, duration_s=0.3).build())
    assert 0 <= result.records[-1].arrival_s < result.window_s <= 0.3


def test_a_turn_is_due_a_think_time_after_the_answer_before_it(send):
    workload = WorkloadSpec(name="64x4", rate=100, limit=3, turns=3, think_s=0.1).build()
    with Stranger() as server:
        records = send(server, workload).records
    assert [record.input_tokens for record in records] == [64, 132, 200]
    for before, after in pairwise(records):
        assert after.arrival_s >= before.arrival_s + before.total_ms / 1000 + 0.1 - 1e-3
    assert server.prompts[1].startswith(server.prompts[0])


def test_a_late_tester_hides_nothing_and_says_so(send, monkeypatch):
    write = schedule.payload
    monkeypatch.setattr(schedule, "AHEAD_REQUESTS", 1)
    monkeypatch.setattr(schedule, "payload", lambda *args: time.sleep(0.1) or write(*args))
    with Stranger() as server:
        result = send(server, Workload([Arrival(0.0, 20, 2)] * 4, 0.01))
    assert result.records[-1].ttft_ms >= result.records[-1].lag_ms >= 300
    assert result.health.bottleneck
    assert result.window_s >= 0.3
    assert "--processes" in result.health.warnings()[0]


@pytest.mark.parametrize("processes", [1, 2])
def test_ctrl_c_keeps_what_was_measured(send, processes):
    def script(reply):
        if reply.body["max_tokens"] == 2:
            reply.answer()
            return
        os.kill(os.getpid(), signal.SIGINT)
        reply.hang()

    load = [Arrival(0.0, 20, 2), Arrival(0.0, 20, 9, follows=0), Arrival(3000.0, 20, 2)]
    with Stranger(script=script) as server:
        result = send(server, Workload(load, 3600.0), processes)
    assert [record.outcome for record in result.records] == ["ok", "cancelled"]
    assert result.interrupted
    assert result.window_s < 3000


def test_a_run_is_spread_over_several_urls(send):
    with Stranger() as one, Stranger() as other:
        send(one, [Arrival(0.0, 20, 2)] * 6, urls=(one.url, other.url))
    assert (len(one.received), len(other.received)) == (3, 3)


def test_rows_beyond_the_context_are_not_sent(send):
    with Stranger(context=100) as server:
        records = send(server, [Arrival(0.0, 98, 2), Arrival(0.0, 99, 2)]).records
        with pytest.raises(InputError, match="no request fits the model's context of 100"):
            send(server, [Arrival(0.0, 99, 2)])
    assert [record.input_tokens for record in records] == [98]
    assert len(server.received) == 1
