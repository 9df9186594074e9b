"""Someone else's policy, run so that its faults cost no request."""

import logging

from gateway.core.policy import Context, Decision, Policy
from gateway.core.replica import Replica
from gateway.core.request import Hold, Request
from gateway.policies.least_inflight import LeastInflight

log = logging.getLogger(__name__)


class Outside:
    serves_late = False

    def __init__(self, name: str, kind: type[Policy], context: Context) -> None:
        self._name, self._kind, self._errors = name, kind, context.errors
        self._policy: Policy | None = None
        self._fallback = LeastInflight(context)

    def pick(self, request: Request, replicas: list[Replica], ahead: Request | None, now: float) -> Decision:
        if ahead and ahead.placement.considered < now:
            return Hold()  # it does not know the queue, so the room goes first to those that waited
        try:
            if self._policy is None:
                self._policy = self._kind()
            chosen = self._policy.choose(request, replicas.copy())
            if chosen is not None and not any(chosen is replica for replica in replicas):
                raise TypeError(f"choose returned {chosen!r:.200}, which is neither None nor a replica it was given")
        except (Exception, SystemExit):
            if not self._errors[self._name]:
                log.exception("policy %s failed; least-inflight places each request that it fails on", self._name)
            self._errors[self._name] += 1
            return self._fallback.choose(request, replicas)
        return chosen or Hold()
