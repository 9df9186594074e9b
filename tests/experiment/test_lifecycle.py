import time
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from gateway.background import Background
from gateway.config.experiment import ExperimentSpec
from gateway.core.errors import InputError
from gateway.core.names import ModelSpec, PoolSpec
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.core.settings import Settings
from gateway.experiment import runner
from gateway.experiment.history import HISTORY, Conflict
from gateway.experiment.runner import Experiments
from gateway.live_settings import LiveSettings
from gateway.policies.loading import new_dispatcher

CONFIGURED = Settings(policy="kv-cost")
SPEC = ExperimentSpec(arms="round-robin,lmetric", slice="10s")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=1000.0, monotonic=time.monotonic)
    clock.time = lambda: clock.now
    monkeypatch.setattr(runner, "time", clock)
    return clock


class Gateway:
    def __init__(self, spec=None):
        self.dispatcher = new_dispatcher(CONFIGURED)
        self.settings = LiveSettings(self.dispatcher)
        self.experiments = Experiments(self.dispatcher, self.settings, Background())
        self.reload(CONFIGURED, spec)

    def reload(self, settings, spec):
        self.settings.configure(settings)
        self.experiments.configure(spec and spec.plan(self.settings.configured_weights))

    async def policy(self):
        await self.experiments.sync()
        assert not self.experiments.background.failures
        return self.dispatcher.settings.policy

    async def weights(self):
        await self.policy()
        return tuple(self.dispatcher.settings.models["m"].pools.values())

    async def start(self, **spec):
        return await self.experiments.start(ExperimentSpec(**spec).plan(self.settings.configured_weights))

    def serve(self, arrived, good=True):
        record = Record(arrival_s=0.0, time=arrived)
        self.experiments.tally(record, True, good)
        return record.arm


async def test_gateways_with_one_config_agree_without_redis(clock):
    first = Gateway(SPEC)
    clock.now += 37
    second, seen = Gateway(SPEC), []
    for _ in range(40):
        clock.now += 7
        seen.append(await first.policy())
        assert await second.policy() == seen[-1] == second.serve(clock.now)
    assert set(seen) == {"round-robin", "lmetric"}
    assert first.experiments.latest.status.id == second.experiments.latest.status.id


async def test_only_requests_that_arrived_during_it_count_even_if_they_end_later(clock):
    gateway = Gateway()
    experiment = await gateway.experiments.start(SPEC.plan())
    clock.now += 20
    await gateway.experiments.stop(experiment)
    assert [gateway.serve(arrived) is None for arrived in (995, 1005, 1025)] == [True, False, True]
    assert sum(tally.offered for tally in experiment.own.arms) == 1
    assert await gateway.policy() == "kv-cost"


async def test_a_promotion_outlasts_reloads_until_the_configured_routing_changes(clock):
    gateway = Gateway(SPEC)
    await gateway.experiments.promote(gateway.experiments.latest, 1)
    clock.now += 1
    gateway.reload(Settings(policy="kv-cost", max_queued_bytes=5, session_table=9), SPEC)
    assert (await gateway.policy(), gateway.dispatcher.settings.max_queued_bytes) == ("lmetric", 5)
    await gateway.experiments.stop(await gateway.experiments.start(SPEC.plan()))
    assert await gateway.policy() == "lmetric"
    for settings in (Settings(policy="cache-aware"), CONFIGURED):
        clock.now += 1
        gateway.reload(settings, SPEC)
        assert await gateway.policy() == settings.policy


async def test_the_settings_say_what_is_in_force_and_why(clock):
    gateway = Gateway()
    experiment = await gateway.experiments.start(ExperimentSpec(arms="round-robin,lmetric:max_inflight=8").plan())
    await gateway.experiments.promote(experiment, 1)
    rest = {"shedding": "goodput", "max_queue": 4096, "queue_timeout": None, "session_wait": "120s"}
    reason = f"arm lmetric of experiment {experiment.status.id} (promoted)"
    assert gateway.settings.describe() == {"policy": "lmetric", "max_inflight": 8, "reason": reason, **rest}
    await gateway.experiments.stop(experiment)
    assert gateway.settings.describe() == {"policy": "kv-cost", "max_inflight": 8192, "reason": "as configured", **rest}


async def test_the_guardrail_leaves_the_other_arm_in_force(clock):
    gateway = Gateway(SPEC.model_copy(update={"guardrail": 0.8}))
    clock.now += 5
    [failing] = {gateway.serve(clock.now, good=False) for _ in range(25)}
    for _ in range(4):
        assert {await gateway.policy(), failing} == {"round-robin", "lmetric"}
        clock.now += 10
    assert gateway.experiments.latest.status.state == "guardrail"
    await gateway.experiments.stop(gateway.experiments.latest)
    assert await gateway.policy() == "kv-cost"


async def test_the_config_stops_its_experiment_and_starts_it_anew(clock):
    gateway = Gateway(SPEC)
    for spec in (SPEC, None, SPEC):
        clock.now += 1
        gateway.reload(CONFIGURED, spec)
    assert [e.status.state for e in gateway.experiments.history.newest_first()] == ["running", "stopped"]


async def test_one_runs_at_a_time_until_its_duration_is_up(clock):
    gateway = Gateway(SPEC.model_copy(update={"duration": 100.0}))
    with pytest.raises(Conflict, match="is running"):
        await gateway.experiments.start(SPEC.plan())
    clock.now += 100
    assert (await gateway.policy(), gateway.experiments.latest.status.state) == ("kv-cost", "finished")


