"""Fewest waiting requests, then fewest running: the scraped gauges, corrected by what was sent and ended since."""

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published


class QueueDepth(Published):
    reads = ("gauges",)

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        return self.lowest(replicas, lambda replica: (replica.gauges.waiting, replica.gauges.running))
