"""Replicas' worth of offered work, counted on arrival, so that what is queued or refused is in it too."""

from math import exp

from gateway.core.cost import CONTEXT, DECODED, STEPS, Cost
from gateway.core.job import Job

HORIZON = 15.0  # seconds over which arrivals are averaged


class Demand:
    """One model's."""

    def __init__(self) -> None:
        self._at = 0.0
        self._requests = self._prompt_tokens = self._placed_tokens = self._computed_tokens = 0.0

    def arrived(self, job: Job, now: float) -> None:
        self._decay(now)
        self._requests += 1
        self._prompt_tokens += job.prompt_tokens

    def placed(self, job: Job) -> None:
        self._placed_tokens += job.prompt_tokens
        self._computed_tokens += job.new_tokens

    def replicas(self, now: float, cost: Cost, output_tokens: float, tpot: float | None) -> float:
        """Seconds of work offered a second, over the share of a replica's time that is left once it steps on pace."""
        self._decay(now)
        if self._requests < 1e-3:
            return 0.0
        prompt = self._prompt_tokens / self._requests
        missed = self._computed_tokens / self._placed_tokens if self._placed_tokens else 1.0
        decode = output_tokens * (cost.weights[DECODED] + cost.weights[CONTEXT] * (prompt + output_tokens / 2))
        room = max(1 - cost.weights[STEPS] / tpot, 0.1) if tpot else 1.0
        return self._requests / HORIZON * (cost.prefill(prompt, prompt * missed) + decode) / room

    def _decay(self, now: float) -> None:
        keep = exp(min(self._at - now, 0.0) / HORIZON)
        self._at = now
        self._requests *= keep
        self._prompt_tokens *= keep
        self._placed_tokens *= keep
        self._computed_tokens *= keep
