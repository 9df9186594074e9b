"""Replicas' worth of offered work, counted on arrival, so that what is queued or refused is in it too."""

from collections import deque
from math import exp
from operator import attrgetter
from statistics import median

from gateway.core.request import Request
from gateway.policies.slack.cost import CONTEXT, DECODED, SETTLED, STEPS, Cost

HORIZON = 15.0  # seconds over which arrivals are averaged
RECENT = 64  # placements, whose replicas price the work
IDLE = 1e-3  # decayed requests below which there is no demand
LEAST_ROOM = 0.1  # of a replica's time; a TPOT limit that leaves less would ask for replicas without end
_OBSERVATIONS = attrgetter("observations")


class Demand:
    """One model's."""

    def __init__(self) -> None:
        self._at = 0.0
        self._costs: deque[Cost] = deque(maxlen=RECENT)
        self._requests = self._prompt_tokens = self._placed_tokens = self._computed_tokens = 0.0

    def arrived(self, request: Request, now: float) -> None:
        self._decay(now)
        self._requests += 1
        self._prompt_tokens += request.prompt_tokens

    def placed(self, request: Request, cost: Cost) -> None:
        self._placed_tokens += request.prompt_tokens
        self._computed_tokens += request.placement.new_tokens
        self._costs.append(cost)

    def replicas(self, now: float, output_tokens: float, tpot: float | None) -> float:
        """Priced by the median replica in use that has settled, so that badly learned costs move nothing."""
        self._decay(now)
        if self._requests < IDLE:
            return 0.0
        known = {each for each in self._costs if each.observations >= SETTLED} or {
            max(self._costs or [Cost()], key=_OBSERVATIONS)
        }
        return self._requests / HORIZON * median(self._seconds(each, output_tokens, tpot) for each in known)

    def _seconds(self, cost: Cost, output_tokens: float, tpot: float | None) -> float:
        """A mean request's work, over the share of a replica's time that is left once it steps on pace."""
        prompt = self._prompt_tokens / self._requests
        missed = self._computed_tokens / self._placed_tokens if self._placed_tokens else 1.0
        decode = output_tokens * (cost.weights[DECODED] + cost.weights[CONTEXT] * (prompt + output_tokens / 2))
        work = cost.prefill(prompt, prompt * missed) + decode
        launch = min(cost.launch, work)  # on a busy replica small prompts share a launch
        return (work + launch) / (max(1 - cost.weights[STEPS] / tpot, LEAST_ROOM) if tpot else 1.0)

    def _decay(self, now: float) -> None:
        keep = exp((self._at - now) / HORIZON) if now > self._at else 1.0
        self._at = now
        self._requests *= keep
        self._prompt_tokens *= keep
        self._placed_tokens *= keep
        self._computed_tokens *= keep
