"""An experiment as the admin API, the dashboard and the command show it."""

import time

import msgspec

from gateway.background import TaskFailure
from gateway.experiment.history import Experiment, State, Status
from gateway.experiment.runner import Experiments
from gateway.experiment.switchback.interval import CONFIDENCE, MIN_PAIRS, Estimate
from gateway.experiment.switchback.plan import Metric
from gateway.experiment.switchback.results import ArmResult, Contrast

RECENT_SLICES = 60


class ArmDifference(msgspec.Struct):
    """The second arm minus the first. The first fields repeat those of the metric that decides."""

    metric: Metric
    estimate: float | None
    low: float | None
    high: float | None
    confidence: float
    pairs: int
    attainment: Estimate
    goodput_rps: Estimate


class SliceSummary(msgspec.Struct):
    start: float
    arm: str
    requests: int
    good: int
    unfinished: int


class ExperimentSummary(msgspec.Struct):
    id: str
    name: str
    state: State
    started: float
    ended: float | None
    slice_s: float
    washout_s: float
    cooldown_s: float
    guardrail: float | None
    arms: list[ArmResult]
    difference: ArmDifference
    winner: str | None
    current_arm: str | None  # in force now: the slice's while it runs, then the one promoted or left by the guardrail
    stopped_arm: str | None
    finding: str
    slices: list[SliceSummary]
    errors: list[TaskFailure]  # of the tasks that run it on this gateway


def summarize(experiment: Experiment, experiments: Experiments) -> ExperimentSummary:
    now, failures = time.time(), experiments.background.failures.values()
    status, plan, results = experiment.status, experiment.status.plan, experiment.results(now)
    arms, comparison = [results.arm(0), results.arm(1)], results.compare()
    deciding = comparison.attainment if plan.metric == "attainment" else comparison.goodput_rps
    current = status.arm_at(now) if experiment is experiments.history.in_force() else None

    def name(arm: int | None) -> str | None:
        return None if arm is None else plan.arms[arm].name

    return ExperimentSummary(
        id=status.id,
        name=plan.name,
        state=status.state,
        started=status.started,
        ended=status.ended,
        slice_s=plan.slice_s,
        washout_s=plan.washout_s,
        cooldown_s=plan.cooldown_s,
        guardrail=plan.guardrail,
        arms=arms,
        difference=ArmDifference(
            metric=plan.metric,
            **msgspec.structs.asdict(deciding),
            confidence=CONFIDENCE,
            pairs=comparison.pairs,
            attainment=comparison.attainment,
            goodput_rps=comparison.goodput_rps,
        ),
        winner=name(comparison.winner),
        current_arm=current.name if current else None,
        stopped_arm=name(status.breached),
        finding=_finding(status, arms, comparison, deciding),
        slices=[
            SliceSummary(s.number * plan.slice_s, arms[plan.arm_of(s.number)].name, s.offered, s.good, s.unfinished)
            for s in results.latest(RECENT_SLICES)
        ],
        errors=[f for f in failures if f.task.startswith("experiment") and f.time >= status.started],
    )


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
