"""What an operator tells the dispatcher."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gateway.core.slo import Slo

Shedding = Literal["goodput", "size-blind"]


@dataclass(frozen=True, slots=True)
class ServiceClass:
    """A kind of traffic. A lower priority is served first and shed last, as in vLLM."""

    slo: Slo | None = None  # None takes the model's or the gateway's; Slo() has no limits
    priority: int = 0
    queue_timeout: float | None = None


@dataclass(frozen=True, slots=True)
class Settings:
    policy: str = "slack"
    slo: Slo = field(default_factory=Slo)
    model_slos: Mapping[str, Slo] = field(default_factory=dict)
    classes: Mapping[str, ServiceClass] = field(default_factory=dict)
    shedding: Shedding = "goodput"
    max_inflight: int = 8192  # per replica
    max_queue: int = 4096
    max_queued_bytes: int = 1 << 30
    queue_timeout: float | None = None  # None takes the request's TTFT or E2E limit, else 30 s

    def slo_for(self, model: str | None, service_class: str | None) -> Slo:
        """The class's SLO, else the model's, else the gateway's."""
        chosen = self.classes.get(service_class) if service_class else None
        if chosen and chosen.slo is not None:
            return chosen.slo
        return self.model_slos.get(model, self.slo) if model else self.slo
