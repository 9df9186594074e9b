"""Replicas' worth of offered work, counted on arrival, so that what is queued or refused is in it too."""

from collections import deque
from math import exp
from statistics import median

from gateway.core.cost import CONTEXT, DECODED, SETTLED, STEPS, Cost
from gateway.core.job import Job

HORIZON = 15.0  # seconds over which arrivals are averaged


class Demand:
    """One model's."""

    def __init__(self) -> None:
        self._at = 0.0
        self._costs: deque[Cost] = deque(maxlen=64)  # of the replicas that took the latest requests
        self._requests = self._prompt_tokens = self._placed_tokens = self._computed_tokens = 0.0

    def arrived(self, job: Job, now: float) -> None:
        self._decay(now)
        self._requests += 1
        self._prompt_tokens += job.prompt_tokens

    def placed(self, job: Job) -> None:
        self._placed_tokens += job.prompt_tokens
        self._computed_tokens += job.new_tokens
        if job.replica:
            self._costs.append(job.replica.timeline.cost)

    def replicas(self, now: float, cost: Cost, output_tokens: float, tpot: float | None) -> float:
        """Priced by the median replica in use, so that one with badly learned costs moves nothing; else by `cost`."""
        self._decay(now)
        if self._requests < 1e-3:
            return 0.0
        known = {each for each in self._costs if each.observations >= SETTLED} or {cost}
        return self._requests / HORIZON * median(self._seconds(each, output_tokens, tpot) for each in known)

    def _seconds(self, cost: Cost, output_tokens: float, tpot: float | None) -> float:
        """A mean request's work, over the share of a replica's time that is left once it steps on pace."""
        prompt = self._prompt_tokens / self._requests
        missed = self._computed_tokens / self._placed_tokens if self._placed_tokens else 1.0
        decode = output_tokens * (cost.weights[DECODED] + cost.weights[CONTEXT] * (prompt + output_tokens / 2))
        work = cost.prefill(prompt, prompt * missed) + decode
        launch = min(cost.launch, work)  # on a busy replica small prompts share a launch
        return (work + launch) / (max(1 - cost.weights[STEPS] / tpot, 0.1) if tpot else 1.0)

    def _decay(self, now: float) -> None:
        keep = exp(min(self._at - now, 0.0) / HORIZON)
        self._at = now
        self._requests *= keep
        self._prompt_tokens *= keep
        self._placed_tokens *= keep
        self._computed_tokens *= keep
