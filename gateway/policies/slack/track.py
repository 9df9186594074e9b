"""What `slack` keeps about one attempt of a request: its SLO as times to aim for, and where it stands."""

from math import inf

from gateway.core.dispatcher import QUEUE_TIMEOUT
from gateway.core.replica import Replica
from gateway.core.request import Hold, Request
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from gateway.policies.slack.lengths import Lengths
from gateway.policies.slack.pressure import Backlog

TTFT_MARGIN, TPOT_MARGIN = 0.975, 0.99  # aims lie a little inside the limits, for the way back to the client
FORCED = 0.9  # of the queue's timeout, after which a late request goes where it harms least, however much that is
_PLAIN_HOLD = Hold()


class Track:
    def __init__(self, request: Request, lengths: Lengths) -> None:
        self.lengths = lengths  # of its model's answers
        # Copied, since the inner loops read them for every stream of a replica.
        self.request, self.progress, self.remote = request, request.progress, request.remote
        self.arrived, self.model, self.prompt_tokens = request.arrived, request.model, request.prompt_tokens
        self.max_tokens, self.choices = request.max_tokens, request.choices
        self.stream, self.generates = request.stream, request.generates
        self.priority = request.placement.priority
        self.slo = slo = _binding(request)

        self.banks_ttft = not self.stream and bool(slo.tpot)  # only its end is seen, so its limits add up
        self.first_limit = inf if self.banks_ttft else min(slo.ttft or inf, slo.e2e or inf)
        self.pace = TPOT_MARGIN * (slo.tpot or inf)  # seconds that each token may take
        self.paced_from = inf  # with g tokens it is on pace if the next comes by this time + g * `pace`
        if self.banks_ttft and slo.ttft:
            self.paced_from = self.arrived + TTFT_MARGIN * slo.ttft
        self.grows = bool(request.slo.ttft_per_1k)  # so it may have longer than the requests behind it
        self.late = False  # it can no longer meet its SLO

        # While it waits.
        self.hold = _PLAIN_HOLD
        self.work = self.least_prefill = 0.0  # seconds of a replica's time, and the part before its first token
        self.backlog: Backlog | None = None
        self._uncached: dict[Replica, int] = {}
        self.matched = -inf  # when that was begun

        # Once it is sent.
        self.sent, self.new_tokens = 0.0, 0
        self.first: float | None = None  # when its first token came
        self.expected = 0.0  # when it would come, by the engine's work alone
        self.origin = 0.0  # the replica's chunk clock one chunk before it came; until then, when it was sent
        self.prefill = 0.0  # predicted seconds
        self.chunked = 0  # steps that its prefill and those before it fill
        self.launches = False  # its prefill does not share a step with the one before
        self.mark: list[float] | None = None  # the replica's totals when it was sent, if it is not streamed

    @property
    def pairs(self) -> float:
        """Of tokens, that attention takes in its prefill."""
        return self.new_tokens * (self.prompt_tokens - self.new_tokens / 2)

    def uncached(self, replica: Replica) -> int:
        if replica not in self._uncached:
            self._uncached[replica] = replica.uncached(self.request)
        return self._uncached[replica]

    def rematch(self, now: float) -> None:
        self.matched, self._uncached = now, {}

    def longest_wait(self, settings: Settings) -> float:
        if (timeout := settings.timeout_for(self.request.service_class)) is not None:
            return timeout
        return max(QUEUE_TIMEOUT, self.slo.ttft or self.slo.e2e or 0.0)

    def age(self, settings: Settings, now: float) -> float:
        """How much of its wait is gone; at 1 it is sent or refused."""
        waited = now - self.request.placement.entered
        return waited and waited / (FORCED * self.longest_wait(settings) or inf)

    def wait_in(self, backlog: Backlog | None) -> None:
        if backlog is not self.backlog:
            if self.backlog:
                self.backlog.add(-1, self.work, self.request.tenant)
            if backlog:
                backlog.add(1, self.work, self.request.tenant)
            self.backlog = backlog


def _binding(request: Request) -> Slo:
    """The limits that this request can miss. A response that is not streamed is judged only by when it ends."""
    slo = request.slo.at(request.prompt_tokens)
    if request.stream:
        return slo
    if not request.generates or request.max_tokens == 1:
        return Slo(ttft=slo.e2e or slo.ttft)
    if slo.e2e:
        return Slo(e2e=slo.e2e)
    return slo if slo.ttft and slo.tpot else Slo()
