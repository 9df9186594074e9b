"""The tables of a report. Attainment never stands without token attainment, nor latency without gaps and refusals."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter

from loadtest.report.answer import break_even, capacity_figure, demand_words, gain, interval, load_words, reason_meaning
from loadtest.report.page import Table
from loadtest.report.units import UNKNOWN, dollars, millis, number, percent
from loadtest.studies.results import CapacityPlan, ComparedArm, Comparison, Point, Result, Sweep
from loadtest.studies.summary import SIZE_BANDS, Latency, Share


def goodput_table(results: Sequence[Result], highlight: int | None = None) -> Table:
    header = ("", "Goodput/s", "Offered/s", "Attainment", "By tokens", "Served", "Output tokens/s", "Cache hits")
    rows = [
        (
            each.name,
            *map(number, (each.goodput_rps, each.offered_rps)),
            *map(percent, (each.attainment, each.token_attainment, each.served_share)),
            number(each.output_tokens_per_s),
            percent(each.cache_hit_rate),
        )
        for each in results
    ]
    caption = "Goodput is requests a second that were whole and within the SLO. Refusals and failures count against it."
    caption += " Served is the share that got a whole answer, in time or not."
    return Table("Goodput", header, rows, caption, terminal=True, highlight=highlight)


def agent_tables(results: Sequence[Result], highlight: int | None = None) -> list[Table]:
    """Without rows, unless agents ran."""
    work, sessions = [], []
    for each in results:
        if (ended := each.sessions) and each.session_wait_ms and each.session_time_ms:
            rates = map(number, (each.agents, each.turns_per_min, each.output_tokens_per_s))
            waits = _percentiles(each.session_wait_ms, 1000), millis(each.longest_wait_ms)
            work.append((each.name, *rates, percent(each.cache_hit_rate), *waits, percent(each.waiting_share)))
            counts = map(number, (ended.finished, ended.at_context, ended.abandoned))
            sessions.append((each.name, *counts, _percentiles(each.session_time_ms, 1000)))
    header = ("", "Agents", "Turns/min", "Output tokens/s", "Cache hits", "Wait, s", "Longest", "Time held")
    waits_are = "A wait is a turn's at the gateway, as p50 / p95 / p99. Time held is their sum over the agents' time."
    endings = ("Sessions", "Finished", "At the context", "Abandoned", "Time, s, p50 / p95 / p99")
    ends_are = (
        "Those that ended in the window. One ends before a turn beyond the context, and is abandoned at an error."
    )
    return [
        Table("Agents", header, work, waits_are, terminal=True, highlight=highlight),
        Table("Sessions", endings, sessions, ends_are, terminal=True),
    ]


def latency_table(results: Sequence[Result]) -> Table:
    retries = any(each.retried for each in results)
    header = ("ms, p50 / p95 / p99", "TTFT", "TPOT", "E2E", "Gap p99", "Refused", *["Retried"] * retries)
    rows = [
        (
            each.name,
            *map(_percentiles, (each.ttft_ms, each.tpot_ms, each.e2e_ms)),
            number(each.max_gap_ms.p99),
            percent(each.refused_share),
            *[number(each.retried)] * retries,
        )
        for each in results
    ]
    caption = "Of whole responses, so read it with the refused share. The gap is a response's longest pause."
    caption += " A request that was retried is timed from its first attempt." * retries
    return Table("Latency", header, rows, caption, terminal=True)


def size_table(results: Sequence[Result]) -> Table:
    return _shares_table("prompt tokens", results, lambda each: each.by_prompt_size, prompt_sizes(results))


def part_tables(results: Sequence[Result]) -> list[Table]:
    parts: dict[str, Callable[[Result], list[Share]]] = {
        "class": attrgetter("by_class"),
        "model": attrgetter("by_model"),
    }
    return [
        _shares_table(
            what, results, shares, {name: name for name in sorted(s.name for r in results for s in shares(r))}
        )
        for what, shares in parts.items()
    ]


def prompt_sizes(results: Sequence[Result]) -> dict[str, str]:
    """The bands that any of them has, each with its label."""
    present = {share.name for each in results for share in each.by_prompt_size}
    return {name: band for name, band in SIZE_BANDS.items() if name in present}


def reasons_table(results: Sequence[Result]) -> Table:
    rows = [
        (each.name, number(many), f"{reason} ({reason_meaning(reason)})")
        for each in results
        for reason, many in each.reasons.items()
    ]
    return Table("Requests that were not served", ("", "Requests", "Why"), rows, narrow=True, prose=(2,))


def tester_table(results: Sequence[Result]) -> Table:
    header = ("Load tester", "Send lag p50", "Send lag p99", "CPU", "Short outputs", "Bottleneck")
    rows = [
        (
            each.name,
            *map(millis, (tester.lag_p50_ms, tester.lag_p99_ms)),
            percent(tester.cpu_share),
            number(tester.short_outputs),
            "YES" if tester.bottleneck else "no",
        )
        for each in results
        if (tester := each.tester)
    ]
    caption = "Latency counts from when a request was due, so a late tester hides nothing."
    return Table("The load tester itself", header, rows, caption, terminal=len(results) == 1)


def difference_table(comparison: Comparison) -> Table:
    unit = ("Goodput/s" if comparison.measure == "goodput_rps" else "Output tokens/s") + " per GPU" * comparison.per_gpu
    rows = [(each.against, gain(each), interval(each)) for each in comparison.differences]
    caption = "Paired by repeat. The intervals hold together, over all pairs of arms and all looks at the data."
    header = (f"{comparison.leader} against", unit, "95% interval")
    return Table("Differences", header, rows, caption, terminal=len(rows) > 1 and comparison.repeats > 1)


def deployment_table(arms: Sequence[ComparedArm]) -> Table:
    rows = [
        (arm.name, f"{arm.gpus:g}", number(arm.goodput_per_gpu), percent(arm.scaling_efficiency))
        for arm in arms
        if arm.gpus
    ]
    caption = "Scaling efficiency is goodput per GPU over that of the first deployment with the fewest GPUs."
    return Table("Deployments", ("", "GPUs", "Goodput/s per GPU", "Scaling efficiency"), rows, caption, terminal=True)


def capacity_table(sweep: Sweep) -> Table:
    """Facts that cannot be known, such as a token rate from a server without metrics, are left out."""
    facts = {
        "Knee": _knee_words(sweep),
        "Peak goodput": f"{number(sweep.peak_goodput_rps)} requests/s",
    }
    if (point := sweep.at_capacity) and sweep.plan:
        facts |= _engine_facts(point, sweep.plan) | _planning_facts(sweep.plan)
    rows = [("Workload", sweep.workload), *facts.items()]
    caption = "The knee is where goodput stops following load. The rest is measured at capacity."
    return Table("At capacity", (), rows, caption, terminal=True)


def sweeps_table(sweeps: Sequence[tuple[str, Sweep]]) -> Table:
    rows = []
    for name, sweep in sweeps:
        per_gpu = sweep.plan and sweep.plan.tokens_per_s_per_gpu
        cost = sweep.plan and sweep.plan.cost_per_million_tokens
        rows.append((name, capacity_figure(sweep), number(per_gpu or None), dollars(cost) if cost else UNKNOWN))
    header = ("", "Capacity, requests/s", "Good tokens/s per GPU", "A million good tokens")
    return Table("Capacity", header, rows, terminal=True)


def points_table(sweep: Sweep) -> Table:
    held = list(sweep.points[0].held_ms) if sweep.points else []
    header = [sweep.axis.title(), "Goodput/s", "Attainment", "By tokens", "Served"]
    header += ["TTFT p95", "TPOT p95", "Gap p99", "Refused"]
    agents = sweep.axis == "agents"
    header += ["Turns/min", "Hits", "Time held"] * agents
    header += [*(f"{name.upper()} {sweep.criterion.split()[0]}" for name in held), "Met"]
    rows = [
        (
            f"{point.load:g}",
            number(point.goodput_rps),
            *map(percent, (point.attainment, point.token_attainment, point.served_share)),
            *map(millis, (point.ttft_ms.p95, point.tpot_ms.p95, point.max_gap_ms.p99)),
            percent(point.refused_share),
            *(number(point.turns_per_min), percent(point.cache_hit_rate), percent(point.waiting_share)) * agents,
            *(millis(point.held_ms.get(name)) for name in held),
            "yes" if point.passed else "no",
        )
        for point in sweep.points
    ]
    at = next((row for row, point in enumerate(sweep.points) if point is sweep.at_capacity), None)
    caption = f"The median repeat at each load, held to {sweep.criterion}."
    return Table(f"Load points of {sweep.workload}", header, rows, caption, highlight=at)


def _knee_words(sweep: Sweep) -> str:
    """With the rate, which is what the charts go by."""
    knee = next((point for point in sweep.points if point.load == sweep.knee_load), None)
    if knee is None:
        return "not found among the loads tried"
    return load_words(sweep, knee.load) + f" ({number(knee.rate_rps)} requests/s)" * (
        sweep.axis not in ("rate", "agents")
    )


def _engine_facts(point: Point, plan: CapacityPlan) -> dict[str, str]:
    tokens, output = number(plan.tokens_per_s_per_gpu), number(plan.output_tokens_per_s_per_gpu)
    facts = {"Good tokens/s per GPU": f"{tokens}, of which {output} output"}
    engine = point.engine
    if engine.output_tokens_per_s is not None:
        prompt, output = number(engine.prompt_tokens_per_s), number(engine.output_tokens_per_s)
        facts["Servers' own tokens/s"] = f"{prompt} prompt, {output} output"
    if engine.kv_headroom is not None:
        facts["KV headroom"] = f"{percent(engine.kv_headroom)} on the fullest replica"
    return facts


def _planning_facts(plan: CapacityPlan) -> dict[str, str]:
    facts = {}
    if plan.replicas_needed:
        facts[f"Replicas for {demand_words(plan)}"] = f"{plan.replicas_needed:,}, one of them spare"
    if plan.cost_per_million_tokens and plan.gpu_hour_price:
        facts["A million good tokens"] = (
            f"{dollars(plan.cost_per_million_tokens)} at {dollars(plan.gpu_hour_price)} a GPU-hour"
        )
    if plan.cost_per_million_output_tokens:
        facts["A million output tokens"] = (
            f"{dollars(plan.cost_per_million_output_tokens)}, with prompts counted as free"
        )
    if plan.api_price_per_million_tokens:
        facts["The hosted API"] = f"{dollars(plan.api_price_per_million_tokens)} a million tokens of this mix"
        facts["Break-even"] = break_even(plan)
    return facts


def _shares_table(
    what: str, results: Sequence[Result], shares: Callable[[Result], list[Share]], names: Mapping[str, str]
) -> Table:
    rows = []
    for each in results if names else ():
        found = {share.name: percent(share.attainment) for share in shares(each)}
        rows.append((each.name, *(found.get(name, UNKNOWN) for name in names)))
    return Table(f"By {what}", (f"Attainment by {what}", *names.values()), rows, terminal=len(names) > 1, narrow=True)


def _percentiles(latency: Latency, unit_ms: int = 1) -> str:
    known = (ms / unit_ms for ms in (latency.p50, latency.p95, latency.p99) if ms is not None)
    return " / ".join(number(value if unit_ms == 1 else round(value, 2)) for value in known) or UNKNOWN
