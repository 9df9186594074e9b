"""What an operator tells the dispatcher."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from gateway import DEFAULT_POLICY
from gateway.core.names import ModelSpec, PoolSpec
from gateway.core.slo import Slo

Shedding = Literal["goodput", "size-blind", "none"]
SESSION_TABLE = 16_384


@dataclass(frozen=True, slots=True)
class ServiceClass:
    """A kind of traffic. A lower priority is served first and shed last, as in vLLM."""

    slo: Slo | None = None  # None takes the model's or the gateway's; Slo() has no limits
    priority: int = 0
    queue_timeout: float | None = None


_NO_CLASS = ServiceClass()


@dataclass(frozen=True, slots=True)
class Settings:
    policy: str = DEFAULT_POLICY
    slo: Slo = field(default_factory=Slo)
    model_slos: Mapping[str, Slo] = field(default_factory=dict)
    models: Mapping[str, ModelSpec] = field(default_factory=dict)  # those with aliases, adapters, pools or overflow
    pools: Mapping[str, PoolSpec] = field(default_factory=dict)
    classes: Mapping[str, ServiceClass] = field(default_factory=dict)
    shares: Mapping[str | None, float] = field(default_factory=dict)  # tenants' weights in the queue; else 1
    shedding: Shedding = "goodput"
    max_inflight: int = 8192  # per replica
    max_queue: int = 4096
    max_queued_bytes: int = 1 << 30
    queue_timeout: float | None = None  # None leaves it to the policy and the shedding
    session_wait: float = 120.0  # the longest that a session waits for room in the cache; may be infinite
    session_table: int = SESSION_TABLE  # first turns remembered, and as many later ones

    def class_of(self, name: str | None) -> ServiceClass:
        return self.classes.get(name or "", _NO_CLASS)

    def timeout_for(self, service_class: str | None) -> float | None:
        own = self.class_of(service_class).queue_timeout
        return self.queue_timeout if own is None else own

    def session_timeout(self, service_class: str | None) -> float:
        timeout = self.timeout_for(service_class)
        return self.session_wait if timeout is None else min(self.session_wait, timeout)

    def upstream_name(self, model: str, pool: str) -> str:
        spec = self.models.get(model)
        listed = spec and pool in self.pools and (pool in spec.pools or pool in spec.overflow)
        return (listed and self.pools[pool].model) or model

    def slo_for(self, model: str | None, service_class: str | None) -> Slo:
        """The class's SLO, else the model's, else the gateway's."""
        if (slo := self.class_of(service_class).slo) is not None:
            return slo
        return self.model_slos.get(model, self.slo) if model else self.slo
