"""The sentence that a report leads with, and the few figures beside it."""

from collections import Counter

from gateway.diagnosis.reasons import meaning
from loadtest.report.page import Stat
from loadtest.report.units import compact, count, dollars, millis, number, percent, signed
from loadtest.studies.results import CapacityPlan, ComparedArm, Comparison, Difference, Result, Study, Sweep
from loadtest.studies.summary import Latency
from loadtest.studies.verdict import measure_of


def headline(study: Study) -> str:
    if cause := unserved(study):
        return cause
    if study.sweeps:
        several = len(study.sweeps) > 1
        return " ".join(f"{sweep.workload}: " * several + _capacity_answer(sweep) for sweep in study.sweeps)
    if study.comparison:
        return _comparison_answer(study.comparison, leader(study))
    if study.arms:
        return "There is no winner: it was stopped before every arm had run."
    if study.agents:
        hits = "" if study.cache_hit_rate is None else f", with {percent(study.cache_hit_rate)} cache hits"
        return (
            f"{count(study.agents, 'agent')} got {number(study.turns_per_min)} turns a minute and"
            f" {number(study.output_tokens_per_s)} output tokens/s{hits}."
        )
    met = "met the SLO" if study.slo else "got a whole answer"
    return (
        f"{percent(study.attainment)} of {count(study.offered or study.requests, 'request')} {met}"
        f" ({percent(study.token_attainment)} by tokens): goodput is {number(study.goodput_rps)} requests/s."
    )


def unserved(study: Study) -> str:
    """If no run served anything, the cause is the whole answer: there is no latency to rank, and no SLO to ease."""
    runs: list[Result] = [point for sweep in study.sweeps for point in sweep.points] or [study]
    reasons = sum((Counter(run.reasons) for run in runs), Counter[str]())
    if not reasons or any(run.outcomes.get("ok") for run in runs):
        return ""
    ((reason, many),) = reasons.most_common(1)
    return (
        f"None of {count(reasons.total(), 'request')} was served."
        f" {'All' if many == reasons.total() else f'{many:,}'} ended as {reason} ({reason_meaning(reason)})."
    )


def reason_meaning(reason: str) -> str:
    """Of a key of `Summary.reasons`."""
    outcome, _, code = reason.partition(": ")
    return meaning(code.replace("HTTP ", "http_") or outcome)


def leader(study: Study) -> Result:
    """The result that the answer is about."""
    name = study.comparison.leader if study.comparison else None
    return next((arm for arm in study.arms if arm.name == name), study.arms[0] if study.arms else study)


def stats(study: Study) -> list[Stat]:
    if len(study.sweeps) > 1:
        return [Stat(sweep.workload, capacity_figure(sweep), "requests/s at the SLO") for sweep in study.sweeps]
    if study.sweeps:
        return _capacity_stats(study.sweeps[0], study)
    if study.arms:
        return [_arm_stat(arm) for arm in sorted(study.arms, key=lambda arm: -getattr(arm, measure_of(arm)))[:6]]
    if study.agents:
        return _agent_stats(study)
    return [
        Stat("Goodput", number(study.goodput_rps), f"of {number(study.offered_rps)} requests/s offered"),
        Stat("Attainment", percent(study.attainment), f"{percent(study.token_attainment)} by tokens"),
        _latency_stat("TTFT", study.ttft_ms),
        _latency_stat("TPOT", study.tpot_ms),
        Stat("Longest gap p99", millis(study.max_gap_ms.p99), "between two outputs"),
        Stat("Refused", percent(study.refused_share), f"{study.outcomes.get('failed', 0):,} failed"),
    ]


def load_words(sweep: Sweep, load: float) -> str:
    if sweep.axis == "agents":
        return count(int(load), "agent")
    return {"rate": "{} requests/s", "speed": "speed {}", "concurrency": "concurrency {}"}[sweep.axis].format(
        number(int(load) if sweep.axis == "concurrency" else load)
    )


def demand_words(plan: CapacityPlan) -> str:
    return f"{plan.demand_agents:g} agents" if plan.demand_agents else f"{number(plan.demand_rps)} requests/s"


def interval(difference: Difference) -> str:
    if difference.low is None or difference.high is None:
        return "none from one repeat"
    return f"{signed(difference.low)} to {signed(difference.high)}"


def gain(difference: Difference, unit: str = "") -> str:
    share = ""
    if difference.base:
        relative = difference.mean / difference.base
        share = f" ({relative:+.1%})" if relative < 1 else f" ({number(1 + relative)}x)"
    return f"{signed(difference.mean)} {unit}".rstrip() + share


def break_even(plan: CapacityPlan) -> str:
    volume = f"{compact(plan.break_even_tokens_per_day or 0.0)} tokens a day"
    if (plan.break_even_share or 0) > 1:
        return f"never: {volume} is more than it carries"
    return f"{volume}, {percent(plan.break_even_share)} of capacity"


