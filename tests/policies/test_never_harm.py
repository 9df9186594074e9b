"""Traffic that `least-inflight` serves well, and that a policy which predicts could get wrong."""

import asyncio
from itertools import cycle
from random import Random

import httpx
import pytest
from msgspec.structs import replace

from benchmarks.harm import measure, outcome, scene
from gateway.core.dispatcher import Dispatcher
from gateway.core.slo import Slo
from loadtest.twin import replica
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.workload.model import Arrival, Workload
from tests.core.fleet import timeline_of
from tests.policies.twin import CHAT, attainment, run, served, simulation, together, traffic
from tests.processes import PATIENCE, gateway, sim


def each(workload, change):
    return Workload([replace(request, **change(request)) for request in workload.requests], workload.duration_s)


def assert_unharmed(workload, *args, slo=CHAT, **settings):
    ours, theirs = (run(workload, *args, slo=slo, policy=name, **settings) for name in ("slack", "least-inflight"))
    assert served(ours)
    assert attainment(ours, slo) >= attainment(theirs, slo) - 0.01
    return ours


def test_a_burst_of_whole_responses_at_a_cold_replica_is_all_good():
    assert attainment(run(Workload([Arrival(0.0, 1500, 350, stream=False)] * 120, 1))) == 1


async def test_that_burst_over_sockets_is_neither_refused_nor_held_as_late():
    with sim() as engine, gateway("--slo", str(CHAT), backends=engine.urls) as weir:
        body = {"model": weir.http.get("/v1/models").json()["data"][0]["id"], "max_tokens": 350, "ignore_eos": True}
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=weir.url, timeout=PATIENCE, limits=limits, trust_env=False) as http:
            posts = [http.post("/v1/completions", json=body | {"prompt": [n + 1] * 1500}) for n in range(120)]
            answers = await asyncio.gather(*posts)
    assert [answer.status_code for answer in answers] == [200] * 120
    assert {answer.json()["usage"]["completion_tokens"] for answer in answers} == {350}
    assert max(float(answer.headers["x-weir-queue-ms"]) for answer in answers) < 10_000  # of the 18 s that each has


def test_long_whole_prompts_at_light_load_are_all_good():
    workload = each(traffic(0.2, 200), lambda _: {"input_tokens": 30_000, "output_tokens": 350, "stream": False})
    assert attainment(run(workload)) == 1


@pytest.mark.parametrize("slo", [Slo(ttft=1.0), Slo(tpot=0.05)], ids=str)
def test_whole_responses_are_served_under_a_limit_that_cannot_judge_them(slo):
    assert attainment(assert_unharmed(traffic(12, 15, stream=False), slo=slo), slo) == 1


@pytest.mark.parametrize("retries", [0, 2])
def test_one_prompt_in_a_hundred_of_50000_tokens_is_served_late(retries):
    requests = [replace(r, input_tokens=50_000) if n % 100 == 50 else r for n, r in enumerate(traffic(5, 70).requests)]
    records = assert_unharmed(Workload(requests, 70, retries=retries))
    assert {record.client_attempts or 1 for record in records} == {1}
    assert [CHAT.miss(record) for record in records if record.input_tokens == 50_000] == ["ttft"] * 4


@pytest.mark.parametrize("rate", [1, 8])
@pytest.mark.parametrize("start", [False, True], ids=["midway", "from the start"])
def test_a_stream_that_decodes_in_silence_holds_up_no_other(start, rate, monkeypatch):
    if start:
        told = Dispatcher.first_token
        monkeypatch.setattr(replica, "_output_until_silent", lambda *_: None)
        monkeypatch.setattr(Dispatcher, "first_token", lambda d, r, now: told(d, r, now) if r.progress.events else [])
    silent = Workload([Arrival(5.0 * n, 1000, 801, silent_tokens=780) for n in range(4)], 20)
    others = [record for record in run(together(silent, traffic(rate, 20))) if record.output_tokens != 801]
    assert served(others) and attainment(others) == 1
    assert max(record.queue_ms for record in others) < 500


def test_prompts_of_very_different_bytes_per_token_are_all_served():
    sizes = cycle([4.0, 3.0, 1.4])
    workload = each(traffic(2, 60), lambda r: {"bytes_per_token": next(sizes), "input_tokens": 3 * r.input_tokens})
    assert_unharmed(workload)


@pytest.mark.parametrize("fleet", ["llama-8b-h100", "llama-8b-h100:2"])
def test_long_requests_that_bypass_the_gateway_cost_no_more_than_under_least_inflight(fleet):
    bypass = Workload([Arrival(2.0 + 4 * n, 20_000, 300) for n in range(10)], 40)
    assert_unharmed(traffic(6, 40), fleet, Conditions(bypass=bypass))


@pytest.mark.parametrize("budget", [512, 2048, 8192, 16_384])
def test_an_engines_token_budget_is_learned(budget):
    draw = Random(0)
    long = Workload([Arrival(10.0 + 4 * n, int(draw.uniform(3, 4) * budget), 2) for n in range(6)], 32)
    streams = Workload([Arrival(n / 4, 100, 200) for n in range(128)], 32)
    fleet = [spec.with_flags(max_num_batched_tokens=budget) for spec in parse_fleet(["llama-8b-h100"])]
    twin = simulation(together(streams, long), fleet, slo=Slo(ttft=10.0, tpot=1.0))
    twin.run()
    assert timeline_of(twin.dispatchers[0], "sim-0").budget.tokens == pytest.approx(budget, rel=0.25)


@pytest.mark.parametrize("seed", [20069, 20125, 20162])
def test_a_burst_at_a_fleet_far_under_its_capacity_is_all_served(seed):
    assert outcome(scene(seed), "slack")[1] == 0


@pytest.mark.parametrize("seed", [2, 28, 47, 52, 116, 122, 126, 136, 144, 175, 190, 202])
def test_a_part_of_the_sweep(seed):
    """A dozen of those that take least time to simulate."""
    harm = measure(seed)
    assert not harm.harmed, harm
