"""Which arm is in force when. Slices count from the clock's zero, so gateways agree without talking."""

from collections.abc import Mapping
from dataclasses import replace
from hashlib import blake2b
from typing import Literal

import msgspec

from gateway.core.durations import parse_wait
from gateway.core.settings import Settings, Shedding

Metric = Literal["attainment", "goodput"]
Weights = Mapping[str, Mapping[str, float]]  # by model and pool


class Arm(msgspec.Struct, frozen=True, omit_defaults=True):
    """A policy with its settings, or a pool. None leaves a setting as configured."""

    name: str
    policy: str | None = None
    shedding: Shedding | None = None
    max_inflight: int | None = None
    max_queue: int | None = None
    queue_timeout: float | None = None
    session_wait: str | None = None  # as text, since JSON has no infinity

    def over(self, settings: Settings) -> Settings:
        given = {name: getattr(self, name) for name in ARM_SETTINGS}
        given["session_wait"] = self.session_wait and parse_wait(self.session_wait)
        return replace(settings, **{name: value for name, value in given.items() if value is not None})


ARM_SETTINGS = tuple(name for name in Arm.__struct_fields__ if name != "name")


class Split(msgspec.Struct, frozen=True):
    """The arms are two of this model's pools, and divide what the two are configured to get in this ratio."""

    model: str
    weights: tuple[float, float]

    @property
    def shares(self) -> tuple[float, float]:
        first, second = self.weights
        return first / (first + second), second / (first + second)


class Plan(msgspec.Struct, frozen=True, omit_defaults=True):
    """Slices 2k and 2k+1 are a pair: each arm gets one of them, in random order. With a `split`, both run at once."""

    name: str
    arms: tuple[Arm, Arm]
    slice_s: float
    washout_s: float  # left out after a switch, while the other arm's work drains
    cooldown_s: float  # left out before a switch, since those requests end under the other arm
    seed: int = 0
    metric: Metric = "attainment"
    guardrail: float | None = None
    duration_s: float | None = None
    split: Split | None = None

    @property
    def model(self) -> str | None:
        """Whose weights it sets. None if it sets the policy, for all models."""
        return self.split.model if self.split else None

    @property
    def subject(self) -> tuple[str, ...]:
        """An arm that is kept replaces the one kept before it for the same subject."""
        return (self.split.model, *sorted(arm.name for arm in self.arms)) if self.split else ()

    @property
    def measured_s(self) -> float:
        return self.slice_s - self.washout_s - self.cooldown_s

    def slice_at(self, time: float) -> int:
        return int(time // self.slice_s)

    def arm_of(self, number: int) -> int:
        """The index of the arm that has slice `number`."""
        if self.split:
            return number % 2
        coin = blake2b(b"%d/%d" % (self.seed, number // 2), digest_size=1).digest()[0]
        return (coin + number) % 2

    def arm_at(self, time: float) -> Arm:
        return self.arms[self.arm_of(self.slice_at(time))]

    def window(self, number: int) -> tuple[float, float]:
        """The measured part of a slice. It is the same when an arm follows itself, which keeps slices alike."""
        return number * self.slice_s + self.washout_s, (number + 1) * self.slice_s - self.cooldown_s

    def measured_slice(self, time: float) -> int | None:
        """The slice that a request arriving at `time` counts toward, or None if it is left out."""
        number, offset = divmod(time, self.slice_s)
        return int(number) if self.washout_s <= offset < self.slice_s - self.cooldown_s else None
