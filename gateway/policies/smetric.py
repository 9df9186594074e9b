"""vllm-router's SMetric (arXiv 2607.08565): stay with a prompt's history while that meets the TTFT limit, else balance.

A request shows no turns here, so its history is its whole prompt, as it is for `/v1/completions` there.
"""

from collections import deque
from typing import NamedTuple

from gateway.core.policy import Context
from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.published import Published

HIT_RATIO = 0.5
CROSSOVER_TOKENS = 30_000  # the context at which attention costs a token as much as the rest; an 8B model's
RATE_WINDOW, RATE_SAMPLES, RATE_QUANTILE = 64, 8, 0.9


class PrefillWork:
    """What one replica has yet to prefill, and how fast it has been."""

    def __init__(self) -> None:
        self.pending: dict[Request, float] = {}
        self.rate: float | None = None
        self._rates: deque[float] = deque(maxlen=RATE_WINDOW)

    def update(self, replica: Replica) -> None:
        for request in [r for r in self.pending if r.placement.first is not None or r not in replica.requests]:
            work, placement = self.pending.pop(request), request.placement
            if placement.replica == replica.name and placement.first is not None and placement.first > placement.sent:
                self._rates.append(work / (placement.first - placement.sent))
                if len(self._rates) >= RATE_SAMPLES:
                    self.rate = sorted(self._rates)[round((len(self._rates) - 1) * RATE_QUANTILE)]


class Offer(NamedTuple):
    hit: int
    work: float
    queued: float  # with this request's work
    score: float
    late: bool


class Smetric(Published):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._prefills: dict[Replica, PrefillWork] = {}

    def choose(self, request: Request, replicas: list[Replica]) -> Replica:
        if any(replica not in self._prefills for replica in replicas):  # the moment to forget those that have left
            busy = [known for known in self._prefills if known.requests]
            self._prefills = {replica: self._prefills.get(replica) or PrefillWork() for replica in busy + replicas}
        offers = {replica: self._offer(request, replica) for replica in replicas}
        timely = [replica for replica in replicas if not offers[replica].late] or replicas
        if warm := [replica for replica in timely if offers[replica].hit > HIT_RATIO * request.prompt_tokens]:
            chosen = self.lowest(warm, lambda replica: (-offers[replica].hit, offers[replica].queued))
        else:
            chosen = self.lowest(timely, lambda replica: (offers[replica].score, offers[replica].queued))
        self._prefills[chosen].pending[request] = offers[chosen].work
        return chosen

    def _offer(self, request: Request, replica: Replica) -> Offer:
        prefills = self._prefills[replica]
        prefills.update(replica)
        length, new = request.prompt_tokens, replica.uncached(request)
        work = new + new * (length - new / 2) / CROSSOVER_TOKENS
        queued, limit = sum(prefills.pending.values()) + work, request.slo.at(length).ttft
        late = bool(limit and prefills.rate and queued / prefills.rate > limit)
        return Offer(length - new, work, queued, queued * replica.inflight, late)
