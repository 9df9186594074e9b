"""What `slack` keeps about one attempt of a request: its SLO as times to aim for, and where it stands."""

from math import inf

from gateway.core.replica import Replica
from gateway.core.request import Refusal, Request

TTFT_MARGIN, TPOT_MARGIN = 0.975, 0.99  # aims lie a little inside the limits, for the way back to the client


class Track:
    def __init__(self, request: Request) -> None:
        # Copied, since the inner loops read them for every stream of a replica.
        self.request, self.progress, self.remote = request, request.progress, request.remote
        self.arrived, self.model, self.prompt_tokens = request.arrived, request.model, request.prompt_tokens
        self.max_tokens, self.choices = request.max_tokens, request.choices
        self.stream, self.generates = request.stream, request.generates
        self.priority, self.slo = request.placement.priority, request.slo.at(request.prompt_tokens)

        slo = self.slo
        self.first_limit = min(slo.ttft or inf, slo.e2e or inf) if self.stream else slo.e2e or slo.ttft or inf
        self.pace = TPOT_MARGIN * (slo.tpot or inf)  # seconds that each token may take
        self.paced_from = inf  # with g tokens it is on pace if the next comes by this time + g * `pace`
        if not self.stream and slo.ttft and slo.tpot and not slo.e2e:
            # Only its end is seen, so what it saves on its TTFT limit is banked too.
            self.paced_from = self.arrived + TTFT_MARGIN * slo.ttft
        self.late = False  # it can no longer meet its SLO

        # While it waits.
        self.why: Refusal | None = None
        self.uncached: dict[Replica, int] = {}
        self.matched = -inf  # when that was begun

        # Once it is sent.
        self.sent, self.new_tokens = 0.0, 0
        self.first: float | None = None  # when its first token came
        self.expected = 0.0  # when it would come, by the engine's work alone
        self.origin = 0.0  # the replica's chunk clock one chunk before it came; until then, when it was sent
        self.prefill = 0.0  # predicted seconds
        self.launches = False  # its prefill does not share a step with the one before
        self.mark: list[float] | None = None  # the replica's totals when it was sent, if it is not streamed