async def test_old_experiments_are_dropped_but_not_the_one_in_force(clock):
    gateway = Gateway()
    await gateway.experiments.promote(await gateway.experiments.start(SPEC.plan()), 0)
    for _ in range(2 * HISTORY):
        clock.now += 1
        await gateway.experiments.stop(await gateway.experiments.start(SPEC.plan()))
    assert (len(gateway.experiments.history.experiments), await gateway.policy()) == (HISTORY + 1, "round-robin")


def weighted(*weights, policy="kv-cost"):
    pools = dict(zip("abc", weights, strict=False))
    return Settings(policy=policy, models={"m": ModelSpec(pools=pools)}, pools=dict.fromkeys(pools, PoolSpec()))


async def test_a_pool_and_a_policy_stay_promoted_each_until_its_own_routing_changes(clock):
    gateway = Gateway()
    gateway.reload(weighted(72, 8, 20), None)
    for spec in ({"arms": "round-robin,lmetric"}, {"pools": "a,b", "split": "1,1"}):
        clock.now += 1
        experiment = await gateway.start(**spec)
        running = await gateway.weights()
        await gateway.experiments.promote(experiment, 1)
    assert (running, await gateway.weights(), await gateway.policy()) == ((40, 40, 20), (0, 80, 20), "lmetric")
    clock.now += 1
    await gateway.start(pools="b,c", split="3,1")
    assert await gateway.weights() == (0, 75, 25)
    await gateway.experiments.stop(gateway.experiments.latest)
    clock.now += 1
    gateway.reload(weighted(72, 8, 20, policy="cache-aware"), None)
    assert (await gateway.weights(), await gateway.policy()) == ((0, 80, 20), "cache-aware")
    for weights in (50, 50, 0), (72, 8, 20):
        clock.now += 1
        gateway.reload(weighted(*weights), None)
        assert await gateway.weights() == weights


async def test_new_weights_end_a_running_split_and_start_a_configured_one_anew(clock):
    gateway, spec = Gateway(), ExperimentSpec(pools="a,b")
    gateway.reload(weighted(90, 10), None)
    experiment = await gateway.start(pools="a,b")
    for weights, configured in ((100, 0), None), ((90, 10), spec), ((90, 10), spec), ((50, 50), spec):
        clock.now += 1
        gateway.reload(weighted(*weights), configured)
        assert (await gateway.weights(), experiment.status.state) == (weights, "stopped")
    assert [e.status.state for e in gateway.experiments.history.newest_first()] == ["running", "stopped", "stopped"]


async def test_a_request_counts_for_the_pool_that_it_drew_wherever_it_went(clock):
    gateway, drew = Gateway(), []
    gateway.reload(weighted(50, 50), None)
    for pool in "ab":
        gateway.dispatcher.add_replica(pool, ["m"]).join(pool)
    experiment = await gateway.start(pools="a,b")
    for number in range(200):
        request = Request(arrived=0.0, model="m", prompt_tokens=1, session=str(number))
        gateway.dispatcher.arrive(request, 0.0)
        request.placement.pool = "a"  # as if it had overflowed
        gateway.experiments.tally(record := Record(arrival_s=0.0, time=clock.now), True, True, request)
        drew.append(record.arm)
    assert 80 < experiment.own.arms[1].offered == drew.count("b") == 200 - drew.count("a") < 120


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"pools": "a,x"}, "no model lists both a and x"),
        ({"pools": "a,b"}, "m and n list both pools"),
        ({"pools": "a,c", "model": "n"}, "the model n does not list both"),
        ({"pools": "a,c"}, "c has no weight"),
        ({"pools": "c,d", "split": "1,1"}, "no traffic to split"),
    ],
)
def test_pools_that_cannot_be_split_are_refused(spec, message):
    with pytest.raises(InputError, match=message):
        ExperimentSpec(**spec).plan({"m": {"a": 9, "b": 1, "c": 0, "d": 0}, "n": {"a": 1, "b": 1}})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "either arms"),
        ({"pools": "a,a"}, "different pools"),
        ({"pools": "a,b", "split": "100"}, "two weights"),
        ({"pools": "a,b", "split": "100,0"}, "greater than"),
        ({"pools": "a,b", "washout": "5s"}, "not of pools"),
        ({"arms": "slack,lmetric", "split": "1,1"}, "not of policies"),
        ({"arms": "slack"}, "two arms"),
        ({"arms": "slack,lmetric,kv-cost"}, "two arms"),
        ({"arms": "slack,lmetrik"}, "did you mean lmetric"),
        ({"arms": "slack,slack:max_inflite=3"}, "did you mean max_inflight"),
        ({"arms": "slack:name=x,lmetric:name=x"}, "both arms are named"),
        ({"arms": "slack,lmetric", "slice": 0}, "from 100ms"),
        ({"arms": "slack,lmetric", "slice": "5s", "washout": "5s"}, "nothing to measure"),
        ({"arms": "slack,lmetric", "slice": "5s", "washout": "9s"}, "nothing to measure"),
        ({"arms": "slack,lmetric", "guardrail": 80}, "less than or equal to 1"),
    ],
)
def test_a_bad_description_is_refused(spec, message):
    with pytest.raises(ValidationError, match=message):
        ExperimentSpec(**spec)
