"""Fewest requests in flight, as in nginx and KubeAI."""

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published


class LeastInflight(Published):
    reads = ()

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        return self.lowest(replicas, lambda replica: replica.inflight)
