"""Lowest pending + new prefill tokens + KV tokens in use, this request's included, as in NVIDIA Dynamo."""

from gateway.core.job import Job
from gateway.core.policies.base import Policy
from gateway.core.replica import Replica


class KvCost(Policy):
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica:
        def cost(replica: Replica) -> float:
            replica.timeline.advance(now)
            return replica.timeline.pending + replica.uncached(job) + replica.kv_used + job.prompt_tokens

        return self.lowest(replicas, cost)
