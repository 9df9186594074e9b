"""What a scaler can watch: each signal in the twin, in Prometheus, and among Kubernetes' external metrics."""

from collections.abc import Callable
from typing import NamedTuple

from loadtest.twin.replica import SimReplica
from loadtest.twin.simulation import Simulation


class Signal(NamedTuple):
    label: str
    series: str
    external: str
    read: Callable[[Simulation], float]  # the sum over the fleet


def _demand(simulation: Simulation) -> float:
    return sum(sum(d.predictor.demand(d.settings, simulation.clock.now).values()) for d in simulation.dispatchers)


def _summed(read: Callable[[SimReplica], float]) -> Callable[[Simulation], float]:
    return lambda simulation: sum(read(replica) for replica in simulation.replicas.values() if replica.left is None)


SIGNALS = {
    "demand": Signal("demand gauge", "weir_demand_replicas", "weir_demand_replicas", _demand),
    "inflight": Signal(
        "requests in flight", "weir_inflight_requests", "weir_inflight_requests", _summed(lambda r: r.inflight)
    ),
    "waiting": Signal(
        "waiting requests", "vllm:num_requests_waiting", "weir_vllm_waiting", _summed(lambda r: r.load.waiting)
    ),
    "kv": Signal("KV use", "vllm:kv_cache_usage_perc", "weir_vllm_kv_usage", _summed(lambda r: r.engine.kv_usage)),
}
