"""Take turns, as a Kubernetes Service does."""

from weakref import WeakKeyDictionary

from gateway.core.policy import Context
from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published


class RoundRobin(Published):
    reads = ()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._turn = 0
        self._used: WeakKeyDictionary[Replica, int] = WeakKeyDictionary()

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        # The longest unused goes next, which keeps the turns even for each model as replicas fill, come and go.
        chosen = min(replicas, key=lambda replica: self._used.get(replica, 0))
        self._turn += 1
        self._used[chosen] = self._turn
        return chosen
