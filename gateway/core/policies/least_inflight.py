"""Fewest requests in flight, as in nginx and KubeAI."""

from gateway.core.job import Job
from gateway.core.policies.base import Policy
from gateway.core.replica import Replica


class LeastInflight(Policy):
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica:
        return self.lowest(replicas, lambda replica: replica.inflight)
