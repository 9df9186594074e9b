"""From symptoms to one cause. The first rule that holds decides, so a cause comes before those that it brings about."""

from collections.abc import Callable
from math import inf
from shlex import quote

from msgspec.structs import replace

from gateway.diagnosis import engines, outside
from gateway.diagnosis.causes import REMEDIES, CommandWords, Diagnosis, Readings
from gateway.diagnosis.figures import grouped, part, share, total
from gateway.diagnosis.reasons import explained
from gateway.diagnosis.symptoms import Sampled, Symptoms
from gateway.diagnosis.trouble import Trouble, worst_stretch

GOAL = 0.99
MOST_MODELS = 8  # that are looked at, by their misses
UNREAD, ANYWHERE = Readings(), CommandWords()

RULES: tuple[Callable[[Trouble], Diagnosis | None], ...] = (
    outside.stated_cause,
    outside.lagging_gateway,
    engines.slow_replica,
    engines.unreachable_slo,
    outside.tenant_burst,
    engines.lost_prefixes,
)


def diagnose(
    symptoms: Symptoms,
    readings: Readings = UNREAD,
    words: CommandWords = ANYWHERE,
    *,
    goal: float = GOAL,
    since: float = -inf,
) -> Diagnosis:
    """`goal` is the attainment that is healthy. Requests that ended before `since` only show what is usual."""
    known = symptoms.offered()
    cases = [case for case in known if case.ended >= since]
    invalid = [case for case in symptoms.invalid() if case.ended >= since]
    found = outside.lagging_tester(cases, readings)
    if not found and (trouble := _trouble(symptoms, known, cases, readings, goal)):
        found = next(filter(None, (rule(trouble) for rule in RULES)), None) or engines.bottleneck(trouble)
        evidence = [_misses(trouble), *found.evidence]
        found = replace(found, evidence=evidence, model=trouble.model, start=trouble.start, end=trouble.end)
        cases = trouble.cases
    found = found or outside.bad_requests(invalid, cases) or _no_fault(cases)
    return _with_remedy(found, words, cases)


def _trouble(
    symptoms: Symptoms, known: list[Sampled], cases: list[Sampled], readings: Readings, goal: float
) -> Trouble | None:
    for model in list(grouped((case for case in cases if case.miss), lambda case: case.model))[:MOST_MODELS]:
        if stretch := worst_stretch([case for case in cases if case.model == model], goal):
            return Trouble([case for case in known if case.model == model], stretch, symptoms.sights, readings)
    return None


def _misses(trouble: Trouble) -> str:
    code, most = next(iter(grouped(trouble.missed, lambda case: case.code).items()))
    sampled = "about " * any(case.weight > 1 for case in trouble.cases)
    of_model = f" for {trouble.model}" * any(case.logged and case.model for case in trouble.cases)
    return (
        f"At the worst, {part(share(trouble.cases, lambda case: case.miss))} of {sampled}{total(trouble.cases):,.0f}"
        f" requests{of_model} missed, {part(total(most) / total(trouble.missed))} of those by {explained(code)}."
    )


def _no_fault(cases: list[Sampled]) -> Diagnosis:
    if not cases:
        return Diagnosis(cause="no_data", finding="There are no requests to judge.")
    good = part(share(cases, lambda case: not case.miss))
    met = "met their SLO" if any(case.slo for case in cases) else "got a whole answer; no SLO judges their speed"
    return Diagnosis(cause="healthy", finding="No fault was found.", evidence=[f"{good} of the requests {met}."])


def _with_remedy(found: Diagnosis, words: CommandWords, cases: list[Sampled]) -> Diagnosis:
    if not (remedy := REMEDIES.get(found.cause)):
        return found
    slo = str(next(iter(grouped([case for case in cases if case.miss] or cases, lambda case: case.slo)), ""))
    replicas = len({case.replica for case in cases} - {None}) or 1
    known = words._asdict() | {
        "fleet": words.fleet or f"--sim PROFILE:{replicas}",
        "slo": f"--slo {quote(slo or 'ttft=1s,tpot=50ms')}",
    }
    command = " ".join(filter(None, (word.format_map(known) for word in remedy.command.split())))
    return replace(found, advice=found.advice or remedy.advice, command=command)