def _comparison_answer(comparison: Comparison, first: Result) -> str:
    name, unit = ("goodput", "requests/s") if comparison.measure == "goodput_rps" else ("output", "tokens/s")
    unit += " per GPU" * comparison.per_gpu
    closest = comparison.differences[0]
    if comparison.verdict == "no_winner":
        closest = min(comparison.differences, key=lambda each: each.low or 0.0)
    lead = f"{name} {gain(closest, unit)} against {closest.against}"
    sure = f"95% interval {interval(closest)}, {count(comparison.repeats, 'repeat')}"
    return {
        "winner": f"{first.name} wins, with {lead}; {sure}.",
        "no_winner": f"There is no winner: {first.name} has {lead}, too little to be sure of; {sure}.",
        "one_run": f"{first.name} leads, with {lead}. One repeat gives no interval, so no winner is named.",
        "too_light": "There is no winner: load too light to tell. Too few requests missed; raise the load.",
        "too_heavy": "There is no winner: hardly any request was good under any arm. Lower the load or ease the SLO.",
    }[comparison.verdict]


def _capacity_answer(sweep: Sweep) -> str:
    point = sweep.at_capacity
    if not sweep.points:
        return "It was stopped before the first load point was measured, so it never found the limit."
    if point is None:
        lightest = sweep.points[0]
        tokens = f" ({percent(lightest.token_attainment)} by tokens)"
        return (
            f"No load that was tried reached {sweep.criterion}: attainment was {percent(lightest.attainment)}"
            f"{tokens} even at {load_words(sweep, lightest.load)}."
        )
    load = f"{number(point.rate_rps)} requests/s" + f" ({load_words(sweep, point.load)})" * (sweep.axis != "rate")
    if point.agents:
        load = f"{load_words(sweep, point.load)} ({number(point.turns_per_min)} turns a minute)"
    if not sweep.limit_found:
        return f"The sweep never found the limit: {load}, the most that was tried, still had {sweep.criterion}."
    if sweep.axis == "concurrency":
        load = f"{load_words(sweep, point.load)} ({number(point.rate_rps)} requests/s)"
    cost = sweep.plan and sweep.plan.cost_per_million_tokens
    price = f" A million good tokens cost {dollars(cost)}." if cost else ""
    return f"Capacity is {load} with {sweep.criterion}.{price}"


def capacity_figure(sweep: Sweep) -> str:
    figure = load_words(sweep, sweep.capacity_load) if sweep.axis == "agents" else number(sweep.capacity_rps)
    return "≥ " * (sweep.capacity_rps > 0 and not sweep.limit_found) + figure


def _capacity_stats(sweep: Sweep, at: Result) -> list[Stat]:
    figures = [
        Stat("Capacity", capacity_figure(sweep), "at the SLO" if at.agents else "requests/s at the SLO"),
        Stat("Attainment there", percent(at.attainment), f"{percent(at.token_attainment)} by tokens"),
        Stat("Peak goodput", number(sweep.peak_goodput_rps), "requests/s"),
    ]
    if plan := sweep.plan:
        output = f"good; {number(plan.output_tokens_per_s_per_gpu)} are output"
        figures.append(Stat("Tokens/s per GPU", number(plan.tokens_per_s_per_gpu), output))
        if plan.replicas_needed:
            demand = f"for {demand_words(plan)}, with a spare"
            figures.append(Stat("Replicas", number(plan.replicas_needed), demand))
        if plan.cost_per_million_tokens:
            figures.append(Stat("Cost", dollars(plan.cost_per_million_tokens), "a million good tokens"))
    return figures


def _agent_stats(result: Result) -> list[Stat]:
    time, waits = result.session_time_ms or Latency(), result.session_wait_ms or Latency()
    return [
        Stat("Turns a minute", number(result.turns_per_min), f"from {count(result.agents or 0, 'agent')}"),
        Stat("Output tokens/s", number(result.output_tokens_per_s), "of whole answers"),
        Stat("Cache hits", percent(result.cache_hit_rate), "of prompt tokens"),
        Stat("Session time p50", millis(time.p50), f"p95 {millis(time.p95)}"),
        Stat("Wait p99", millis(waits.p99), f"longest {millis(result.longest_wait_ms)}"),
        Stat("Refused", percent(result.refused_share), f"{result.outcomes.get('failed', 0):,} failed"),
    ]


def _arm_stat(arm: ComparedArm) -> Stat:
    if arm.agents:
        detail = f"{number(arm.turns_per_min)} turns a minute, {percent(arm.cache_hit_rate)} hits"
        return Stat(arm.name, f"{number(arm.output_tokens_per_s)} tokens/s", detail)
    detail = f"{percent(arm.attainment)} attainment, {percent(arm.token_attainment)} by tokens"
    return Stat(arm.name, f"{number(arm.goodput_rps)} good/s", detail)


def _latency_stat(name: str, latency: Latency) -> Stat:
    return Stat(f"{name} p95", millis(latency.p95), f"p50 {millis(latency.p50)}\np99 {millis(latency.p99)}")
