"""The routing policies, one a file."""

from gateway.core.errors import InputError
from gateway.core.policies.affinity_load import AffinityLoad
from gateway.core.policies.base import Policy
from gateway.core.policies.cache_aware import CacheAware
from gateway.core.policies.kv_cost import KvCost
from gateway.core.policies.least_inflight import LeastInflight
from gateway.core.policies.lmetric import Lmetric
from gateway.core.policies.queue_depth import QueueDepth
from gateway.core.policies.round_robin import RoundRobin
from gateway.core.policies.slack import Slack

PUBLISHED: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-inflight": LeastInflight,
    "queue-depth": QueueDepth,
    "cache-aware": CacheAware,
    "lmetric": Lmetric,
    "affinity-load": AffinityLoad,
    "kv-cost": KvCost,
}
POLICIES: dict[str, type[Policy]] = {**PUBLISHED, "slack": Slack}


def check_policy(name: str) -> str:
    if name not in POLICIES:
        raise InputError(f"no policy is named {name!r}; choose one of {', '.join(POLICIES)}")
    return name
