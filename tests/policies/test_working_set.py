"""Admission by working set: sessions of 30,000 tokens, three of which fill a cache of 100,000."""

from math import inf

import msgspec
import pytest

from gateway.core.peers import Report
from gateway.core.request import Usage
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo
from gateway.policies.slack.returns import Returns
from loadtest.studies.summary import cache_hit_rate, output_rate
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import simulate
from loadtest.workload.spec import WorkloadSpec
from tests.core.fleet import arrive, fleet


class Agents:
    """A turn takes a second and its prefill, and the next comes a second after it."""

    def __init__(self, replicas=1, gateways=1, **settings):
        self.gateways = [fleet(replicas, seed=seed, **settings) for seed in range(gateways)]
        self.dispatcher, self.now = self.gateways[0], 0.0
        self.due, self.open, self.turns, self.fields, self.waits, self.homes = {}, {}, {}, {}, {}, {}

    def start(self, *names, **fields):
        for name in names:
            self.due[name], self.turns[name], self.fields[name] = self.now, 0, {"tokens": 30_000, **fields}
            self.waits[name], self.homes[name] = [], []
        return self

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now = round(self.now + 0.1, 1)
            for name, (gateway, request) in list(self.open.items()):
                assert not request.placement.refusal
                if (
                    request.placement.replica
                    and self.now >= request.placement.sent + 1 + request.placement.new_tokens / 10_000
                ):
                    self.end(name, gateway, request)
            for name in [name for name, due in self.due.items() if due <= self.now and name not in self.open]:
                gateway = self.gateways[self.turns[name] % len(self.gateways)]
                fields = {"session": name, "turn": self.turns[name], "stream": False, **self.fields[name]}
                fields.setdefault("blocks", range(ord(name) << 10, (ord(name) << 10) + fields["tokens"] // 100))
                self.open[name] = gateway, arrive(gateway, self.now, **fields)
            for gateway in self.gateways:
                gateway.tick(self.now)
                if len(self.gateways) > 1 and (report := gateway.report(self.now)):
                    for other in self.gateways:
                        other.peers.hear(msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=Report), self.now)
        return self

    def end(self, name, gateway, request):
        del self.open[name]
        gateway.end(request, self.now, Usage(request.prompt_tokens, 10))
        self.turns[name] += 1
        self.waits[name].append(request.placement.queued)
        self.homes[name].append(request.placement.replica)
        if name in self.due:
            self.due[name] = self.now + 1

    @property
    def waiting(self):
        return "".join(sorted(name for name, (_, request) in self.open.items() if not request.placement.replica))


def crowded(**settings):
    return Agents(**settings).start(*"abc").run(20).start(*"de").run(5)


@pytest.mark.parametrize("slo", [Slo(), Slo(ttft=2.0, tpot=0.05)], ids=["no SLO", "SLO"])
def test_those_that_fit_go_on_and_the_rest_wait_past_their_ttft_limit(slo):
    agents = crowded(slo=slo).run(60)
    assert agents.waiting == "de"
    assert max(wait for name in "abc" for wait in agents.waits[name]) < 2
    replica = agents.dispatcher.replicas["a"]
    assert agents.dispatcher.predictor.resident_sessions(replica, agents.now) == 3


@pytest.mark.parametrize("settings", [{"session_wait": 0}, {"policy": "lmetric"}, {"replicas": 2}])
def test_nobody_waits_with(settings):
    agents = crowded(**settings).run(20)
    assert max(wait for waits in agents.waits.values() for wait in waits) == 0


def test_the_room_of_a_session_that_has_ended_goes_to_the_first_in_line():
    agents = crowded(session_wait=inf).run(700)
    del agents.due["b"]
    assert agents.run(5).waiting == "e"


@pytest.mark.parametrize(("settings", "longest"), [({}, 120), ({"session_wait": 20}, 20), ({"queue_timeout": 9}, 9)])
def test_no_turn_waits_longer_than_it_may_and_none_is_refused(settings, longest):
    agents = crowded(**settings).run(3 * longest)
    assert 0.7 * longest < max(wait for waits in agents.waits.values() for wait in waits) <= longest
    assert min(agents.turns.values()) >= 2


def test_room_is_made_by_the_smallest_resident():
    agents = Agents(session_wait=20).start("a", tokens=40_000).start("b", tokens=20_000).start("c").run(20)
    assert agents.start("d", tokens=20_000).run(22).waiting == "b"


def test_a_session_moves_to_a_replica_that_has_room():
    agents = Agents(replicas=2, session_wait=inf)
    agents.dispatcher.replicas["b"].usable = False
    agents.start(*"abc").run(20)
    agents.fields["c"]["tokens"] = 60_000
    assert len(agents.run(5).waiting) == 1
    agents.dispatcher.replicas["b"].usable = True
    assert agents.run(10).waiting == ""
    assert sorted(homes[-1] for homes in agents.homes.values()) == ["a", "a", "b"]


def test_one_off_requests_are_not_stuck_behind_sessions():
    agents = crowded()
    for number, tokens in enumerate((50, 400, 3000, 90_000)):
        assert arrive(agents.dispatcher, agents.now, tokens=tokens, session=str(number)).placement.replica


def test_a_system_prompt_that_all_share_counts_once():
    agents = Agents()
    for number, name in enumerate("abcdefgh", 1):
        agents.start(name, blocks=[*range(200), *range(1000 * number, 1000 * number + 100)]).run(10)
    assert agents.waiting == "h"


def test_the_hosts_tier_is_room():
    agents = Agents()
    agents.dispatcher.replicas["a"].host_tokens = 135_000
    assert agents.start(*"abc").run(20).start(*"de").run(20).waiting == "e"


def test_a_higher_class_takes_the_room_of_a_lower_one():
    agents = Agents(classes={"batch": ServiceClass(priority=1)})
    agents.start(*"abc", service_class="batch").run(20).start(*"de").run(15)
    assert len(agents.waiting) == 2
    assert set(agents.waiting) < set("abc")


def test_tenants_share_the_cache_by_their_shares():
    agents = Agents(shares={"gold": 2}).start(*"abc", tenant="plain").run(20).start(*"def", tenant="gold").run(30)
    assert [name in "abc" for name in agents.waiting] == [True, True, False]


def test_gateways_agree_on_who_is_resident():
    agents = crowded(gateways=2).run(60)
    assert agents.waiting == "de"
    for gateway in agents.gateways:
        assert gateway.predictor.resident_sessions(gateway.replicas["a"], agents.now) == 3


@pytest.mark.parametrize(
    ("gaps", "ttl"),
    [([2.0, 5.0, 9.0], 9.0), ([2.0, None, None], 0.0), ([60.0], 0.0), ([1.0, 2.0, 3.0, 3.0, 3.0, 200.0], 3.0)],
    ids=["soon", "mostly never", "too slowly", "mostly soon"],
)
def test_an_idle_session_is_waited_for_while_it_will_probably_return_before_the_cache_could_refill(gaps, ttl):
    returns, events = Returns(), []
    for number in range(200):
        events.append((10.0 * number, "left", number))
        if (gap := gaps[number % len(gaps)]) is not None:
            events.append((10.0 * number + gap, "back", number))
    for now, event, number in sorted(events)[:-30]:
        returns.left(str(number), 12.0, True, now) if event == "left" else returns.back(str(number), now)
    assert returns.ttl == ttl


def test_in_the_twin_agents_that_outgrow_the_cache_keep_their_hits():
    workload = WorkloadSpec(name="agent", agents=16, duration_s=450, think_cap_s=3.0).build()
    ours, theirs = (
        simulate(workload, parse_fleet(["llama-8b-h100"]), Settings(policy=policy), 0, Conditions(scrape_s=None))
        for policy in ("slack", "lmetric")
    )
    assert {record.outcome for record in ours} == {"ok"}
    assert cache_hit_rate(ours) > cache_hit_rate(theirs) + 0.2
    assert output_rate(ours, 150, 450) > 1.15 * output_rate(theirs, 150, 450)
