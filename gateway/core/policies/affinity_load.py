"""Stay with replicas that hold the prefix unless they are far behind, then the least prefill: llm-d's baseline."""

from gateway.core.job import Job
from gateway.core.policies.base import Policy
from gateway.core.replica import Replica

MIN_MATCH = 0.8
MAX_DELAY = 18.0  # seconds of prefill


class AffinityLoad(Policy):
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica:
        new = {replica: replica.uncached(job) for replica in replicas}
        warm = [replica for replica in replicas if new[replica] <= (1 - MIN_MATCH) * job.prompt_tokens]
        if warm and _least_backlog(warm, now) - _least_backlog(replicas, now) < MAX_DELAY:
            replicas = warm
        return self.lowest(replicas, lambda replica: replica.timeline.pending + new[replica])


def _least_backlog(replicas: list[Replica], now: float) -> float:
    return min(replica.timeline.backlog(now) for replica in replicas)
