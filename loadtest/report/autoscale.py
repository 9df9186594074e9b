"""An autoscaling study's answer, as a summary and as a page."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from msgspec.structs import asdict

from loadtest.report.axes import Axis, share_axis
from loadtest.report.charts import Mark, Series, line_chart
from loadtest.report.folder import StoredRun
from loadtest.report.manifest import manifest_table
from loadtest.report.page import Figure, Page, Section, Stat, Table
from loadtest.report.units import count, number, percent
from loadtest.studies.autoscale.findings import Autoscaling, Check, Outcome, Scaler
from loadtest.studies.autoscale.hpa import SYNC_S, Floats
from loadtest.studies.autoscale.manifests import FILES
from loadtest.studies.autoscale.rates import Course
from loadtest.studies.autoscale.signals import SIGNALS
from loadtest.studies.autoscale.study import Brief, Recommendation
from loadtest.studies.detail import Detail
from loadtest.studies.summary import summarize

POINTS = 360  # of a timeline
SHORT = 10  # cold starts; a part with fewer says little about scaling
RECOMMENDED, FRONTIER, MODELS = "Recommended", "Frontier", ("Full twin", "Rate-level model")  # in details.json
WAYS = (  # to apply each of the files
    ("With KEDA", "kubectl apply -f {}"),
    ("With prometheus-adapter", "kubectl apply -f {}"),
    ("With weir's chart", "helm upgrade RELEASE CHART --reuse-values -f {}"),
)

Lines = dict[str, list[tuple[float, float]]]


def summary(brief: Brief, answer: Recommendation, gpus: float, **context: Any) -> Autoscaling:
    """`gpus` is for one replica."""

    def outcome(name: str, scaler: Scaler | None, course: Course) -> Outcome:
        return Outcome(name=name, scaler=scaler, attainment=course.attainment, gpu_hours=gpus * course.replica_hours)

    scaler, scales, check = answer.scaler, answer.verdict != "fixed", None
    if answer.confirmed and answer.predicted:
        course = answer.confirmed.course
        twin, predicted = outcome("Full twin", scaler, course), outcome("Rate-level model", scaler, answer.predicted)
        check = Check(start_s=course.start * SYNC_S, duration_s=_seconds(course), twin=twin, rate_model=predicted)
        context |= asdict(summarize(answer.confirmed.records, brief.twin.settings, check.duration_s))
    context["attainment"] = answer.course.attainment
    found = Autoscaling(
        **context,
        kind="autoscale",
        simulated=True,
        policy=brief.twin.settings.policy,
        slo=str(brief.twin.settings.slo),
        verdict=answer.verdict,
        target_attainment=brief.target,
        cold_start_s=brief.cluster.cold_start_s,
        signal=scaler.signal if scales else None,
        threshold=scaler.threshold if scales else None,
        min_replicas=scaler.min_replicas,
        max_replicas=scaler.max_replicas,
        scale_down_window_s=scaler.scale_down_window_s if scales else None,
        gpu_hours=gpus * answer.course.replica_hours,
        basis="twin" if answer.in_twin else "rate_model",
        held_out_start_s=answer.course.start * SYNC_S,
        held_out_duration_s=_seconds(answer.course),
        fixed_replicas=answer.fixed_replicas,
        fixed_attainment=answer.fixed_course.attainment,
        fixed_gpu_hours=gpus * answer.fixed_course.replica_hours,
        alternatives=[outcome(name, *tried) for name, tried in answer.alternatives.items()],
        check=check,
        best_scaler=outcome("The best scaler", *answer.best),
        sudden_share=answer.sudden_share,
    )
    found.headline = headline(found)
    found.notes += _warnings(found)
    return found


def details(answer: Recommendation, gpus: float) -> dict[str, Detail]:
    """What the charts need, so that the page can be made again from the folder."""
    courses = {RECOMMENDED: answer.course}
    if answer.confirmed and answer.predicted and not answer.in_twin:
        courses |= dict(zip(MODELS, (answer.confirmed.course, answer.predicted), strict=True))
    frontier = sorted((gpus * course.replica_hours, course.attainment) for course in answer.frontier)
    curves = {name: _curves(course) for name, course in courses.items()} | {FRONTIER: {"attainment": frontier}}
    return {name: Detail(curves=each) for name, each in curves.items()}


def page(found: Autoscaling, stored: StoredRun) -> Page:
    in_twin, curves = found.basis == "twin", {name: each.curves for name, each in stored.details.items()}
    model = "the full twin" if in_twin else "the rate-level model"
    stats = [
        Stat("Attainment", percent(found.attainment), f"target {percent(found.target_attainment)}"),
        Stat("GPU-hours", number(found.gpu_hours), f"{number(found.fixed_gpu_hours)} for the smallest fixed fleet"),
        Stat("Replicas", _sizes(found), f"cold start {_span(found.cold_start_s)}"),
    ]
    if found.signal:
        stats.insert(0, Stat("Threshold", f"{found.threshold:g}", f"{SIGNALS[found.signal].label}, per replica"))
    sections = [
        Section("What to apply", [_to_apply(found)]),
        Section("Ways to scale", [_alternatives(found), _frontier(found, curves.get(FRONTIER, {}))]),
        Section("The held-out part", _timelines(found, curves, [RECOMMENDED], model)),
    ]
    if found.check:
        timelines = _timelines(found, curves, MODELS, "both models")
        sections.append(Section("Confirmation", [_check(found.check, whole=in_twin), *timelines]))
    sections.append(Section("How it was measured", [manifest_table(stored.manifest)]))
    return Page(
        title="weir autoscale",
        headline=found.headline,
        context=f"{found.workload} on {found.target} under {found.policy}, SLO {found.slo}, cold start"
        f" {_span(found.cold_start_s)}.",
        simulated=True,
        stats=stats,
        notes=found.notes,
        sections=sections,
        failures=found.failed_gates,
        certainty=f"Tuned on the first {_span(found.held_out_start_s)}; these figures are for the"
        f" {_span(found.held_out_duration_s)} after, by one run of {model}.",
    )


def headline(found: Autoscaling) -> str:
    result = f"{percent(found.attainment)} attainment on {number(found.gpu_hours)} GPU-hours"
    if found.signal is None:
        fleet = count(found.min_replicas, "replica")
        if found.attainment < found.target_attainment:
            return f"No threshold helps, and even a fixed fleet of {fleet} reaches only {result}."
        return f"No threshold helps: {_why_fixed(found)}. Run a fixed fleet of {fleet}, for {result}."
    rule = (
        f"{SIGNALS[found.signal].label} at {found.threshold:g} per replica, with a minimum of {found.min_replicas} "
        f"and a scale-down window of {found.scale_down_window_s} s"
    )
    fleet = count(found.fixed_replicas, "replica")
    if found.verdict == "steady":
        return f"A fixed fleet of {fleet} suffices for this load. To follow growth, scale on {rule}: {result}."
    saving = 1 - found.gpu_hours / found.fixed_gpu_hours
    return f"Scale on {rule}: {result}, {saving:.0%} fewer than a fixed fleet of {fleet}."


def _why_fixed(found: Autoscaling) -> str:
    """What the best scaler did. Bursts are blamed only if they hold more of the load than may miss."""
    assert found.best_scaler
    best, target = found.best_scaler, found.target_attainment
    did = f"takes {number(best.gpu_hours)} GPU-hours where a fixed fleet takes {number(found.fixed_gpu_hours)}"
    if best.attainment < target:
        did = f"reaches {percent(best.attainment)} attainment, short of {percent(target)}"
    return "bursts outrun the cold start, and " * ((found.sudden_share or 0) > 1 - target) + f"the best scaler {did}"


def _to_apply(found: Autoscaling) -> Table:
    rows = [("Replicas", _sizes(found))]
    if found.signal:
        rows += [
            ("Metric", found.query or f"sum({SIGNALS[found.signal].series})"),
            ("Threshold", f"{found.threshold:g} per replica"),
            ("Scale-down window", f"{found.scale_down_window_s} s"),
        ]
    rows += [(way, command.format(file)) for file, (way, command) in zip(FILES, WAYS, strict=True)]
    return Table("Settings and files", (), rows, "The files are in this run's folder. Apply one of the three.")


def _warnings(found: Autoscaling) -> list[str]:
    notes, target = [], found.target_attainment
    if found.attainment < target:
        notes.append(f"This misses the target of {percent(target)} on the held-out part.")
    if found.fixed_attainment < target:
        notes.append(f"No fixed fleet of up to {found.fixed_replicas} holds the target; see --max-replicas and --slo.")
    if found.check and found.basis != "twin" and found.check.twin.attainment < found.check.rate_model.attainment - 0.02:
        notes.append("The full twin did worse than the rate-level model predicted; leave a margin with --attainment.")
    if found.held_out_duration_s < SHORT * found.cold_start_s:
        notes.append("The workload lasts only a few cold starts. Give a longer one, or build days with --day-peak.")
    return notes


def _alternatives(found: Autoscaling) -> Table:
    header = ("By the rate-level model", "Threshold", "Replicas", "Window", "Attainment", "GPU-hours", "Against fixed")
    rows = []
    for each in found.alternatives:
        scaler, rule = each.scaler, ("-", "-", "-")
        if scaler and scaler.min_replicas == scaler.max_replicas:
            rule = "-", _sizes(scaler), "-"
        elif scaler:
            rule = f"{scaler.threshold:g}", _sizes(scaler), f"{scaler.scale_down_window_s} s"
        against = f"{each.gpu_hours / found.fixed_gpu_hours - 1:+.0%}"
        rows.append((each.name, *rule, percent(each.attainment), number(each.gpu_hours), against))
    caption = "On the held-out part. Perfect foresight is a floor: it knows the load, and its replicas start at once."
    return Table("Signals compared", header, rows, caption, terminal=True)


def _check(check: Check, *, whole: bool) -> Table:
    name = "The held-out part" if whole else f"The steepest {_span(check.duration_s)}, from {_span(check.start_s)}"
    rows = [(each.name, percent(each.attainment), number(each.gpu_hours)) for each in (check.twin, check.rate_model)]
    return Table("The recommendation in both models", (name, "Attainment", "GPU-hours"), rows, terminal=True)


def _frontier(found: Autoscaling, frontier: Lines) -> Figure:
    series = [Series("Best for each target", best) for best in frontier.values()]
    series += [Series(each.name, [(each.gpu_hours, each.attainment)], "dots") for each in found.alternatives]
    svg = line_chart(series, Axis("GPU-hours"), share_axis("Attainment"), [Mark("Target", y=found.target_attainment)])
    return Figure("Attainment against GPU-hours", svg, "On the held-out part, by the rate-level model.")


def _curves(course: Course) -> Lines:
    """Against seconds."""
    edges = np.arange(0, len(course.offered), ceil(len(course.offered) / POINTS))

    def points(values: Floats, per: Floats | float = 1.0) -> list[tuple[float, float]]:
        totals, weights = np.add.reduceat(values, edges), np.add.reduceat(per * np.ones_like(values), edges)
        return [
            (float(at * SYNC_S), round(float(t / w), 4)) for at, t, w in zip(edges, totals, weights, strict=True) if w
        ]

    return {
        "ready": points(course.ready),
        "paid": points(course.paid),
        "attainment": points(course.good, course.offered),
        "offered": points(course.offered, SYNC_S),
        "good": points(course.good, SYNC_S),
    }


def _timelines(found: Autoscaling, curves: dict[str, Lines], names: Sequence[str], model: str) -> list[Table | Figure]:
    """None for a folder that does not have them."""
    if not all(name in curves for name in names):
        return []
    first = names[0]
    unit_s, time = (3600, Axis("Hours")) if curves[first]["ready"][-1][0] > 7200 else (60, Axis("Minutes"))

    def points(name: str, curve: str) -> list[tuple[float, float]]:
        return [(at / unit_s, value) for at, value in curves[name][curve]]

    replicas = [Series(name, points(name, "ready")) for name in names]
    replicas.append(Series("Paid for", points(first, "paid"), "dashed"))
    shares = [Series(name, points(name, "attainment")) for name in names]
    load = [Series("Offered", points(first, "offered")), Series("Good", points(first, "good"))]
    fleet, target = Mark("Fixed fleet", y=found.fixed_replicas), Mark("Target", y=found.target_attainment)
    return [
        Figure(
            "Replicas over time",
            line_chart(replicas, time, Axis("Replicas", whole=True), [fleet]),
            f"By {model}. Starting and draining replicas are paid for.",
        ),
        Figure("Load over time", line_chart(load, time, Axis("Requests/s"))),
        Figure("Attainment over time", line_chart(shares, time, share_axis("Attainment"), [target])),
    ]


def _sizes(scaler: Scaler | Autoscaling) -> str:
    least, most = scaler.min_replicas, scaler.max_replicas
    return str(least) if least == most else f"{least} to {most}"


def _seconds(course: Course) -> float:
    return len(course.offered) * SYNC_S


def _span(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 3600 else (60, "min") if seconds >= 900 else (1, "s")
    return f"{seconds / size:.3g} {unit}"
