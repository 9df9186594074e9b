"""An experiment as the config file, the flags and the admin API describe it."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, PlainSerializer, ValidationInfo, field_validator, model_validator

from gateway.config.values import ConfigSection, Duration, Name, PolicyName, Timeout, Wait
from gateway.core.durations import format_duration, format_wait
from gateway.core.errors import InputError
from gateway.core.settings import Shedding
from gateway.experiment.switchback.plan import Arm, Metric, Plan, Split, Weights

SHORTEST_SLICE = 0.1
LONGEST_SLICE = 86400.0
WASHOUT_SHARE = 0.2
POLICY_SLICE = 60.0
POOL_SLICE = 10.0
_PAIRS = {
    "arms": "arms, as in round-robin,slack",
    "pools": "pools, as in stable,canary",
    "split": "weights, as in 90,10",
}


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
Weight = Annotated[float, Field(ge=0.001, le=1e6)]


class ExperimentSpec(ConfigSection):
    arms: tuple[ArmEntry, ArmEntry] | None = None
    pools: tuple[Name, Name] | None = None  # the second is the canary
    split: tuple[Weight, Weight] | None = None
    model: Name | None = None
    name: Name | None = None
    slice: Duration | None = None
    washout: Duration | None = None
    cooldown: Duration | None = None
    guardrail: float | None = Field(None, gt=0, le=1)
    duration: Timeout | None = None
    metric: Metric = "attainment"
    seed: int = Field(0, ge=0, lt=2**53)

    @field_validator("arms", "pools", "split", mode="before")
    @classmethod
    def _two(cls, value: object, info: ValidationInfo) -> object:
        pair = [part.strip() for part in value.split(",")] if isinstance(value, str) else value
        if isinstance(pair, list | tuple) and len(pair) != 2:
            raise ValueError(f"an experiment has two {_PAIRS[info.field_name or '']}; this has {len(pair)}")
        return pair

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.arms) == bool(self.pools):
            raise ValueError("give either arms, as in round-robin,slack, or pools, as in stable,canary")
        if self.slice is not None and not SHORTEST_SLICE <= self.slice <= LONGEST_SLICE:
            raise ValueError(
                f"a slice lasts from {format_duration(SHORTEST_SLICE)} to {format_duration(LONGEST_SLICE)}"
            )
        if self.pools:
            if self.washout or self.cooldown or self.seed or self.metric != "attainment":
                raise ValueError("washout, cooldown, seed and metric are for a test of policies, not of pools")
            if self.pools[0] == self.pools[1]:
                raise ValueError("give two different pools")
            return self
        if self.split or self.model:
            raise ValueError("split and model are for a test of pools, not of policies")
        plan = self.plan()
        if plan.measured_s <= 0:
            raise ValueError("washout and cooldown leave nothing to measure; make them shorter than the slice")
        if plan.arms[0].name == plan.arms[1].name:
            raise ValueError(f"both arms are named {plan.arms[0].name!r}; give them different names")
        return self

    def plan(self, weights: Weights | None = None) -> Plan:
        """A test of pools needs the configured `weights`, and raises InputError if they do not allow it."""
        if self.pools:
            arms, slice_s, washout = (Arm(self.pools[0]), Arm(self.pools[1])), self.slice or POOL_SLICE, 0.0
        else:
            arms, slice_s = self._policies(), self.slice or POLICY_SLICE
            washout = slice_s * WASHOUT_SHARE if self.washout is None else self.washout
        return Plan(
            name=self.name or " vs ".join(arm.name for arm in arms),
            arms=arms,
            slice_s=slice_s,
            washout_s=washout,
            cooldown_s=min(washout, (slice_s - washout) / 4) if self.cooldown is None else self.cooldown,
            seed=self.seed,
            metric=self.metric,
            guardrail=self.guardrail,
            duration_s=self.duration,
            split=self._split(*self.pools, weights or {}) if self.pools else None,
        )

    def _policies(self) -> tuple[Arm, Arm]:
        assert self.arms
        ends = ("-a", "-b") if self.arms[0].policy == self.arms[1].policy else ("", "")
        first, second = (
            Arm(**{**arm.model_dump(), "name": arm.name or arm.policy + end})
            for arm, end in zip(self.arms, ends, strict=True)
        )
        return first, second

    def _split(self, stable: str, canary: str, weights: Weights) -> Split:
        models = [name for name, pools in weights.items() if stable in pools and canary in pools]
        if self.model:
            models = [name for name in models if name == self.model]
        if not models:
            subject = f"the model {self.model} does not list" if self.model else "no model lists"
            raise InputError(f"{subject} both {stable} and {canary} under its pools; a weight of 0 will do")
        if len(models) > 1:
            raise InputError(f"{' and '.join(models)} list both pools; name one as the experiment's model")
        configured = weights[models[0]][stable], weights[models[0]][canary]
        if not any(configured):
            raise InputError(f"neither {stable} nor {canary} has any weight, so there is no traffic to split")
        if not self.split and not all(configured):
            idle = canary if configured[0] else stable
            raise InputError(
                f"{idle} has no weight, so it would get no traffic; give the experiment a split, as in 90,10"
            )
        return Split(models[0], self.split or (float(configured[0]), float(configured[1])))
