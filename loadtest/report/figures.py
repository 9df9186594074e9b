"""The charts of a report. A run keeps its colour from one chart to the next."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from gateway.core.slo import Slo
from loadtest.report.axes import Axis, millis_axis, share_axis
from loadtest.report.charts import COLOURS, GREY, RED, Bars, Mark, Series, bar_chart, colour, line_chart
from loadtest.report.page import Figure
from loadtest.report.tables import prompt_sizes
from loadtest.report.units import millis, number
from loadtest.studies.detail import Detail, TimeBin
from loadtest.studies.results import ComparedArm, Point, Result, Sweep

OFFERED, GOODPUT = Axis("Offered load, requests/s"), Axis("Goodput, requests/s")
THROUGHPUT = Axis("Throughput, output tokens/s")
MISSES = {
    "ttft": ("TTFT too long", COLOURS[5]),
    "tpot": ("TPOT too long", COLOURS[4]),
    "e2e": ("E2E too long", COLOURS[6]),
    "refused": ("Refused", GREY),
    "failed": ("Failed", RED),
    "cancelled": ("Cancelled late", COLOURS[7]),
}


class Shown(NamedTuple):
    result: Result
    detail: Detail


def goodput_chart(series: Sequence[Series], marks: Sequence[Mark] = ()) -> str:
    """Goodput against offered load, under the diagonal on which every request is good."""
    if not (points := [point for each in series for point in each.points]):
        return ""
    reach = min(max(x for x, _ in points), 1.15 * max(y for _, y in points))
    return line_chart([*series, Series("all good", [(0, 0), (reach, reach)], "dashed", GREY)], OFFERED, GOODPUT, marks)


def repeats_figure(arms: Sequence[ComparedArm]) -> Figure:
    agents = bool(arms[0].agents)
    series = [
        Series(arm.name, list(enumerate(arm.output_rates if agents else arm.goodputs, 1)), "both") for arm in arms
    ]
    chart = line_chart(series, Axis("Repeat", whole=True), THROUGHPUT if agents else GOODPUT)
    return Figure(f"{'Output' if agents else 'Goodput'} in each repeat", chart)


def load_figures(runs: Sequence[Shown]) -> list[Figure]:
    """A run has one load, so its slices of time stand in for load points."""
    goodput = [Series(r.name, [(s.offered_rps, s.goodput_rps) for s in _slices(d)], "dots") for r, d in runs]
    latency = [
        Series(r.name, [(s.e2e_p95_ms, s.output_tokens_per_s) for s in _slices(d) if s.e2e_p95_ms], "dots")
        for r, d in runs
    ]
    caption = "Each dot is a slice of a run's time." + _repeats_words(runs, " They are from all {}.")
    charts = {
        "Goodput against offered load": goodput_chart(goodput),
        "Throughput against p95 latency": line_chart(latency, millis_axis("E2E p95"), THROUGHPUT),
    }
    return [Figure(title, chart, caption * bool(chart)) for title, chart in charts.items()]


def sweep_figures(sweeps: Sequence[tuple[str, Sweep]], slo: Slo) -> list[Figure]:
    def curves(x: Callable[[Point], float | None], y: Callable[[Point], float]) -> list[Series]:
        return [Series(name, [(at, y(p)) for p in sweep.points if (at := x(p))], "both") for name, sweep in sweeps]

    if all(sweep.axis == "agents" for _, sweep in sweeps):  # their rate falls again once the cache overflows
        most = _sweep_marks(sweeps, lambda point: point.load)
        shown: dict[Axis, Callable[[Point], float]] = {
            Axis("Turns a minute"): lambda point: point.turns_per_min or 0.0,
            share_axis("Attainment"): lambda point: point.attainment,
            share_axis("Cache hits"): lambda point: point.cache_hit_rate or 0.0,
            share_axis("Time held"): lambda point: point.waiting_share or 0.0,
        }
        return [
            Figure(f"{axis.label} by agents", line_chart(curves(lambda p: p.load, y), Axis("Agents"), axis, most))
            for axis, y in shown.items()
        ]
    marks = _sweep_marks(sweeps, lambda point: point.rate_rps)
    goodput = curves(lambda point: point.rate_rps, lambda point: point.goodput_rps)
    repeats = [
        Series("", [(p.rate_rps, each) for p in sweep.points for each in p.goodputs], "dots", colour(index), faint=True)
        for index, (_, sweep) in enumerate(sweeps)
    ]
    attainment = curves(lambda point: point.rate_rps, lambda point: point.attainment)
    if len(sweeps) == 1:
        by_tokens = [(point.rate_rps, point.token_attainment) for point in sweeps[0][1].points]
        attainment = [Series("by requests", attainment[0].points, "both"), Series("by tokens", by_tokens, "both")]
    by_ttft = curves(lambda point: point.ttft_ms.p95, lambda point: point.output_tokens_per_s)
    by_tpot = curves(lambda point: point.tpot_ms.p95, lambda point: point.output_tokens_per_s)
    return [
        Figure(
            "Goodput against offered load",
            goodput_chart([*goodput, *repeats], marks),
            "The line joins the median runs; faint dots are all repeats. At the knee, goodput stops following load.",
        ),
        Figure("Attainment against offered load", line_chart(attainment, OFFERED, share_axis("Attainment"), marks)),
        Figure(
            "Throughput against p95 TTFT", line_chart(by_ttft, millis_axis("TTFT p95"), THROUGHPUT, _limit(slo, "ttft"))
        ),
        Figure(
            "Throughput against p95 TPOT", line_chart(by_tpot, millis_axis("TPOT p95"), THROUGHPUT, _limit(slo, "tpot"))
        ),
    ]


def latency_figures(runs: Sequence[Shown], slo: Slo) -> list[Figure]:
    def distribution(name: str, values: Callable[[Detail], list[float]]) -> Figure:
        def curve(detail: Detail) -> list[tuple[float, float]]:
            return [(ms, rank / 100 * detail.served_share) for rank, ms in enumerate(values(detail))]

        curves = [Series(result.name, curve(detail)) for result, detail in runs]
        for index, run in enumerate(runs):
            curves += [Series("", curve(each), colour=colour(index), faint=True) for each in run.detail.repeats]
        chart = line_chart(curves, millis_axis(name), share_axis("Served within it"), _limit(slo, name.lower()))
        caption = "A curve stops short of 100% by the share refused or failed."
        caption += _repeats_words(runs, " Bold lines pool all {}, and faint ones are single.")
        return Figure(f"{name} distribution", chart, caption if chart else f"No whole response had a {name}.")

    return [distribution("TTFT", lambda d: d.ttft_ms), distribution("TPOT", lambda d: d.tpot_ms)]


def size_figure(results: Sequence[Result]) -> Figure:
    sizes = prompt_sizes(results)
    found = [{share.name: share for share in each.by_prompt_size} for each in results]
    bars = [
        Bars(each.name * (len(results) > 1), [shares[size].attainment if size in shares else None for size in sizes])
        for each, shares in zip(results, found, strict=True)
    ]
    chart = bar_chart([f"{band} tokens" for band in sizes.values()], bars, share_axis("Attainment"))
    return Figure("Attainment by prompt size", chart, "Refusing long prompts flatters attainment. It would show here.")


def miss_figure(results: Sequence[Result]) -> Figure:
    bars = [
        Bars(label, [each.misses.get(miss, 0) / (each.offered or 1) for each in results], paint)
        for miss, (label, paint) in MISSES.items()
        if any(miss in each.misses for each in results)
    ]
    if not bars:
        return Figure("Why requests missed", "", "None did.")
    chart = bar_chart([each.name for each in results], bars, share_axis("Share of requests", None), stacked=True)
    return Figure(
        "Why requests missed", chart, "Each counts once: by its outcome, or by the first limit that it broke."
    )


def cache_figure(results: Sequence[Result]) -> Figure:
    if all(each.cache_hit_rate is None for each in results):
        return Figure("Cache hit rate", "", "The server gave no cached tokens, in its usage or in its metrics.")
    bars = [
        Bars("", [each.cache_hit_rate if each is own else None for each in results], colour(index))
        for index, own in enumerate(results)
    ]
    axis = share_axis("Prompt tokens found in the prefix cache")
    return Figure("Cache hit rate", bar_chart([each.name for each in results], bars, axis, stacked=True))


def timeline_figures(runs: Sequence[Shown]) -> list[Figure]:
    """On shared scales, so that the runs can be compared by eye."""
    every = [each for run in runs for each in run.detail.runs]
    time = Axis("Time, s", top=max((d.step_s * len(d.queued) for d in every), default=0.0))
    queue = Axis("Requests", top=max((n for d in every for n in (*d.queued, *d.starting)), default=0.0))
    load = Axis("Requests", top=max((n for d in every for each in d.inflight.values() for n in each), default=0.0))
    figures = []
    for run in runs:
        details, caption = run.detail.runs, _repeats_words([run], "Each of the {} has its own lines.")
        waiting = _lines("held at the gateway", RED, details, lambda each: each.queued)
        waiting += _lines("at a replica, no token yet", GREY, details, lambda each: each.starting)
        figures += [
            Figure(f"Queue: {run.result.name}", line_chart(waiting, time, queue), caption),
            Figure(
                f"In flight on each replica: {run.result.name}",
                line_chart(_replica_lines(details), time, load),
                caption,
            ),
        ]
    return figures


def _replica_lines(details: Sequence[Detail]) -> list[Series]:
    """With more replicas than colours: the busiest, the idlest and the mean."""
    names = sorted({name for each in details for name in each.inflight})
    shown = {name or "the target": [name] for name in names}
    if len(names) > len(COLOURS):
        idlest, *_, busiest = sorted(names, key=lambda name: sum(sum(d.inflight.get(name, ())) for d in details))
        shown = {f"mean of {len(names)}": names, f"busiest: {busiest}": [busiest], f"idlest: {idlest}": [idlest]}
    return [
        line
        for index, (label, group) in enumerate(shown.items())
        for line in _lines(label, colour(index), details, partial(_mean_inflight, group))
    ]


def _mean_inflight(names: Sequence[str], detail: Detail) -> list[float]:
    counts = [detail.inflight[name] for name in names if name in detail.inflight]
    return [sum(step) / len(names) for step in zip(*counts, strict=False)]


def _lines(name: str, paint: str, details: Sequence[Detail], counts: Callable[[Detail], list[float]]) -> list[Series]:
    """One for each repeat, and one entry in the legend."""
    return [
        Series(
            name * (index == 0),
            [((step + 0.5) * each.step_s, count) for step, count in enumerate(counts(each))],
            colour=paint,
            faint=len(details) > 1,
        )
        for index, each in enumerate(details)
    ]


def _slices(detail: Detail) -> list[TimeBin]:
    return [each for run in detail.runs for each in run.slices]


def _repeats_words(runs: Sequence[Shown], words: str) -> str:
    """A comparison that an earlier release stored has the charts of only one repeat."""
    if charted := max(len(run.detail.repeats) for run in runs):
        return words.format(f"{charted} repeats")
    return " Only the first repeat was stored." * any(
        isinstance(r, ComparedArm) and len(r.goodputs) > 1 for r, _ in runs
    )


def _sweep_marks(sweeps: Sequence[tuple[str, Sweep]], x: Callable[[Point], float]) -> list[Mark]:
    """Each in its sweep's colour. Of more than two sweeps, only the knees."""
    marks = []
    for index, (_, sweep) in enumerate(sweeps):
        for point in sweep.points:
            at = number(round(x(point)) if point.agents else x(point))
            if point.load == sweep.knee_load:
                marks.append(Mark(f"knee {at}", x=x(point), colour=colour(index)))
            if point is sweep.at_capacity and sweep.limit_found and len(sweeps) <= 2:
                marks.append(Mark(f"capacity {at}", x=x(point), colour=colour(index)))
    return marks


def _limit(slo: Slo, name: str) -> list[Mark]:
    """A limit that grows with the prompt is drawn where it starts."""
    if not (seconds := getattr(slo, name)):
        return []
    grows = getattr(slo, f"{name}_per_1k", None)
    return [Mark(f"SLO {slo.text_of(name) if grows else millis(seconds * 1000)}", x=seconds * 1000)]
