"""A study from records alone: those of a run that did not finish, a request log, or another tool's result."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from msgspec.structs import asdict

from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.slo import Slo
from loadtest.studies.detail import Detail, detail, of_repeats
from loadtest.studies.findings import Findings
from loadtest.studies.results import ComparedArm, Study
from loadtest.studies.summary import summarize
from loadtest.workload.files import TornRows
from loadtest.workload.model import end_s
from loadtest.workload.records import RunRecord, read_log

Runs = Sequence[list[Record]]


def recorded_findings(path: Path, slo: Slo | None) -> Findings:
    """Without an `slo`, each record is judged by the one that it names."""
    torn = TornRows()
    arms: dict[str, dict[int | None, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for row in read_log(path, torn, RunRecord):
        row.hash_ids, row.choices = None, max(row.choices, 1)
        arms[row.scenario or (row.repeat and row.arm) or ""][row.repeat].append(row)
    by_arm = {name: [_from_zero(run) for run in repeats.values()] for name, repeats in arms.items()}
    runs = [run for repeats in by_arm.values() for run in repeats]
    records = [record for run in runs for record in run]
    if not records:
        raise InputError(" ".join([f"{path} holds no records.", *torn.notes]))
    if all(record.outcome == "ok" and record.e2e_ms is None for record in records):
        raise InputError(f"{path} has no timings (e2e_ms), so it is a trace; `weir trace` describes it")
    slos = {str(slo)} if slo is not None else {record.slo or "" for record in records}
    study = Study(
        **asdict(summarize(records, slo, _window_s(runs))),
        kind="report",
        name=path.name,
        simulated=any(record.simulated for record in records),
        workload=path.name,
        target=", ".join(sorted({record.model for record in records if record.model})[:5]) or "an unnamed model",
        slo=max(slos),
        notes=[*torn.notes, "Rates are taken from the first arrival to the last answer."],
    )
    if len(slos) > 1:
        study.notes.append(f"The records name {len(slos)} SLOs, and each is judged by its own.")
    elif not study.slo and study.good:
        study.notes.append("No SLO applies, so every whole response counts as good; give one with --slo.")
    if list(by_arm) != [""]:
        study.arms = [_arm(name, repeats, slo) for name, repeats in by_arm.items()]
    details = {name or study.name: _detail(repeats, slo) for name, repeats in by_arm.items()}
    return Findings(study, details)


def _detail(runs: Runs, slo: Slo | None) -> Detail:
    return of_repeats([detail(run, slo, _window_s([run])) for run in runs], [record for run in runs for record in run])


def _arm(name: str, runs: Runs, slo: Slo | None) -> ComparedArm:
    summary = summarize([record for run in runs for record in run], slo, _window_s(runs))
    each = [summarize(run, slo, _window_s([run])) for run in runs]
    summary.output_tokens_per_s = fmean(run.output_tokens_per_s for run in each)
    return ComparedArm(**asdict(summary), name=name, goodputs=[run.goodput_rps for run in each])


def _from_zero(records: list[Record]) -> list[Record]:
    """By Unix time if all have it, since logs may be joined across gateways."""
    if all(record.time for record in records):
        for record in records:
            record.arrival_s = record.time or 0.0
    first = min(record.arrival_s for record in records)
    for record in records:
        record.arrival_s -= first
    return records


def _window_s(runs: Runs) -> float:
    return sum(max(map(end_s, run)) for run in runs) or 1.0
