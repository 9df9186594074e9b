"""An experiment as the admin API, the dashboard and the command show it."""

import time

import msgspec

from gateway.experiment.history import Experiment, Status
from gateway.experiment.runner import Experiments
from gateway.experiment.switchback.interval import CONFIDENCE, MIN_PAIRS, Estimate
from gateway.experiment.switchback.plan import Plan
from gateway.experiment.switchback.results import ArmResult, Contrast, SliceResult
from gateway.live_settings import LiveSettings

RECENT_SLICES = 60
UNEQUAL_LOAD = 1.1


def summarize(experiment: Experiment, experiments: Experiments) -> dict[str, object]:
    now, failures = time.time(), experiments.background.failures.values()
    status, plan, results = experiment.status, experiment.status.plan, experiment.results(now)
    arms, comparison = [results.arm(0), results.arm(1)], results.compare()
    deciding = comparison.attainment if plan.metric == "attainment" else comparison.goodput_rps
    current = status.arm_at(now) if experiment in experiments.history.in_force() else None

    def name(arm: int | None) -> str | None:
        return None if arm is None else plan.arms[arm].name

    return {
        "id": status.id,
        "name": plan.name,
        "state": status.state,
        "started": status.started,
        "ended": status.ended,
        "slice_s": plan.slice_s,
        "washout_s": plan.washout_s,
        "cooldown_s": plan.cooldown_s,
        "guardrail": plan.guardrail,
        "model": plan.model,
        "split": plan.split.shares if plan.split else None,
        "arms": arms,
        "difference": {  # the second arm minus the first
            "metric": plan.metric,
            **msgspec.structs.asdict(deciding),
            "confidence": CONFIDENCE,
            "pairs": comparison.pairs,
            "attainment": comparison.attainment,
            "goodput_rps": comparison.goodput_rps,
        },
        "winner": name(comparison.winner),
        # In force now: the slice's while it runs, then the one promoted or left by the guardrail.
        "current_arm": current.name if current else None,
        "stopped_arm": name(status.breached),
        "finding": _finding(status, arms, comparison, deciding),
        "warnings": _unequal_load(plan, experiments.settings) if status.state == "running" else [],
        "slices": [_slice(plan, result) for result in results.latest(RECENT_SLICES)],
        "errors": [f for f in failures if f.task.startswith("experiment") and f.time >= status.started],
    }


def _slice(plan: Plan, result: SliceResult) -> dict[str, object]:
    number, offered, good, unfinished = result
    start, arm = (number // 2 if plan.split else number) * plan.slice_s, plan.arms[plan.arm_of(number)].name
    return {"start": start, "arm": arm, "requests": offered, "good": good, "unfinished": unfinished}


def _unequal_load(plan: Plan, settings: LiveSettings) -> list[str]:
    if not plan.split:
        return []
    names = [arm.name for arm in plan.arms]
    sizes = [settings.replicas(plan.split.model, name) for name in names]
    if not all(sizes):
        return [f"{name} has no usable replica." for name, size in zip(names, sizes, strict=True) if not size]
    loads = [share / size for share, size in zip(plan.split.shares, sizes, strict=True)]
    if max(loads) <= UNEQUAL_LOAD * min(loads):
        return []
    return [
        f"{names[loads[1] > loads[0]]} carries {max(loads) / min(loads):.1f} times the other pool's load for each "
        f"replica, so the result also measures load. A split of {sizes[0]},{sizes[1]} would even it."
    ]


def _finding(status: Status, arms: list[ArmResult], comparison: Contrast, deciding: Estimate) -> str:
    if status.state == "guardrail" and status.breached is not None:
        name, floor = arms[status.breached].name, 100 * (status.plan.guardrail or 0)
        return f"The guardrail stopped {name}: its attainment fell below {floor:g}%."
    if deciding.estimate is None or deciding.low is None or deciding.high is None:
        if status.plan.split:
            return f"No winner: too few independent sessions and slices for an interval ({comparison.pairs} slices)."
        return f"No winner: an interval needs {MIN_PAIRS} pairs of slices with traffic, and has {comparison.pairs}."
    scale, unit = (100, "points of attainment") if status.plan.metric == "attainment" else (1, "good requests/s")
    ahead = int(deciding.estimate >= 0)
    low, high = sorted((scale if ahead else -scale) * bound for bound in (deciding.low, deciding.high))
    lead = f"{abs(deciding.estimate) * scale:.1f} {unit} ({CONFIDENCE:.0%} interval {low:.1f} to {high:.1f})"
    if comparison.winner is not None:
        return f"{arms[ahead].name} wins by {lead}."
    if status.plan.metric == "attainment" and all((arm.attainment or 0) > 0.995 for arm in arms):
        return "No winner: both arms serve nearly every request well, so the load is too light to tell."
    return f"No winner: {arms[ahead].name} leads by {lead}."
