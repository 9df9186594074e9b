"""A simulated fleet that overflows to a stand-in provider, in virtual time."""

from functools import partial
from random import Random

import msgspec
import pytest

from gateway.core.names import ModelSpec, PoolSpec
from gateway.core.settings import Settings
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from tests.policies.test_slack_in_the_twin import CHAT, traffic

pytestmark = pytest.mark.long

POOLS = {"default": PoolSpec(), "provider": PoolSpec(external=True, apis=frozenset(["chat"]), providers=("p",))}
CAPACITY = 24  # requests a second, of one replica
SECONDS = 30


class WithProvider(Simulation):
    """The provider's TTFT is log-normal about 300 ms, and its TPOT 20 ms."""

    def __init__(self, rate, policy="slack", overflow=("provider",), seed=0):
        settings = Settings(policy=policy, slo=CHAT, pools=POOLS, models={"m": ModelSpec(overflow=overflow)})
        fleet = parse_fleet(["llama-8b-h100"])
        super().__init__(traffic(rate, SECONDS, seed), fleet, settings, seed, Conditions(model="m"))
        self._provider = Random(seed)

    def _attempt(self, call, now):
        call.request = msgspec.structs.replace(call.request, api="chat")
        super()._attempt(call, now)

    def _decided(self, call):
        if call.request.placement.replica != "p":
            super()._decided(call)
            return
        call.first = self.clock.now + 0.3 * self._provider.lognormvariate(0, 0.25)
        self.clock.at(call.first, partial(self._gateways.first_token, call))
        self.clock.at(call.first + 0.02 * call.sequence.output, partial(self._answered, call))

    def _answered(self, call, now):
        self._gateways.catch_up(now)
        self._close(call, call.record(now, "ok"))
        self._gateways.end(call, now, whole=True)


def good(records):
    return [record for record in records if not CHAT.miss(record)]


def local(records):
    return [record for record in records if record.replica != "p"]


def test_at_twice_the_capacity_nearly_all_is_good_and_the_fleet_works_at_its_peak():
    records = WithProvider(2 * CAPACITY).run()
    peak = max(len(good(WithProvider(rate * CAPACITY, overflow=()).run())) for rate in (1.2, 2))
    assert len(good(records)) >= 0.98 * len(records)
    assert len(good(local(records))) >= 0.95 * peak


@pytest.mark.parametrize("policy", ["slack", "round-robin"])
def test_at_half_the_capacity_next_to_nothing_leaves(policy):
    records = WithProvider(CAPACITY / 2, policy).run()
    assert len(local(records)) >= 0.995 * len(records)
