"""What the dispatcher asks of the policies, and what it gives them."""

from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Protocol

from gateway.core.replica import Replica
from gateway.core.request import Hold, Refusal, Request
from gateway.core.settings import Settings

Decision = Replica | Refusal | Hold


class Policy:
    """Subclass it to route your own way. Each pool gets one, made with no arguments."""

    def choose(self, request: Request, replicas: list[Replica]) -> Replica | None:
        """One of `replicas`, which are all under their cap, or None to hold the request and be asked again."""
        raise NotImplementedError


class Picker(Protocol):
    """A policy in full: it may also refuse, and is told the time and the first request held before this one."""

    serves_late: bool  # whether a request is worth keeping past its limits

    def pick(self, request: Request, replicas: list[Replica], ahead: Request | None, now: float) -> Decision: ...


class Predictor(Protocol):
    """Follows every engine whichever policy is in force, for the metrics and so that no policy starts cold."""

    def arrived(self, request: Request, now: float) -> None: ...
    def sent(self, request: Request, replica: Replica, now: float) -> float: ...  # its TTFT
    def first_token(self, request: Request, now: float, told: tuple[float, float] | None = None) -> None: ...
    def ended(self, request: Request, now: float, output_tokens: int | None) -> None: ...  # waiting or in flight
    def scraped(self, replica: Replica, now: float) -> None: ...
    def stalled(self, began: float, ended: float) -> None: ...  # events in that span are told late
    def removed(self, replica: Replica) -> None: ...
    def decoding(self, request: Request) -> tuple[float, float] | None: ...  # since when, and its tokens so far
    def in_time(self, request: Request, replica: Replica, now: float) -> bool: ...  # and harmless, if sent there now
    def backlog(self, replica: Replica, now: float) -> float: ...  # seconds of prefill
    def kv_used(self, replica: Replica, now: float) -> float: ...  # tokens
    def resident_sessions(self, replica: Replica, now: float) -> int: ...
    def demand(self, settings: Settings, now: float, pool: str | None = None) -> dict[str, float]: ...  # by model


@dataclass(slots=True)
class Context:
    """One dispatcher's."""

    settings: Settings
    random: Random
    predictor: Predictor
    errors: Counter[str]  # by policy
