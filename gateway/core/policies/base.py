"""What a policy is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from random import Random
from typing import NamedTuple

from gateway.core.job import Job, Refusal
from gateway.core.lengths import Lengths
from gateway.core.queue import Queue
from gateway.core.replica import Replica
from gateway.core.settings import Settings


class Context(NamedTuple):
    settings: Settings
    random: Random
    lengths: Mapping[str, Lengths]  # by model
    queue: Queue


class Policy(ABC):
    holds = False  # whether it may keep a request waiting although a replica is under its cap

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica | Refusal | None:
        """One of `replicas`, which all have room; a refusal; or None to hold. `ahead` is held before this job."""

    def why_held(self, job: Job) -> Refusal | None:
        """The refusal for a job that this policy held until its deadline."""
        return None

    def lowest(self, replicas: list[Replica], score: Callable[[Replica], float | tuple[float, float]]) -> Replica:
        """Ties are broken at random."""
        draw = self.context.random.random
        return min(replicas, key=lambda replica: (score(replica), draw()))
