"""The charts of a report. A run keeps its colour from one chart to the next."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gateway.core.slo import Slo
from loadtest.report.axes import Axis, millis_axis, share_axis
from loadtest.report.charts import COLOURS, GREY, RED, Bars, Mark, Series, bar_chart, colour, line_chart
from loadtest.report.page import Figure
from loadtest.report.tables import prompt_sizes
from loadtest.report.units import millis, number
from loadtest.studies.detail import Detail
from loadtest.studies.results import Point, Result, Sweep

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
    reach = min(max((p[0] for s in series for p in s.points), default=1.0), 1.15 * _highest(series))
    return line_chart([*series, Series("all good", [(0, 0), (reach, reach)], "dashed", GREY)], OFFERED, GOODPUT, marks)


def load_figures(runs: Sequence[Shown]) -> list[Figure]:
    """A run has one load, so its slices of time stand in for load points."""
    goodput = [Series(r.name, [(s.offered_rps, s.goodput_rps) for s in d.slices], "dots") for r, d in runs]
    latency = [
        Series(r.name, [(s.e2e_p95_ms, s.output_tokens_per_s) for s in d.slices if s.e2e_p95_ms], "dots")
        for r, d in runs
    ]
    caption = "Each dot is a slice of the run's time."
    return [
        Figure("Goodput against offered load", goodput_chart(goodput), caption),
        Figure("Throughput against p95 latency", line_chart(latency, millis_axis("E2E p95"), THROUGHPUT), caption),
    ]


def sweep_figures(sweeps: Sequence[tuple[str, Sweep]], slo: Slo) -> list[Figure]:
    def curves(x: Callable[[Point], float | None], y: Callable[[Point], float]) -> list[Series]:
        return [Series(name, [(at, y(p)) for p in sweep.points if (at := x(p))], "both") for name, sweep in sweeps]

    if all(sweep.axis == "agents" for _, sweep in sweeps):  # their rate falls again once the cache overflows
        most = [Mark("capacity", x=sweep.capacity_load, colour=GREY) for _, sweep in sweeps[:1] if sweep.limit_found]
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
    found = [sweep.capacity_rps for _, sweep in sweeps if sweep.limit_found]
    marks = [Mark(f"capacity {number(rate)}", x=rate, colour=GREY) for rate in found if len(sweeps) == 1]
    attainment = curves(lambda point: point.rate_rps, lambda point: point.attainment)
    if len(sweeps) == 1:
        by_tokens = [(point.rate_rps, point.token_attainment) for point in sweeps[0][1].points]
        attainment = [Series("by requests", attainment[0].points, "both"), Series("by tokens", by_tokens, "both")]
    by_ttft = curves(lambda point: point.ttft_ms.p95, lambda point: point.output_tokens_per_s)
    by_tpot = curves(lambda point: point.tpot_ms.p95, lambda point: point.output_tokens_per_s)
    return [
        Figure(
            "Goodput against offered load", goodput_chart(curves(lambda p: p.rate_rps, lambda p: p.goodput_rps), marks)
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
        curves = [
            Series(result.name, [(ms, rank / 100 * detail.served_share) for rank, ms in enumerate(values(detail))])
            for result, detail in runs
        ]
        chart = line_chart(
            curves, millis_axis(name), share_axis("Requests served within it"), _limit(slo, name.lower())
        )
        return Figure(f"{name} distribution", chart, "A curve stops short of 100% by the share refused or failed.")

    return [distribution("TTFT", lambda d: d.ttft_ms), distribution("TPOT", lambda d: d.tpot_ms)]


def size_figure(results: Sequence[Result]) -> Figure:
    sizes = prompt_sizes(results)
    found = [{share.name: share for share in each.by_prompt_size} for each in results]
    bars = [
        Bars(each.name, [shares[size].attainment if size in shares else None for size in sizes])
        for each, shares in zip(results, found, strict=True)
    ]
    chart = bar_chart([f"{size} tokens" for size in sizes], bars, share_axis("Attainment"))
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
    time = Axis("Time, s", top=max((d.step_s * len(d.queued) for _, d in runs), default=0.0))
    queue = Axis("Requests", top=max((n for _, d in runs for n in (*d.queued, *d.starting)), default=0.0))
    load = Axis("Requests", top=max((n for _, d in runs for each in d.inflight.values() for n in each), default=0.0))
    figures = []
    for result, detail in runs:
        waiting = [
            Series("held at the gateway", _over_time(detail.queued, detail), colour=RED),
            Series("at a replica, no token yet", _over_time(detail.starting, detail), colour=GREY),
        ]
        named = len(detail.inflight) <= len(COLOURS)
        replicas = [
            Series((name or "the target") * named, _over_time(counts, detail))
            for name, counts in detail.inflight.items()
        ]
        figures += [
            Figure(f"Queue: {result.name}", line_chart(waiting, time, queue)),
            Figure(f"In flight on each replica: {result.name}", line_chart(replicas, time, load)),
        ]
    return figures


def _over_time(counts: Sequence[float], detail: Detail) -> list[tuple[float, float]]:
    return [((step + 0.5) * detail.step_s, count) for step, count in enumerate(counts)]


def _limit(slo: Slo, name: str) -> list[Mark]:
    """A limit that grows with the prompt is drawn where it starts."""
    if not (seconds := getattr(slo, name)):
        return []
    grows = getattr(slo, f"{name}_per_1k", None)
    return [Mark(f"SLO {slo.text_of(name) if grows else millis(seconds * 1000)}", x=seconds * 1000)]


def _highest(series: Sequence[Series]) -> float:
    return max((y for each in series for _, y in each.points), default=0.0)
