"""Lowest (pending + new prefill tokens) * (requests in flight + 1), from arXiv 2603.15202."""

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published


class Lmetric(Published):
    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        return self.lowest(replicas, lambda r: (r.pending + r.uncached(request)) * (r.inflight + 1))
