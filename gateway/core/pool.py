"""Replicas that serve the same weights, with one queue for all that competes for them.

Late requests, and sessions that wait for room in a cache, stand in lines of their own behind it.
"""

from collections.abc import Iterable, Iterator
from math import inf

from gateway.core.policy import Context, Picker
from gateway.core.queue import Queue
from gateway.core.replica import Replica
from gateway.core.request import Request

EASE = 5.0  # seconds over which a replica that came back regains its full share
FIRST_SHARE = 0.2  # and the part that it begins with


class Pool:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.queues = [Queue(context.settings.shares) for _ in range(3)]
        self.queue, self.late, self.sessions = self.queues
        self.replicas: list[Replica] = []
        self.pickers: dict[str, Picker] = {}  # one keeps its state while an experiment's other arm runs
        self.passed = -inf  # when the queue was last gone through
        self.holding = False  # since then its policy has held a request for which there was room

    @property
    def cap(self) -> int:
        settings = self.context.settings
        spec = settings.pools.get(self.replicas[0].pool) if settings.pools and self.replicas else None
        return (spec and spec.max_inflight) or settings.max_inflight

    def serving(self, model: str) -> list[Replica]:
        return [r for r in self.replicas if r.usable and model in r.models and not r.draining]

    def able(self, request: Request) -> list[Replica]:
        """Those that could answer it, however busy."""
        placement = request.placement
        if placement.pinned:
            return [r for r in self.replicas if r.name == placement.pinned and r.usable]
        found = self.serving(request.model)
        if placement.tried:
            found = [r for r in found if r.name not in placement.tried] or found
        # The size is an estimate, so a prompt that seems to fit nowhere is left for a replica to judge.
        return [r for r in found if request.prompt_tokens < (r.max_model_len or inf)] or found

    def with_room(self, replicas: list[Replica], now: float) -> list[Replica]:
        """One that has just come back is passed over, less and less, if others have room."""
        preferred, passed_over, cap = [], [], self.cap
        for replica in replicas:
            if len(replica.carried) < cap:
                back = (now - replica.eased) / EASE
                if back >= 1 or self.context.random.random() < FIRST_SHARE + (1 - FIRST_SHARE) * back:
                    preferred.append(replica)
                else:
                    passed_over.append(replica)
        return preferred or passed_over

    def head(self, queue: Queue, reach: int) -> Iterator[Request]:
        """The first `reach` that wait under each name, in order, but for names whose replicas are all at their cap."""
        wanted = {model: min(waiting, reach) for model, waiting in queue.models.items() if not self._full(model)}
        left = sum(wanted.values())
        for request in queue.in_order() if left else ():
            if wanted.get(request.model):
                wanted[request.model] -= 1
                yield request
                if not (left := left - 1):
                    return

    def _full(self, model: str) -> bool:
        return min((len(r.carried) for r in self.serving(model)), default=0) >= self.cap


def competing(replicas: Iterable[Replica]) -> list[list[Replica]]:
    """Groups of a named pool that no name spans: a base model's replicas are one group with its adapters'."""
    named: dict[str, list[Replica]] = {}
    for replica in replicas:
        named.setdefault(replica.pool, []).append(replica)
    return [group for members in named.values() for group in _sharing_names(members)]


def _sharing_names(replicas: list[Replica]) -> list[list[Replica]]:
    groups = overlapping(replica.models for replica in replicas)
    return [[replica for replica in replicas if replica.models & group] for group in groups]


def overlapping(listings: Iterable[frozenset[str]]) -> list[frozenset[str]]:
    """The unions of those that share a name."""
    groups: list[frozenset[str]] = []
    for names in dict.fromkeys(filter(None, listings)):
        joined = names.union(*(group for group in groups if group & names))
        groups = [*(group for group in groups if not group & names), joined]
    return groups
