"""Lowest (pending + new prefill tokens) * (requests in flight + 1), from arXiv 2603.15202."""

from gateway.core.job import Job
from gateway.core.policies.base import Policy
from gateway.core.replica import Replica


class Lmetric(Policy):
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica:
        return self.lowest(replicas, lambda r: (r.timeline.pending + r.uncached(job)) * (r.inflight + 1))
