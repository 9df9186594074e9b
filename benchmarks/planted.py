"""Short runs of the twin with one planted cause each, and each again without it.

Loads are set from the profile's costs, never from what the diagnosis says.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import msgspec

from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.diagnosis.causes import Cause, Readings
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.profile import load_profile
from loadtest.twin.simulation import Simulation
from loadtest.workload.model import Arrival, Workload

POLICIES = ("slack", "round-robin", "slack", "least-inflight", "slack", "lmetric", "cache-aware", "queue-depth")
SLOS = {"llama-8b-h100": Slo(1.0, 0.05), "qwen-27b-h100-slow-host": Slo(4.0, 0.15)}
BLOCK = 512


@dataclass(frozen=True)
class Plot:
    fleet: list[ReplicaSpec]
    settings: Settings
    requests: list[Arrival]
    culprit: str | None = None
    stall_s: float = 0.0  # of the tester or the gateway, once in each period of four times as long
    tester_stalls: bool = False

    def run(self, seed: int) -> tuple[list[Record], Readings]:
        """The twin has no CPU to run short of, so a stall holds arrivals back and is added to their times."""
        requests = [msgspec.structs.replace(r, arrival_s=r.arrival_s + self._wait(r.arrival_s)) for r in self.requests]
        workload = Workload(requests, requests[-1].arrival_s)
        twin = Simulation(workload, self.fleet, self.settings, seed, Conditions(sample_s=0.5, speed_noise=0.02))
        records = twin.run()
        for record, request in zip(records, self.requests, strict=True) if self.stall_s else ():
            wait_ms = 1000 * self._wait(request.arrival_s)
            record.arrival_s, record.lag_ms = request.arrival_s, wait_ms if self.tester_stalls else None
            for name in ("ttft_ms", "e2e_ms", "total_ms"):
                if (value := getattr(record, name)) is not None:
                    setattr(record, name, value + wait_ms)
        usage = max(replica.kv_usage or 0.0 for sample in twin.samples for replica in sample.replicas.values())
        return records, Readings(kv_usage=usage, loop_lag_s=0.002 if self.tester_stalls else self.stall_s or 0.002)

    def _wait(self, time: float) -> float:
        return max(self.stall_s - time % (4 * self.stall_s), 0.0) if self.stall_s else 0.0


class Ground:
    """The model, the fleet's size and the policy of one run."""

    def __init__(self, seed: int) -> None:
        self.random = random = Random(f"planted {seed}")
        self.profile = load_profile(name := random.choice(list(SLOS)))
        self.replicas = random.choice((1, 2, 2, 3, 4, 6))
        self.slo, self.policy = SLOS[name], random.choice(POLICIES)
        self.seconds = random.uniform(20, 30) * (self.slo.ttft or 1) ** 0.7

    def step_s(self, sequences: float, context: float) -> float:
        costs = self.profile.costs
        each_us = costs.token_us / costs.overlap + costs.sequence_us + costs.context_ns * context / 1000
        return costs.weights_ms / 1e3 + sequences * each_us / 1e6

    def prefill_s(self, tokens: float) -> float:
        return tokens * (self.profile.costs.token_us / 1e6 + tokens * self.profile.costs.attention_ns / 2e9)

    def rate(self, prompt: int, output: int, busy: float) -> float:
        """At which the tokens alone take this share of the fleet's time."""
        decode_s = output * (self.step_s(1, prompt) - self.step_s(0, 0))
        return busy * self.replicas / (self.prefill_s(prompt) + decode_s)

    def traffic(self, rate: float, prompt: int, output: int, tenant: str | None = None) -> list[Arrival]:
        requests, time, vary = [], 0.0, self.random.uniform
        while (time := time + self.random.expovariate(rate)) < self.seconds:
            requests.append(
                Arrival(time, round(prompt * vary(0.5, 1.5)), round(output * vary(0.5, 1.5)), tenant=tenant)
            )
        return requests

    def chat(self, busy: float, tenant: str | None = None) -> list[Arrival]:
        prompt, output = self.random.randint(800, 2000), self.random.randint(80, 200)
        return self.traffic(self.rate(prompt, output, busy), prompt, output, tenant)

    def plot(self, requests: list[Arrival], **flags: float) -> Plot:
        fleet = [ReplicaSpec(self.profile).with_flags(**flags)] * self.replicas
        requests = sorted(requests, key=lambda request: request.arrival_s)
        return Plot(fleet, Settings(policy=self.policy, slo=self.slo), requests)


def prefill(ground: Ground, planted: bool) -> Plot:
    prompt, output = ground.random.randint(2000, 6000), ground.random.randint(40, 100)
    busy = ground.random.uniform(1.2, 2) if planted else 0.1
    return ground.plot(ground.traffic(ground.rate(prompt, output, busy), prompt, output))


def decode(ground: Ground, planted: bool) -> Plot:
    """Long answers to short prompts, with ample cache: too many for the TPOT limit, or for --max-num-seqs."""
    prompt, output, seats = ground.random.randint(60, 300), ground.random.randint(400, 800), 1024
    if ground.random.random() < 0.3:
        sequences = seats = ground.random.choice((32, 48, 64))
    else:
        sequences = ground.random.randint(80, 150)
        ground.slo = replace(ground.slo, tpot=round(ground.step_s(sequences, prompt + output / 2) * 1.3, 3))
    rate = ground.replicas * sequences / (output * ground.step_s(sequences, prompt + output / 2))
    rate *= ground.random.uniform(1.8, 2.5) if planted else 0.15
    return ground.plot(ground.traffic(rate, prompt, output), kv_tokens=20_000_000, max_num_seqs=seats)


