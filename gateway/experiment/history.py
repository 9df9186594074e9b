"""The experiments a gateway knows of, and how they start, end and merge with other gateways' copies.

At most one runs. Every copy converges because, of two versions of an experiment, all gateways keep the same one.
"""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from gateway.core.errors import InputError
from gateway.core.settings import Settings
from gateway.experiment.split.results import SplitResults
from gateway.experiment.switchback.ledger import Ledger
from gateway.experiment.switchback.plan import ARM_SETTINGS, Arm, Plan, Weights
from gateway.experiment.switchback.results import Results

HISTORY = 20
MAX_SLICES = 5000
_SESSION_WAIT = Settings().session_wait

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
    replaced: str = ""  # the configured routing that `kept`, or a running split, stands in for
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
            return None if self.plan.split else self.plan.arm_at(now)
        return None if self.kept is None else self.plan.arms[self.kept]

    def over(self, weights: Weights) -> Weights:
        """Divide what a split's two pools get. A gateway whose configuration lacks either leaves all as it is."""
        split, names = self.plan.split, [arm.name for arm in self.plan.arms]
        if not split or not weights.get(split.model, {}).keys() >= set(names):
            return weights
        pools = weights[split.model]
        shares = split.shares if self.kept is None else (1 - self.kept, self.kept)
        total = sum(pools[name] for name in names)
        return {**weights, split.model: {**pools, **{n: total * s for n, s in zip(names, shares, strict=True)}}}


@dataclass(eq=False)
class Experiment:
    status: Status
    own: Ledger
    others: dict[str, Ledger] = field(default_factory=dict)  # by gateway, past ones included

    def results(self, now: float) -> Results:
        status = self.status
        kind = SplitResults if status.plan.split else Results
        return kind(status.plan, [self.own, *self.others.values()], status.started, status.ended or now, now)

    def change(self, now: float, **changes: object) -> None:
        """Any change ends an experiment that is still running."""
        old = self.status
        self.status = msgspec.structs.replace(
            old, **{"ended": old.ended or now, **changes}, revision=old.revision + 1, changed=now
        )


class History:
    def __init__(self) -> None:
        self.experiments: dict[str, Experiment] = {}
        self._routing: dict[str | None, str] = {}  # as configured: each model's weights, and under None the policy
        self._routing_since: dict[str | None, float] = {}
        self._configured = 0.0  # when the first configuration came

    def newest_first(self) -> list[Experiment]:
        return sorted(self.experiments.values(), key=lambda e: (e.status.started, e.status.id), reverse=True)

    def running(self) -> Experiment | None:
        return next((e for e in self.newest_first() if e.status.state == "running"), None)

    def in_force(self) -> list[Experiment]:
        """For each subject the one that runs, else the last that left an arm in force. Later ones lie over earlier."""
        if not (running := self.running()):
            return self._last_kept()
        return [*(e for e in self._last_kept() if e.status.plan.subject != running.status.plan.subject), running]

    def begin(self, id: str, plan: Plan, now: float, configured: bool = False) -> Experiment:
        return self.merge(Status(id, plan, now, configured, replaced=self._replaces(plan) if plan.split else ""), now)

    def merge(self, status: Status, now: float) -> Experiment:
        experiment = self.experiments.setdefault(status.id, Experiment(status, Ledger(since=now)))
        if status.rank > experiment.status.rank:
            experiment.status = status
        return experiment

    def note_routing(self, settings: Settings, weights: Weights, now: float) -> None:
        routing: dict[str | None, str] = {
            model: ",".join(f"{pool}={weight:g}" for pool, weight in sorted(pools.items()))
            for model, pools in weights.items()
        }
        # Release 0.1.0 stores this text without session_wait, so its default goes unsaid.
        names = (name for name in ARM_SETTINGS if name != "session_wait" or settings.session_wait != _SESSION_WAIT)
        routing[None] = ",".join(f"{name}={getattr(settings, name)}" for name in names)
        self._routing_since |= {model: now for model, _ in routing.items() ^ self._routing.items()}
        self._routing, self._configured = routing, self._configured or now

    def stop(self, experiment: Experiment, now: float) -> None:
        """End it, or withdraw the arm that it left in force."""
        state = experiment.status.state
        experiment.change(now, state="stopped" if state in ("running", "promoted") else state, kept=None)

    def promote(self, experiment: Experiment, arm: int, now: float) -> None:
        running = self.running()
        if running and running is not experiment:
            raise Conflict(f"experiment {running.status.id} is running; stop it first")
        experiment.change(now, state="promoted", kept=arm, replaced=self._replaces(experiment.status.plan))

    def review(self, now: float) -> list[str]:
        """End what should have ended, and return the ids of old experiments that were dropped."""
        running = self.running()
        if running:
            self._guard(running, now)
        for experiment in self.experiments.values():
            status = experiment.status
            overtaken = status.state == "running" and experiment is not running
            stands_in = status.kept is not None or (status.state == "running" and status.plan.split)
            if overtaken or (stands_in and self._reconfigured(status)):
                self.stop(experiment, now)
        dropped = [e.status.id for e in self.newest_first()[HISTORY:] if e not in self._last_kept()]
        for id in dropped:
            del self.experiments[id]
        return dropped

    def _last_kept(self) -> list[Experiment]:
        keeping = sorted((e for e in self.experiments.values() if e.status.kept is not None), key=_changed)
        return sorted({e.status.plan.subject: e for e in keeping}.values(), key=_changed)

    def _replaces(self, plan: Plan) -> str:
        return self._routing.get(plan.model, "")

    def _reconfigured(self, status: Status) -> bool:
        since = self._routing_since.get(status.plan.model, self._configured)
        return status.replaced != self._replaces(status.plan) and (status.changed or status.started) < since

    def _guard(self, experiment: Experiment, now: float) -> None:
        breached = experiment.results(now).breach()
        if breached is not None:
            replaced = self._replaces(experiment.status.plan)
            experiment.change(now, state="guardrail", breached=breached, kept=1 - breached, replaced=replaced)
        elif now >= experiment.status.deadline:
            experiment.change(now, state="finished")


def _changed(experiment: Experiment) -> float:
    return experiment.status.changed
