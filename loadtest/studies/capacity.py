"""How much load a target carries within the SLO, for each workload, and what follows for a fleet and a budget."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from gateway.core.errors import InputError
from loadtest.studies.findings import Diagnosed, EarlyEnd, Findings, Keep, context_of, discard
from loadtest.studies.loads import MOST_CLIENTS, MOST_REQUESTS
from loadtest.studies.measure import Measurement, Subject
from loadtest.studies.offloading import offloading_notes
from loadtest.studies.results import COUNTED, CapacityPlan, Point, Study, Sweep
from loadtest.studies.sweep import LoadSearch, Method
from loadtest.workload.spec import WorkloadSpec

MILLION = 1e6


@dataclass(frozen=True)
class Needs:
    demand_rps: float | None = None
    gpu_hour_price: float | None = None
    api_prices: tuple[float, float] | None = None  # for a million prompt tokens, and a million output tokens


def find_capacity(
    subject: Subject, specs: Sequence[WorkloadSpec], method: Method, needs: Needs, keep: Keep = discard
) -> tuple[Findings, Measurement]:
    """The findings, and the run at the first workload's capacity."""
    searches = [LoadSearch(subject, spec, method, keep) for spec in specs]
    end = EarlyEnd()
    with end.catching(lambda: searches[0].latest):
        for search in searches:
            search.run()
    sweeps, shown = [], {}
    for search in searches:
        if search.latest:
            sweeps.append(search.sweep())
            shown[search.label] = search.runs.get(
                sweeps[-1].capacity_load or min(search.runs, default=0), search.latest
            )
    if not sweeps:
        raise InputError(f"a load point is at most {MOST_REQUESTS:,} requests or {MOST_CLIENTS:,} clients; start lower")
    for sweep in sweeps:
        if point := sweep.at_capacity:
            sweep.plan = plan(point, subject.target.replicas, subject.gpus or subject.target.gpus, needs)
    first = next(iter(shown.values()))
    study = Study(
        **asdict(first.result),
        **context_of(subject, ", ".join(shown) + specs[0].callers, list(shown.values()), end.interrupted),
        kind="capacity",
        capacity_rps=sweeps[0].capacity_rps,
        capacity_agents=int(sweeps[0].capacity_load) if sweeps[0].axis == "agents" else UNSET,
        sweeps=sweeps,
    )
    study.notes += [note for sweep in sweeps for note in _doubts(sweep)]
    if not end.interrupted and sweeps[0].failed_load:
        study.notes += offloading_notes(searches[0].runs[max(searches[0].runs)])
    details = {label: run.detail() for label, run in shown.items()}
    return Findings(study, details, end.error, _past_the_limit(searches[0], specs[0], sweeps[0])), first


def _past_the_limit(search: LoadSearch, spec: WorkloadSpec, sweep: Sweep) -> Diagnosed | None:
    """The heaviest load shows the limit most clearly, but the lightest that failed shows which comes first."""
    if sweep.failed_load not in search.runs or not (load := sweep.failed_load):
        return None
    loaded: dict[str, Any] = {sweep.axis: int(load) if sweep.axis in COUNTED else load}
    return Diagnosed(search.runs[load], replace(spec, **loaded), f"At {sweep.axis} {load:g}")


def plan(point: Point, replicas: int, gpus: float, needs: Needs) -> CapacityPlan:
    prompt, output = point.good_input_tokens_per_s, point.good_output_tokens_per_s
    result = CapacityPlan(tokens_per_s_per_gpu=(prompt + output) / gpus, output_tokens_per_s_per_gpu=output / gpus)
    if needs.demand_rps:
        result.demand_rps, result.demand_agents = (None, needs.demand_rps) if point.agents else (needs.demand_rps, None)
        result.replicas_needed = ceil(round(needs.demand_rps / (point.agents or point.rate_rps) * replicas, 6)) + 1
    if needs.gpu_hour_price is None or not prompt + output:
        return result
    cost_per_s = needs.gpu_hour_price * gpus / 3600
    result.gpu_hour_price = needs.gpu_hour_price
    result.cost_per_million_tokens = cost_per_s / (prompt + output) * MILLION
    result.cost_per_million_output_tokens = cost_per_s / output * MILLION if output else None
    if needs.api_prices:
        api_price = (needs.api_prices[0] * prompt + needs.api_prices[1] * output) / (prompt + output)
        result.api_price_per_million_tokens = api_price
        result.break_even_tokens_per_day = cost_per_s * 86400 / api_price * MILLION
        result.break_even_share = result.cost_per_million_tokens / api_price
    return result


def _doubts(sweep: Sweep) -> list[str]:
    doubts = []
    if any(point.passed != (point.load <= sweep.capacity_load) for point in sweep.points):
        doubts.append(f"{sweep.workload} does not pass and fail in order of load; raise --duration or --repeats.")
    if sweep.limit_found and (sweep.failed_load or 0) > max(
        sweep.capacity_load * 1.05, sweep.capacity_load + (sweep.axis in COUNTED)
    ):
        doubts.append(
            f"The limit of {sweep.workload} is known only to lie between {sweep.axis} {sweep.capacity_load:g} and"
            f" {sweep.failed_load:g}; run again with --{sweep.axis} {sweep.capacity_load:g} to narrow it."
        )
    if any(p.tester and p.tester.bottleneck and p.load == sweep.failed_load for p in sweep.points):
        doubts.append(
            f"The load tester was the bottleneck where {sweep.workload} failed, so the limit may be the tester's own;"
            " raise --processes."
        )
    return doubts
