"""Stay with replicas that hold the prefix unless they are far behind, then the least prefill: llm-d's baseline."""

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published

MIN_MATCH = 0.8
MAX_DELAY = 18.0  # seconds of prefill


class AffinityLoad(Published):
    reads = ("prompts", "gauges", "predictor")

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        new = {replica: replica.uncached(request) for replica in replicas}
        warm = [replica for replica in replicas if new[replica] <= (1 - MIN_MATCH) * request.prompt_tokens]
        backlog = {r: self.context.predictor.backlog(r, request.placement.considered) for r in replicas}
        if warm and min(backlog[replica] for replica in warm) - min(backlog.values()) < MAX_DELAY:
            replicas = warm
        return self.lowest(replicas, lambda replica: replica.pending + new[replica])
