"""Causes outside the engines: the tester, the gateway, the callers, and what a record's reason proves."""

from collections import Counter
from statistics import median

from gateway.diagnosis.causes import Cause, Diagnosis, Readings
from gateway.diagnosis.figures import grouped, part, quantile, share, span, total
from gateway.diagnosis.reasons import cause_of, explained, meaning
from gateway.diagnosis.symptoms import Sampled
from gateway.diagnosis.trouble import OUTPUT_COST, Trouble

MOST_SEND_LAG_S = 0.05
MOST_LOOP_LAG_S = 0.1
BURST = 2.0  # times a tenant's usual load
CALM_SLICES = 8


def lagging_tester(cases: list[Sampled], readings: Readings) -> Diagnosis | None:
    """Even if nothing missed, since the load was not the one asked for."""
    lag = quantile(cases, lambda case: case.lag, 0.99)
    sockets = total(case for case in cases if case.code == "out_of_sockets" and not case.logged)
    if lag <= MOST_SEND_LAG_S and not readings.tester_behind and not sockets:
        return None
    evidence = [f"Its send lag was {span(lag)} at p99, where {span(MOST_SEND_LAG_S)} is allowed."]
    evidence += [f"Its busiest process used {readings.tester_cpu:.0%} of a core."] if readings.tester_cpu else []
    evidence += [f"{sockets:,.0f} requests failed by {explained('out_of_sockets')}."] if sockets else []
    finding = "The load tester was the bottleneck, so the figures do not show the server."
    return Diagnosis(cause="tester", finding=finding, evidence=evidence)


def bad_requests(invalid: list[Sampled], offered: list[Sampled]) -> Diagnosis | None:
    if total(invalid) <= total(offered):
        return None
    code, most = next(iter(grouped(invalid, lambda case: case.code).items()))
    rejected = total(invalid) / (total(invalid) + total(offered))
    return Diagnosis(
        cause="bad_requests",
        finding=f"Most requests were the callers' errors: {meaning(code)}.",
        evidence=[
            f"{part(rejected)} were invalid, {part(total(most) / total(invalid))} of those by {explained(code)}."
        ],
    )


def stated_cause(trouble: Trouble) -> Diagnosis | None:
    cause, cases = next(iter(grouped(trouble.missed, lambda case: cause_of(case.code, case.outcome)).items()))
    if cause is None:
        return None
    code = next(iter(grouped(cases, lambda case: case.code)))
    leads: dict[Cause, str] = {
        "gateway": "The gateway turned requests away",
        "tenant_limit": "Requests were refused by a tenant's own limit",
    }
    found = Diagnosis(cause=cause, finding=f"{leads.get(cause, 'Requests failed')}: {meaning(code)}.")
    kind = "tenant" if cause == "tenant_limit" else "replica"
    name, most = next(iter(grouped(cases, lambda case: case.tenant if kind == "tenant" else case.replica).items()))
    if name and 2 * total(most) > total(cases):
        found.culprit = name
        found.evidence = [f"The {kind} {name} had {part(total(most) / total(cases))} of them."]
    return found


def lagging_gateway(trouble: Trouble) -> Diagnosis | None:
    """The lag must be long enough to account for the misses, or one hiccup would hide an overload."""
    lag = trouble.readings.loop_lag_s or 0.0
    late = quantile(trouble.missed, _lateness)
    if lag < MOST_LOOP_LAG_S or 2 * lag < late or share(trouble.missed, lambda case: case.outcome == "ok") < 0.5:
        return None
    return Diagnosis(
        cause="gateway",
        finding="The gateway itself is short of CPU.",
        evidence=[f"Its event loop ran up to {span(lag)} late, and the median miss was by {span(late)}."],
        advice="Give the gateway a core of its own, or run more instances.",
    )


def _lateness(case: Sampled) -> float | None:
    limits = case.limits
    if case.miss == "ttft":
        return (case.first or 0.0) - case.arrived - (limits.ttft or 0.0)
    if case.miss == "tpot":
        return ((case.tpot or 0.0) - (limits.tpot or 0.0)) * (case.output - 1)
    return case.ended - case.arrived - limits.whole_limit(case.output) if case.miss == "e2e" else None


def tenant_burst(trouble: Trouble) -> Diagnosis | None:
    """One tenant sent far more than is usual for it, and made most of the rise."""
    usual, seconds = _usual_loads(trouble), trouble.end - trouble.start
    if not usual or not seconds or len({case.tenant for case in trouble.known}) < 2:
        return None
    loads = {name: total(cases, _work) / seconds for name, cases in grouped(trouble.cases, _tenant).items()}
    name = max(loads, key=lambda name: loads[name] - usual.get(name, 0.0))
    before, all_before, all_now = usual.get(name, 0.0), sum(usual.values()), sum(loads.values())
    rise, others_grew = loads[name] - before, (all_now - loads[name]) / (all_before - before or all_now)
    if not name or rise < 0.25 * all_now or loads[name] < BURST * before * max(others_grew, 1):
        return None
    if rise < 0.6 * (all_now - all_before):
        return None
    rate = total(case for case in trouble.cases if case.tenant == name and not case.resent) / seconds
    grew = f"{loads[name] / before:,.1f} times its usual load" if before else "where it usually sends nothing"
    return Diagnosis(
        cause="tenant_burst",
        finding=f"A burst from the tenant {name} overloaded the fleet.",
        evidence=[
            f"It sent {rate:,.1f} requests/s, {grew}, and made {part(loads[name] / all_now)} of all load by tokens.",
            f"Other tenants had {part(share(trouble.missed, lambda case: case.tenant != name))} of the misses.",
        ],
        culprit=name,
    )


def _usual_loads(trouble: Trouble) -> dict[str, float]:
    """Each tenant's median over slices of the time outside the trouble, since a burst begins before its harm."""
    begin, seconds = trouble.known[0].arrived, trouble.end - trouble.start
    calm_s = trouble.known[-1].arrived - begin - seconds
    calm = [case for case in trouble.known if not trouble.start <= case.arrived <= trouble.end]
    if len(calm) < 3 * CALM_SLICES or calm_s <= 0:
        return {}
    slices = [Counter[str]() for _ in range(CALM_SLICES)]
    for case in calm:
        at = (case.arrived - begin - seconds * (case.arrived > trouble.end)) / calm_s
        slices[min(int(at * CALM_SLICES), CALM_SLICES - 1)][_tenant(case)] += round(case.weight * _work(case))
    return {name: median(each[name] for each in slices) * CALM_SLICES / calm_s for name in grouped(calm, _tenant)}


def _tenant(case: Sampled) -> str:
    return case.tenant or ""


def _work(case: Sampled) -> float:
    return 0.0 if case.resent else case.prompt + OUTPUT_COST * case.output
