"""A tuning study's answer, before the page that its two sweeps get as any study's do."""

from dataclasses import replace

from loadtest.report.answer import load_words
from loadtest.report.folder import StoredRun
from loadtest.report.layout import study_page
from loadtest.report.page import Page, Section, Stat, Table
from loadtest.report.units import UNKNOWN, count, dollars, millis, number, percent
from loadtest.studies.results import Point, Sweep
from loadtest.studies.tune.findings import Confirmation, SideBySide, Tuned, Tuning

NOTABLE = 0.01  # a refused share


def headline(found: Tuning) -> str:
    best, baseline, sweep = found.best, found.baseline, found.sweeps[0]
    if found.verdict == "none":
        return f"No deployment that was tried reaches {sweep.criterion} at any load; ease the SLO or change the GPUs."
    carries = f"{'at least ' * (not best.limit_found)}{load_words(sweep, best.capacity_load)} with {sweep.criterion}"
    if found.verdict == "defaults" and found.interrupted:
        answer = f"Nothing had beaten vLLM's defaults yet: {best.name} carries {carries}."
    elif found.verdict == "defaults":
        rivals = count(found.candidates, "candidate")
        answer = f"vLLM's defaults are as good as any of {rivals}: {best.name} carries {carries}."
    elif baseline.capacity_load and not (found.demand and best.gpus < baseline.gpus):
        answer = f"{best.name} carries {carries}, {_gain(best, baseline)} times what vLLM's defaults do."
    elif baseline.capacity_load:
        answer = f"{best.name} carries {carries}, where vLLM's defaults take {count(baseline.gpus, 'GPU')}."
    else:
        answer = f"{best.name} carries {carries}, which vLLM's defaults reach at no load."
    if found.demand:
        verb = "is enough" if best.gpus == 1 else "are enough"
        enough = verb if best.capacity_load >= found.demand else verb.replace(" ", " not ")
        answer = f"{count(best.gpus, 'GPU')} {enough} for {load_words(sweep, found.demand)}. {answer}"
    return _confirmed_words(found) + answer  # the label of a simulation follows the twin's sentence


def cautions(found: Tuning) -> list[str]:
    notes, best = [], found.best
    if found.basis == "searched":
        notes.append("The figures are from the half that was searched, so they may flatter the winner.")
    if (best.refused_share or 0) >= NOTABLE and not found.retried:
        notes.append(
            f"At its capacity the winner refuses {percent(best.refused_share)} of requests. If callers retry, as the"
            " SDKs do, give --retries 2; --shedding none refuses nothing."
        )
    if "--kv-offloading-size" in best.vllm_args:
        size = best.vllm_args[best.vllm_args.index("--kv-offloading-size") + 1]
        notes.append(
            f"Each replica needs {size} GiB of host memory for offloading; --host-memory sets the most to use."
        )
    if "fp8" in best.vllm_args and "fp8" not in found.baseline.vllm_args:
        notes.append("FP8 changes the model's answers; check their quality on your own tasks.")
    return notes


def page(found: Tuning, stored: StoredRun) -> Page:
    usual, sweep = study_page(stored), found.sweeps[0]
    stats = [
        Stat(name, load_words(sweep, each.capacity_load), each.name)
        for name, each in (("Best", found.best), ("Baseline", found.baseline))
    ]
    stats.append(Stat("Gain", _gain(found.best, found.baseline), f"times, on the {found.basis} half"))
    facts = [("Limited by", found.limited_by)] * bool(found.limited_by)
    facts += [(f"Start {count(found.best.replicas, 'replica')}", found.command)] * (found.verdict != "none")
    sections = [Section("Deployments", [_deployments(found), Table("The recommendation", (), facts, terminal=True)])]
    if found.confirmation:
        sections.append(Section("Prediction and measurement", _confirmation(found.confirmation)))
    sections += [
        Section(each.title, [replace(b, terminal=False) if isinstance(b, Table) else b for b in each.blocks])
        for each in usual.sections
    ]
    context = (
        f"{found.workload} on {found.target}; SLO {found.slo}. {count(found.candidates, 'candidate')} raced on the"
        f" first half, and these figures are for the {'second' if found.basis == 'unseen' else 'same'}."
    )
    sure = usual.certainty + " There is no interval, so a gain of a few percent may be noise." * (
        found.verdict == "tuned"
    )
    return replace(usual, certainty=sure, context=context, stats=stats, sections=sections, failures=_failures(found))


