"""An experiment as the config file, the flags and the admin API describe it."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PlainSerializer, field_validator, model_validator

from gateway.config.values import ConfigSection, Duration, Name, PolicyName, Timeout, Wait
from gateway.core.durations import format_duration, format_wait
from gateway.core.settings import Shedding
from gateway.experiment.switchback.plan import Arm, Metric, Plan

SHORTEST_SLICE = 0.1
LONGEST_SLICE = 86400.0
WASHOUT_SHARE = 0.2


def _arm_from_text(value: object) -> object:
    """Read `POLICY` or `POLICY:max_inflight=64:shedding=size-blind`, where POLICY may be `module:Class`."""
    if not isinstance(value, str):
        return value
    policy, *settings = re.split(r":(?=[\w-]+=)", value.strip())
    pairs = (setting.partition("=") for setting in settings)
    return {**{key.replace("-", "_"): given for key, _, given in pairs}, "policy": policy}


class ArmSpec(ConfigSection):
    policy: PolicyName
    name: Name | None = None
    shedding: Shedding | None = None
    max_inflight: int | None = Field(None, ge=1, le=10**9)
    max_queue: int | None = Field(None, ge=0, le=10**9)
    queue_timeout: Duration | None = None
    session_wait: Annotated[Wait, PlainSerializer(format_wait)] | None = None


ArmEntry = Annotated[ArmSpec, BeforeValidator(_arm_from_text)]


class ExperimentSpec(ConfigSection):
    arms: tuple[ArmEntry, ArmEntry]
    name: Name | None = None
    slice: Duration = 60.0
    washout: Duration | None = None
    cooldown: Duration | None = None
    guardrail: float | None = Field(None, gt=0, le=1)
    duration: Timeout | None = None
    metric: Metric = "attainment"
    seed: int = Field(0, ge=0, lt=2**53)

    @field_validator("arms", mode="before")
    @classmethod
    def _two_arms(cls, value: object) -> object:
        arms = value.split(",") if isinstance(value, str) else value
        if isinstance(arms, list | tuple) and len(arms) != 2:
            raise ValueError(f"an experiment has two arms, as in round-robin,slack; this has {len(arms)}")
        return arms

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not SHORTEST_SLICE <= self.slice <= LONGEST_SLICE:
            raise ValueError(
                f"a slice lasts from {format_duration(SHORTEST_SLICE)} to {format_duration(LONGEST_SLICE)}"
            )
        if self.plan().measured_s <= 0:
            raise ValueError("washout and cooldown leave nothing to measure; make them shorter than the slice")
        first, second = self._arm_names()
        if first == second:
            raise ValueError(f"both arms are named {first!r}; give them different names")
        return self

    def plan(self) -> Plan:
        names = self._arm_names()
        first, second = (Arm(**{**arm.model_dump(), "name": name}) for arm, name in zip(self.arms, names, strict=True))
        washout = self.slice * WASHOUT_SHARE if self.washout is None else self.washout
        return Plan(
            name=self.name or " vs ".join(names),
            arms=(first, second),
            slice_s=self.slice,
            washout_s=washout,
            cooldown_s=min(washout, (self.slice - washout) / 4) if self.cooldown is None else self.cooldown,
            seed=self.seed,
            metric=self.metric,
            guardrail=self.guardrail,
            duration_s=self.duration,
        )

    def _arm_names(self) -> tuple[str, str]:
        first, second = self.arms
        if first.policy == second.policy:
            return first.name or f"{first.policy}-a", second.name or f"{second.policy}-b"
        return first.name or first.policy, second.name or second.policy
