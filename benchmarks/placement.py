"""The dispatcher's CPU time for each event on a large, busy fleet: python -m benchmarks.placement

The twin makes the load, and the time inside each call of the dispatcher is measured.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import thread_time
from typing import Any

import click

from gateway.core.dispatcher import Dispatcher
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.percentile import percentile
from loadtest.twin.conditions import Conditions
from loadtest.twin.fleet import parse_fleet
from loadtest.twin.simulation import Simulation
from loadtest.workload.spec import WorkloadSpec

SECONDS, WARM_UP = 10.0, 7.0
SCENES = {  # policy, replicas, requests a second, SLO
    "`lmetric`, 64 busy replicas": ("lmetric", 64, 1300, "ttft=1s,tpot=50ms"),
    "`slack`, 64 busy replicas": ("slack", 64, 1300, "ttft=1s,tpot=50ms"),
    "`slack` with an E2E limit, 64 busy replicas": ("slack", 64, 1300, "ttft=1s,tpot=50ms,e2e=15s"),
    "`slack`, 4 replicas, a full queue": ("slack", 4, 1000, "ttft=30s,tpot=50ms"),
}


def time_calls(twin: Simulation, dispatcher: Dispatcher) -> dict[str, list[float]]:
    spent: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any) -> Any:
            start = thread_time()
            decided = call(*args)
            if twin.clock.now > WARM_UP:
                spent[name].append((thread_time() - start) * 1000)
            return decided

        return wrapper

    for name in ("arrive", "first_token", "end", "tick"):
        setattr(dispatcher, name, timed(name, getattr(dispatcher, name)))
    return spent


def stop(twin: Simulation, now: float) -> None:
    twin.stop()


@click.command(help=__doc__)
def main() -> None:
    click.echo("| Fleet | In flight | Queued | Arrival, median | Arrival, p99 | Any event, p99 |\n" + "|---" * 6 + "|")
    for name, (policy, replicas, rate, slo) in SCENES.items():
        workload = WorkloadSpec(name="chat-1k", rate=rate, duration_s=SECONDS).build()
        settings = Settings(policy=policy, slo=Slo.parse(slo))
        twin = Simulation(workload, parse_fleet([f"llama-8b-h100:{replicas}"]), settings, 0, Conditions(predicted=True))
        (dispatcher,) = twin.dispatchers
        spent = time_calls(twin, dispatcher)
        twin.clock.at(SECONDS, partial(stop, twin))
        twin.run()
        arrivals, events = sorted(spent["arrive"]), sorted(ms for each in spent.values() for ms in each)
        times = percentile(arrivals, 50), percentile(arrivals, 99), percentile(events, 99)
        inflight = sum(len(replica.requests) for replica in dispatcher.replicas.values())
        cells = [name, f"{inflight:,}", f"{dispatcher.queued:,}", *(f"{ms:.2f} ms" for ms in times)]
        click.echo("| " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