def _failures(found: Tuning) -> list[str]:
    """What makes the command exit with 1."""
    sweep = found.sweeps[0]
    if not found.falls_short:
        return []
    if found.verdict == "none":
        return [f"No deployment reaches {sweep.criterion}."]
    if found.refuted:
        return ["The measurement refutes the twin's gain."]
    return [f"A capacity of {load_words(sweep, found.best.capacity_load)} is below --demand {found.demand:g}."]


def _gain(tuned: Tuned, baseline: Tuned) -> str:
    return f"{tuned.capacity_load / baseline.capacity_load:.2f}" if baseline.capacity_load else UNKNOWN


def _deployments(found: Tuning) -> Table:
    roles = [("Best", found.best)] * (found.verdict == "tuned") + [("Baseline", found.baseline)]
    roles += [("Runner-up", each) for each in found.runners_up]
    priced, axis = found.best.cost_per_million_tokens is not None, found.sweeps[0].axis
    unit = "Requests/s" if axis == "rate" else axis.title()
    header = ("", "GPUs", unit, "Times", "Attainment", "By tokens", "Refused", *["A million tokens"] * priced)
    rows = [
        (
            f"{role}: {each.name}",
            str(each.gpus),
            number(each.capacity_load),
            _gain(each, found.baseline),
            *map(percent, (each.attainment, each.token_attainment, each.refused_share)),
            *[dollars(cost) if (cost := each.cost_per_million_tokens) else UNKNOWN] * priced,
        )
        for role, each in roles
    ]
    caption = "Each at its own capacity. A runner-up is the closest rival that differs from the winner in one way."
    return Table("Capacity", header, rows, caption, terminal=True, highlight=0 if found.verdict == "tuned" else None)


def _confirmed_words(found: Tuning) -> str:
    confirmation = found.confirmation
    if not confirmation or not confirmation.best or found.interrupted:
        return ""
    engines = "Simulated stand-ins for vLLM" if confirmation.simulated else "This machine's GPUs"
    return {
        "confirmed": f"{engines} confirm a gain. ",
        "refuted": f"{engines} show a loss: keep the baseline. In the twin, ",
        "unclear": f"{engines} could not tell the winner from the baseline. In the twin, ",
    }[confirmation.verdict]


def _confirmation(confirmation: Confirmation) -> list[Table]:
    arms: list[SideBySide] = [each for each in (confirmation.baseline, confirmation.best) if each]
    measured = "Measured on stand-ins" if confirmation.simulated else "Measured"
    capacities = [(arm.measured.workload.title(), _range(arm.predicted), _range(arm.measured)) for arm in arms]
    loads = [
        (
            f"{arm.measured.workload.title()} at {load_words(arm.measured, real.load)}",
            *map(" / ".join, zip(_figures(twin), _figures(real), strict=True)),
        )
        for arm in arms
        for twin, real in zip(arm.beside, arm.measured.points, strict=True)
    ]
    stretch = f"Capacity over about {confirmation.duration_s:g} s"
    caption = "Over the opening of the unseen half, so it differs from the capacity over all of it."
    header = (f"Predicted / {measured.lower()}", "Attainment", "TTFT p50", "TTFT p95", "TPOT p50", "TPOT p95")
    return [
        Table("Capacity", (stretch, "Predicted", measured), capacities, caption, terminal=True),
        Table("Each load", header, loads, "The twin was given the same requests.", terminal=True),
    ]


def _figures(point: Point) -> tuple[str, ...]:
    latencies = point.ttft_ms.p50, point.ttft_ms.p95, point.tpot_ms.p50, point.tpot_ms.p95
    return percent(point.attainment), *map(millis, latencies)


def _range(sweep: Sweep) -> str:
    if sweep.limit_found and sweep.failed_load:
        return f"{number(sweep.capacity_load)} to {load_words(sweep, sweep.failed_load)}"
    if sweep.capacity_load:
        return f"{load_words(sweep, sweep.capacity_load)} or more"
    return f"under {load_words(sweep, sweep.failed_load)}" if sweep.failed_load else UNKNOWN
