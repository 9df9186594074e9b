"""The experiments a gateway knows of, and how they start, end and merge with other gateways' copies.

At most one runs. Every copy converges because, of two versions of an experiment, all gateways keep the same one.
"""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from gateway.core.errors import InputError
from gateway.core.settings import Settings
from gateway.experiment.switchback.ledger import Ledger
from gateway.experiment.switchback.plan import ARM_SETTINGS, Arm, Plan
from gateway.experiment.switchback.results import Results

HISTORY = 20
MAX_SLICES = 5000

State = Literal["running", "stopped", "finished", "guardrail", "promoted"]


class Conflict(InputError):
    """The request is well formed, but the experiments' state does not allow it."""


class Status(msgspec.Struct, frozen=True):
    """The part of an experiment that all gateways share. Times are Unix times."""

    id: str
    plan: Plan
    started: float
    configured: bool = False  # started by the config file or flags, not the API
    state: State = "running"
    ended: float | None = None
    breached: int | None = None  # the arm that the guardrail stopped
    kept: int | None = None  # the arm that stays in force after the end
    replaced: str = ""  # the configured routing that `kept` stands in for
    revision: int = 0
    changed: float = 0.0

    @property
    def rank(self) -> tuple[int, float, float]:
        return self.revision, self.changed, -self.started

    @property
    def deadline(self) -> float:
        longest = MAX_SLICES * self.plan.slice_s
        return self.started + min(self.plan.duration_s or longest, longest)

    def arm_at(self, now: float) -> Arm | None:
        if self.state == "running":
            return self.plan.arm_at(now)
        return None if self.kept is None else self.plan.arms[self.kept]


@dataclass
class Experiment:
    status: Status
    own: Ledger
    others: dict[str, Ledger] = field(default_factory=dict)  # by gateway, past ones included

    def results(self, now: float) -> Results:
        status = self.status
        return Results(status.plan, [self.own, *self.others.values()], status.started, status.ended or now, now)

    def change(self, now: float, **changes: object) -> None:
        """Any change ends an experiment that is still running."""
        old = self.status
        self.status = msgspec.structs.replace(
            old, **{"ended": old.ended or now, **changes}, revision=old.revision + 1, changed=now
        )


class History:
    def __init__(self) -> None:
        self.experiments: dict[str, Experiment] = {}
        self._routing = ""
        self._routing_since = 0.0

    def newest_first(self) -> list[Experiment]:
        return sorted(self.experiments.values(), key=lambda e: (e.status.started, e.status.id), reverse=True)

    def running(self) -> Experiment | None:
        return next((e for e in self.newest_first() if e.status.state == "running"), None)

    def in_force(self) -> Experiment | None:
        """The one that runs, else the last that left an arm in force."""
        return self.running() or self._last_kept()

    def merge(self, status: Status, now: float) -> Experiment:
        experiment = self.experiments.setdefault(status.id, Experiment(status, Ledger(since=now)))
        if status.rank > experiment.status.rank:
            experiment.status = status
        return experiment

    def note_routing(self, settings: Settings, now: float) -> None:
        routing = ",".join(f"{name}={getattr(settings, name)}" for name in ARM_SETTINGS)
        if routing != self._routing:
            self._routing, self._routing_since = routing, now

    def stop(self, experiment: Experiment, now: float) -> None:
        """End it, or withdraw the arm that it left in force."""
        state = experiment.status.state
        experiment.change(now, state="stopped" if state in ("running", "promoted") else state, kept=None)

    def promote(self, experiment: Experiment, arm: int, now: float) -> None:
        running = self.running()
        if running and running is not experiment:
            raise Conflict(f"experiment {running.status.id} is running; stop it first")
        experiment.change(now, state="promoted", kept=arm, replaced=self._routing)

    def review(self, now: float) -> list[str]:
        """End what should have ended, and return the ids of old experiments that were dropped."""
        running = self.running()
        if running:
            self._guard(running, now)
        for experiment in self.experiments.values():
            status = experiment.status
            overtaken = status.state == "running" and experiment is not running
            reconfigured = status.replaced != self._routing and status.changed < self._routing_since
            if overtaken or (status.kept is not None and reconfigured):
                self.stop(experiment, now)
        dropped = [e.status.id for e in self.newest_first()[HISTORY:] if e is not self._last_kept()]
        for id in dropped:
            del self.experiments[id]
        return dropped

    def _last_kept(self) -> Experiment | None:
        keeping = [e for e in self.experiments.values() if e.status.kept is not None]
        return max(keeping, key=lambda e: e.status.changed, default=None)

    def _guard(self, experiment: Experiment, now: float) -> None:
        breached = experiment.results(now).breach()
        if breached is not None:
            experiment.change(now, state="guardrail", breached=breached, kept=1 - breached, replaced=self._routing)
        elif now >= experiment.status.deadline:
            experiment.change(now, state="finished")
