"""Fewest waiting requests, then fewest running: the scraped gauges, corrected by what was sent and ended since."""

from gateway.core.job import Job
from gateway.core.policies.base import Policy
from gateway.core.replica import Replica


class QueueDepth(Policy):
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica:
        return self.lowest(replicas, lambda replica: (replica.gauges.waiting, replica.gauges.running))
