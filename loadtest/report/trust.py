"""How sure a study's answer is, and what it hides. All of it follows from summary.json, so an older run has it too."""

from collections.abc import Iterator

from loadtest.report.answer import leader, load_words, unserved
from loadtest.report.units import count, number, percent
from loadtest.studies.results import Comparison, Point, Result, Study, Sweep
from loadtest.studies.summary import SIZE_BANDS

PASSING = 0.5  # below this attainment, the total itself shows that something is wrong
FEW = 10  # requests; a part with fewer is named only if none of them was good
SHORT_TRACE_S, SHORT_TRACE_REQUESTS = 60, 500  # with 500 requests, chance alone moved a capacity by 5%


def certainty(study: Study) -> str:
    if unserved(study):
        return ""
    if study.sweeps:
        several = len(study.sweeps) > 1
        return " ".join(f"{sweep.workload}: " * several + _bracket(sweep) for sweep in study.sweeps if sweep.points)
    if study.comparison:
        return _intervals(study.comparison)
    if study.arms or not study.offered:
        return ""
    return f"One run, of {count(study.offered, 'request')} in {number(study.window_s)} s, so it has no interval."


def warnings(study: Study) -> list[str]:
    """Of a comparison, only the leader's: the answer is about no other arm."""
    if not study.sweeps:
        first = leader(study)
        return list(_starved(first, f"Under {first.name}" if study.arms else "In this run"))
    found = []
    for sweep in study.sweeps:
        if point := sweep.at_capacity:
            where = f"At the capacity of {sweep.workload}" if len(study.sweeps) > 1 else "At capacity"
            found += [*_starved(point, where), *_short_trace(point)]
    return list(dict.fromkeys(found))


def _bracket(sweep: Sweep) -> str:
    if not (point := sweep.at_capacity):
        return f"{count(len(sweep.points), 'load')} failed, and none passed."
    above = f"{load_words(sweep, sweep.failed_load)} failed" if sweep.failed_load else "none higher was tried"
    runs = "one run" if len(point.goodputs) < 2 else f"the median of {len(point.goodputs)} runs"
    passed = load_words(sweep, point.load)
    return f"{passed[0].upper()}{passed[1:]} passed and {above}, by {runs} of {number(point.window_s)} s."


def _intervals(comparison: Comparison) -> str:
    if comparison.repeats < 2:
        return "Not at all: one repeat gives no interval. Give --repeats 3 or more."
    unsure = [each.against for each in comparison.differences if (each.low or 0.0) <= 0]
    runs = f"Every arm ran the same arrivals in each of {comparison.repeats} repeats."
    if unsure:
        return f"{runs} The leader's interval against {' and '.join(unsure)} includes zero, so any lead may be noise."
    return f"{runs} Every 95% interval is above zero."


def _starved(result: Result, where: str) -> Iterator[str]:
    """Parts of the traffic that get nothing, or under half of what the whole does."""
    parts = [(f"prompts of {SIZE_BANDS.get(each.name, each.name)} tokens", each) for each in result.by_prompt_size]
    parts += [(f"the model {each.name}", each) for each in result.by_model]
    parts += [(f"the class {each.name}", each) for each in result.by_class]
    starved = [
        f"{name} ({round(each.attainment * each.offered):,} of {each.offered:,} good)"
        for name, each in parts
        if not each.attainment or (each.offered >= FEW and each.attainment < result.attainment / 2)
    ]
    if starved and result.attainment >= PASSING:
        yield f"{where}, attainment is {percent(result.attainment)}, but far lower for {' and '.join(starved)}."


def _short_trace(point: Point) -> Iterator[str]:
    if not point.trace_requests or not point.rate_rps:
        return
    seconds = point.trace_requests / point.rate_rps
    if seconds < SHORT_TRACE_S or point.trace_requests < SHORT_TRACE_REQUESTS:
        needed = max(SHORT_TRACE_REQUESTS, SHORT_TRACE_S * point.rate_rps)
        yield (
            f"The trace is too short for a capacity: {count(point.trace_requests, 'request')} last"
            f" {number(seconds)} s at that load, and a queue that grows slowly does not show. Give one of"
            f" {needed:,.0f} requests or more."
        )
