"""The best prefix match while loads are balanced, else the fewest in flight: vllm-router's default."""

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published

BALANCE_GAP = 64
BALANCE_RATIO = 1.5
MIN_MATCH = 0.3


class CacheAware(Published):
    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        loads = [replica.inflight for replica in replicas]
        if max(loads) - min(loads) <= BALANCE_GAP or max(loads) <= BALANCE_RATIO * min(loads):
            best = self.lowest(replicas, lambda replica: replica.uncached(request))
            if best.uncached(request) < (1 - MIN_MATCH) * request.prompt_tokens:
                return best
        return self.lowest(replicas, lambda replica: replica.inflight)
