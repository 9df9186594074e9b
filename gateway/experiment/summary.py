"""An experiment as the admin API, the dashboard and the command show it."""

import time

import msgspec

from gateway.experiment.history import Experiment, Status
from gateway.experiment.runner import Experiments
from gateway.experiment.switchback.interval import CONFIDENCE, MIN_PAIRS, Estimate
from gateway.experiment.switchback.plan import Plan
from gateway.experiment.switchback.results import ArmResult, Contrast, SliceResult

RECENT_SLICES = 60


def summarize(experiment: Experiment, experiments: Experiments) -> dict[str, object]:
    now, failures = time.time(), experiments.background.failures.values()
    status, plan, results = experiment.status, experiment.status.plan, experiment.results(now)
    arms, comparison = [results.arm(0), results.arm(1)], results.compare()
    deciding = comparison.attainment if plan.metric == "attainment" else comparison.goodput_rps
    current = status.arm_at(now) if experiment is experiments.history.in_force() else None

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
        "slices": [_slice(plan, result) for result in results.latest(RECENT_SLICES)],
        "errors": [f for f in failures if f.task.startswith("experiment") and f.time >= status.started],
    }


def _slice(plan: Plan, result: SliceResult) -> dict[str, object]:
    number, offered, good, unfinished = result
    start, arm = number * plan.slice_s, plan.arms[plan.arm_of(number)].name
    return {"start": start, "arm": arm, "requests": offered, "good": good, "unfinished": unfinished}


def _finding(status: Status, arms: list[ArmResult], comparison: Contrast, deciding: Estimate) -> str:
    if status.state == "guardrail" and status.breached is not None:
        name, floor = arms[status.breached].name, 100 * (status.plan.guardrail or 0)
        return f"The guardrail stopped {name}: its attainment fell below {floor:g}%."
    if deciding.estimate is None or deciding.low is None or deciding.high is None:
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
