"""Lowest pending + new prefill tokens + KV tokens in use, this request's included, as in NVIDIA Dynamo."""

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published


class KvCost(Published):
    reads = ("prompts", "gauges", "predictor")

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        def cost(replica: Replica) -> float:
            kv_used = self.context.predictor.kv_used(replica, request.placement.considered)
            return replica.pending + replica.uncached(request) + kv_used + request.prompt_tokens

        return self.lowest(replicas, cost)
