"""What every target is asked to run."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec


class Request(msgspec.Struct, frozen=True, gc=False):
    arrival_s: float
    input_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()  # equal leading ids mean a shared prefix; the last block may be partial
    block_tokens: int = 512
    stream: bool = True
    service_class: str | None = None
    tenant: str | None = None
    follows: int | None = None  # index of the session's previous turn: this one is due `think_s` after that ends
    think_s: float = 0.0
    body: dict[str, Any] | None = None  # a real request body, sent as it is


@dataclass(frozen=True)
class Workload:
    """Open loop: `requests` in order of arrival. Closed loop: `concurrency` clients take them in turn."""

    requests: list[Request]
    duration_s: float  # the arrival window
    concurrency: int | None = None

    def faster(self, speed: float) -> "Workload":
        requests = [msgspec.structs.replace(r, arrival_s=r.arrival_s / speed) for r in self.requests]
        return replace(self, requests=requests, duration_s=self.duration_s / speed)