def _few_at_once(ground: Ground) -> tuple[list[Arrival], int, int]:
    """Light traffic that needs about twice the places, and the tokens that they take."""
    prompt, output, places = (
        ground.random.randint(600, 2500),
        ground.random.randint(300, 600),
        ground.random.randint(5, 12),
    )
    rate = ground.random.uniform(1.6, 2.2) * ground.replicas * places / (output * ground.step_s(places, prompt))
    return ground.traffic(rate, prompt, output), places, places * (prompt + output + ground.profile.state_tokens)


def kv_cache(ground: Ground, planted: bool) -> Plot:
    requests, _, tokens = _few_at_once(ground)
    return ground.plot(requests, kv_tokens=tokens if planted else ground.profile.kv_tokens)


def gateway(ground: Ground, planted: bool) -> Plot:
    """Too low a `max_inflight`, or an event loop that stalls."""
    if ground.random.random() < 0.4:
        stall_s = ground.random.uniform(1.3, 2) * (ground.slo.ttft or 1)
        return replace(ground.plot(ground.chat(0.08)), stall_s=stall_s * planted)
    requests, places, _ = _few_at_once(ground)
    plot = ground.plot(requests)
    return replace(plot, settings=replace(plot.settings, max_inflight=places)) if planted else plot


def tester(ground: Ground, planted: bool) -> Plot:
    return replace(ground.plot(ground.chat(0.2)), stall_s=ground.random.uniform(0.2, 2) * planted, tester_stalls=True)


def lost_prefixes(ground: Ground, planted: bool) -> Plot:
    """Questions about a few long documents, which the cache cannot hold all of, or does not keep."""
    blocks, documents = ground.random.randint(8, 14), 12 * ground.replicas
    prompt, output = blocks * BLOCK + 200, ground.random.randint(30, 60)
    asked = ground.traffic(ground.rate(prompt, output, ground.random.uniform(1.4, 1.8)), prompt, output)
    requests = []
    for request in asked:  # they come into use one by one, so that a cache which keeps them is never rushed
        document = ground.random.randrange(1 + int(documents * request.arrival_s / ground.seconds))
        ids = range(document * blocks, (document + 1) * blocks)
        requests.append(msgspec.structs.replace(request, input_tokens=prompt, hash_ids=tuple(ids)))
    if not planted:
        return ground.plot(requests[::8])
    if ground.random.random() < 0.5:
        return ground.plot(requests, prefix_caching=False)
    return ground.plot(requests, kv_tokens=4 * (prompt + ground.profile.state_tokens))


def slow_replica(ground: Ground, planted: bool) -> Plot:
    ground.replicas += 1
    ground.slo = replace(ground.slo, tpot=(ground.slo.tpot or 0) * 0.6)
    plot, slow = ground.plot(ground.chat(0.2)), ground.random.randrange(ground.replicas)
    if planted:
        plot.fleet[slow] = replace(plot.fleet[slow], speed=ground.random.uniform(0.15, 0.35))
    return replace(plot, culprit=f"sim-{slow}" if planted else None)


def tenant_burst(ground: Ground, planted: bool) -> Plot:
    names = [f"team-{number}" for number in range(ground.random.randint(2, 5))]
    requests = [request for name in names for request in ground.chat(0.25 / len(names), name)]
    name, begin = ground.random.choice([*names, "newcomer"]), ground.random.uniform(0.3, 0.6) * ground.seconds
    burst = ground.chat(ground.random.uniform(1.3, 2.2), name) * planted
    requests += [request for request in burst if begin < request.arrival_s < begin + 0.3 * ground.seconds]
    return replace(ground.plot(requests), culprit=name if planted else None)


def unreachable_slo(ground: Ground, planted: bool) -> Plot:
    limit, tight = ground.random.choice(("ttft", "tpot", "e2e")), ground.random.uniform(0.4, 0.8)
    prompt, output = ground.random.randint(3000, 6000), ground.random.randint(100, 300)
    idle = {"ttft": ground.prefill_s(prompt), "tpot": ground.step_s(1, prompt)}
    idle["e2e"] = idle["ttft"] + output * idle["tpot"]
    if planted:
        ground.slo = replace(ground.slo, **{limit: round(idle[limit] * tight, 4)})
    ground.seconds *= 2
    return ground.plot(ground.traffic(ground.rate(prompt, output, 0.1), prompt, output))


PLANTS: dict[Cause, Callable[[Ground, bool], Plot]] = {
    "prefill": prefill,
    "decode": decode,
    "kv_cache": kv_cache,
    "lost_prefixes": lost_prefixes,
    "slow_replica": slow_replica,
    "tenant_burst": tenant_burst,
    "gateway": gateway,
    "tester": tester,
    "unreachable_slo": unreachable_slo,
}


def plant(seed: int, *, planted: bool = True) -> tuple[Cause, Plot]:
    """Seeds take the causes in turn."""
    cause = list(PLANTS)[seed % len(PLANTS)]
    return cause if planted else "healthy", PLANTS[cause](Ground(seed), planted)
