"""Whether `slack` is ever worse than `least-inflight`, over seeded simulated cases: python -m benchmarks.harm

It exits with 1 if a case is more than a point behind, or refuses over 0.1% where `least-inflight` attains 90%.
"""

from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from math import log
from random import Random
from statistics import mean
from typing import NamedTuple

import click
from msgspec.structs import replace

from gateway.core.settings import Settings
from gateway.core.slo import LIMITS, Slo
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.profile import Profile, load_profile
from loadtest.twin.simulation import simulate
from loadtest.workload.model import Arrival, Workload

MOST_BEHIND, MOST_REFUSED, HEALTHY = 0.01, 0.001, 0.9
FEWEST, MOST, SECONDS = 600, 2400, 12  # a case lasts this long, within those counts of requests
SLOW = 0.5  # requests a second, below which half as many will do
LONGEST_PROMPT = 100_000
SUBSETS = [[name for bit, name in enumerate(LIMITS) if number >> bit & 1] for number in range(1, 8)]
SHAPES = ("poisson", "poisson", "bursty", "waves")
TRAFFIC = ("plain", "plain", "plain", "giants", "scripts", "silent", "bypassed")


@dataclass(frozen=True)
class Scene:
    label: str
    workload: Workload
    fleet: list[ReplicaSpec]
    slo: Slo
    conditions: Conditions
    warm_s: float  # requests before this time are not counted


class Harm(NamedTuple):
    label: str
    ours: float
    theirs: float
    refused: float

    @property
    def harmed(self) -> bool:
        return self.ours < self.theirs - MOST_BEHIND or (self.theirs >= HEALTHY and self.refused > MOST_REFUSED)


