"""What the published policies have in common: each sends a request the moment a replica is under its cap."""

from collections.abc import Callable

from gateway.core.policy import Context, Decision, Policy
from gateway.core.replica import Replica
from gateway.core.request import Hold, Request


class Published(Policy):
    serves_late = False
    reads: tuple[str, ...] = ("prompts",)  # or "gauges" and "predictor" too; the twin spares itself the rest

    def __init__(self, context: Context) -> None:
        self.context = context

    def pick(self, request: Request, replicas: list[Replica], ahead: Request | None, now: float) -> Decision:
        return self.choose(request, replicas) or Hold()

    def lowest(self, replicas: list[Replica], score: Callable[[Replica], float | tuple[float, float]]) -> Replica:
        """Ties are broken at random."""
        draw = self.context.random.random
        return min(replicas, key=lambda replica: (score(replica), draw()))
