"""The best prefix match while loads are balanced, else the fewest in flight: vllm-router's default."""

from gateway.core.job import Job
from gateway.core.policies.base import Policy
from gateway.core.replica import Replica

BALANCE_GAP = 64
BALANCE_RATIO = 1.5
MIN_MATCH = 0.3


class CacheAware(Policy):
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica:
        loads = [replica.inflight for replica in replicas]
        if max(loads) - min(loads) <= BALANCE_GAP or max(loads) <= BALANCE_RATIO * min(loads):
            best = self.lowest(replicas, lambda replica: replica.uncached(job))
            if best.uncached(job) < (1 - MIN_MATCH) * job.prompt_tokens:
                return best
        return self.lowest(replicas, lambda replica: replica.inflight)