def scene(seed: int) -> Scene:
    """The seed's remainders go through the SLO's subsets, streaming, cold starts and overload. The rest is drawn."""
    draw = Random(f"harm {seed}")
    limits, whole, warm = SUBSETS[seed % 7], (0.0, 1.0, 0.5)[seed // 3 % 3], seed % 2
    load = draw.uniform(1.0, 3.0) if seed % 3 == 0 else draw.uniform(0.1, 0.9)
    replicas, shape, traffic = draw.choice((1, 1, 2, 4, 8, 16)), draw.choice(SHAPES), draw.choice(TRAFFIC)
    name, speed = draw.choice([("llama-8b-h100", speed) for speed in (0.3, 1, 1, 3)] + [("qwen-27b-h100-slow-host", 1)])
    profile = replace(load_profile(name), max_num_batched_tokens=draw.choice((1024, 2048, 8192, 8192, 16384)))
    prompt, spread = round(10 ** draw.uniform(2, 5)), draw.choice((0.0, 0.5, 1.0))
    answer, variety = round(10 ** draw.uniform(1.2, 2.8)), draw.choice((0.0, 0.7))

    def request() -> Arrival:
        giant = traffic == "giants" and draw.random() < 0.01
        tokens = 50_000 if giant else min(max(draw.lognormvariate(log(prompt), spread), 20), LONGEST_PROMPT)
        made = int(min(draw.lognormvariate(log(answer), variety), 2000)) + 2
        size = draw.choice((4.0, 3.0, 1.4)) if traffic == "scripts" else 4.0
        silent = made // 2 if traffic == "silent" and draw.random() < 0.5 else 0
        return Arrival(
            0.0, int(tokens), made, stream=draw.random() >= whole, bytes_per_token=size, silent_tokens=silent
        )

    # Limits lie between barely and easily met by an idle replica, and a load of 1 is all that the fleet can compute.
    first = (_prefill_s(profile, prompt) + 0.1) / speed
    step = profile.costs.step_s(0, 1, prompt, 0.0) / speed
    ttft, tpot = first * draw.uniform(2, 12), step * draw.uniform(2, 8)
    given = {"ttft": ttft, "tpot": tpot, "e2e": ttft + tpot * answer}
    slo = Slo(**{limit: round(given[limit], 3) for limit in limits})
    rate = load * replicas * speed / mean(_work_s(profile, request(), tpot * speed) for _ in range(300))
    count = int(min(max(rate * SECONDS, FEWEST if rate > SLOW else FEWEST / 2), MOST)) * (2 + warm) // 2
    times = _times(draw, shape, rate, count, replicas)
    requests = [replace(request(), arrival_s=time) for time in times]
    bypass = None
    if traffic == "bypassed":  # a tenth of the work, in requests three times as long
        rows = [replace(row, input_tokens=min(3 * row.input_tokens, LONGEST_PROMPT)) for row in requests[::30]]
        bypass = Workload([replace(row, arrival_s=row.arrival_s + 0.05) for row in rows], times[-1])
    label = (
        f"{seed}: {name}:{replicas}@{speed}, budget {profile.max_num_batched_tokens}, {prompt}±{spread} in, "
        f"{answer}±{variety} out, {whole:.0%} whole, {shape}, {traffic}, load {load:.2f} ({rate:.3g}/s), "
        f"{'warm' if warm else 'cold'}, {slo}"
    )
    fleet = [ReplicaSpec(profile, speed)] * replicas
    return Scene(label, Workload(requests, times[-1]), fleet, slo, Conditions(bypass=bypass), times[count // 3] * warm)


def _prefill_s(profile: Profile, tokens: int) -> float:
    return profile.costs.token_us * 1e-6 * tokens + profile.costs.attention_ns * 1e-9 * tokens**2 / 2


def _work_s(profile: Profile, request: Arrival, tpot: float) -> float:
    """A replica's time for it, in batches as large as the TPOT limit, the cache and the engine allow."""
    costs, context = profile.costs, request.input_tokens + request.output_tokens // 2
    batch = min(profile.kv_tokens // (context + profile.state_tokens), profile.max_num_seqs, 128)
    work = (
        _prefill_s(profile, request.input_tokens)
        + request.output_tokens * costs.step_s(0, batch, batch * context, 0) / batch
    )
    shared = request.output_tokens * costs.weights_ms * 1e-3 / batch
    return max(work, (work - shared) / (1 - costs.weights_ms * 1e-3 / tpot))


def _times(draw: Random, shape: str, rate: float, count: int, replicas: int) -> list[float]:
    """Bursty gaps have three times Poisson's spread. A wave is up to 120 requests a replica, all at once."""
    wave = min(draw.choice((5, 20, 120)) * replicas, count // 4)
    now, times = 0.0, []
    for number in range(count):
        if shape == "waves":
            now = number // wave * wave / rate
        else:
            now += draw.gammavariate(1 / 9, 9 / rate) if shape == "bursty" else draw.expovariate(rate)
        times.append(now)
    return times


def outcome(case: Scene, policy: str) -> tuple[float, float]:
    """Attainment, and the share refused."""
    records = simulate(case.workload, case.fleet, Settings(policy=policy, slo=case.slo), 0, case.conditions)
    counted = [record for record in records if record.arrival_s >= case.warm_s]
    return mean(not case.slo.miss(r) for r in counted), mean(r.outcome == "refused" for r in counted)


def measure(seed: int) -> Harm:
    case = scene(seed)
    ours, refused = outcome(case, "slack")
    return Harm(case.label, ours, outcome(case, "least-inflight")[0], refused)


@click.command(help=__doc__)
@click.option("--cases", type=click.IntRange(min=1), default=210, show_default=True)
@click.option("--first", type=int, default=0, help="The first seed. Those from 1,000 to 9,999 were used for tuning.")
@click.option("--processes", type=click.IntRange(min=1), default=2)
def main(cases: int, first: int, processes: int) -> None:
    with ProcessPoolExecutor(processes) as pool:
        results = list(pool.map(measure, range(first, first + cases)))
    for harm in sorted(results, key=lambda harm: harm.ours - harm.theirs):
        if harm.harmed:
            click.echo(f"{harm.ours:.1%} against {harm.theirs:.1%}, {harm.refused:.1%} refused. Seed {harm.label}")
    gains, healthy = [harm.ours - harm.theirs for harm in results], [harm for harm in results if harm.theirs >= HEALTHY]
    click.echo(
        f"{cases} simulated cases: slack gains {100 * mean(gains):.1f} points on average and {100 * min(gains):.1f} at "
        f"worst. In the {len(healthy)} where least-inflight attains {HEALTHY:.0%}, it refuses at most "
        f"{max((harm.refused for harm in healthy), default=0):.2%}. Harmed: {sum(harm.harmed for harm in results)}."
    )
    raise SystemExit(any(harm.harmed for harm in results))


if __name__ == "__main__":
    main()
