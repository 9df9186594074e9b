"""Which tables and charts a report has, and in what order: for one study, or for several side by side."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gateway.core.slo import Slo
from loadtest.report import figures, tables
from loadtest.report.answer import headline, stats
from loadtest.report.figures import Shown
from loadtest.report.folder import StoredRun
from loadtest.report.manifest import manifest_table
from loadtest.report.page import Figure, Page, Section, Table
from loadtest.report.units import number, percent
from loadtest.studies.detail import Detail
from loadtest.studies.results import Result, Study, Sweep

Blocks = list[Table | Figure]


def study_page(stored: StoredRun) -> Page:
    study = stored.study
    runs = _shown(stored)
    results = [run.result for run in runs]
    winner = next((row for row, each in enumerate(results) if each.name == study.winner), None)
    sweeps = [(sweep.workload, sweep) for sweep in study.sweeps]
    answer: Blocks = [tables.capacity_table(sweep) for sweep in study.sweeps]
    answer += tables.agent_tables(results, winner)
    answer += [tables.goodput_table(results, winner)] if study.slo or not study.agents else []
    answer += [tables.deployment_table(study.arms)]
    answer += [tables.difference_table(study.comparison)] if study.comparison else []
    about: Blocks = [tables.tester_table(results)]
    about += [manifest_table(stored.manifest)] if stored.manifest else []
    return Page(
        title=f"weir {study.kind}",
        headline=study.headline or headline(study),
        context=_context(study),
        simulated=study.simulated,
        stats=stats(study),
        notes=study.notes,
        sections=[*_sections(answer, runs, sweeps, Slo.parse(study.slo)), Section("How it was measured", about)],
    )


def side_by_side(folders: Mapping[str, StoredRun]) -> Page:
    simulated = all(stored.study.simulated for stored in folders.values())
    studies = {
        name + " (simulated)" * (stored.study.simulated and not simulated): stored.study
        for name, stored in folders.items()
    }
    runs = [
        Shown(replace(result, name=name + f" / {result.name}" * (len(shown) > 1)), detail)
        for name, shown in zip(studies, map(_shown, folders.values()), strict=True)
        for result, detail in shown
    ]
    sweeps = [
        (name + f" / {sweep.workload}" * (len(study.sweeps) > 1), sweep)
        for name, study in studies.items()
        for sweep in study.sweeps
    ]
    listed = [(name, f"{study.headline or headline(study)} {_context(study)}") for name, study in studies.items()]
    answer: Blocks = [tables.sweeps_table(sweeps), tables.goodput_table([run.result for run in runs])]
    answer += [*tables.agent_tables([run.result for run in runs]), Table("Runs", (), listed)]
    slos = {study.slo for study in studies.values()}
    return Page(
        title="weir report",
        headline=_best_of(studies, [run.result for run in runs]),
        context="Separate runs are not paired, so there is no interval. `weir compare` gives one.",
        simulated=simulated,
        notes=[f"{name}: {note}" for name, study in studies.items() for note in study.notes],
        sections=_sections(answer, runs, sweeps, Slo.parse(slos.pop()) if len(slos) == 1 else Slo()),
    )


def _best_of(studies: Mapping[str, Study], results: Sequence[Result]) -> str:
    if len({(study.slo, study.workload) for study in studies.values()}) > 1:
        return f"These {len(studies)} runs differ in workload, load or SLO, so their goodput is not like for like."
    if all(len(study.sweeps) == 1 and study.sweeps[0].limit_found for study in studies.values()):
        (most, first), (less, second), *_ = sorted(
            ((s.sweeps[0].capacity_rps, n) for n, s in studies.items()), reverse=True
        )
        return f"{first} has the highest capacity: {number(most)} requests/s, {number(most / less)}x that of {second}."
    if all(result.agents for result in results):
        best = max(results, key=lambda result: result.output_tokens_per_s)
        return f"{best.name} has the most output: {number(best.output_tokens_per_s)} tokens/s."
    best = max(results, key=lambda result: result.goodput_rps)
    return (
        f"{best.name} has the most goodput: {number(best.goodput_rps)} requests/s, at"
        f" {percent(best.attainment)} attainment ({percent(best.token_attainment)} by tokens)."
    )


def _sections(answer: Blocks, runs: Sequence[Shown], sweeps: Sequence[tuple[str, Sweep]], slo: Slo) -> list[Section]:
    results = [run.result for run in runs]
    charted = any(run.detail.slices for run in runs)
    load: Blocks = []
    if sweeps:
        load += [*figures.sweep_figures(sweeps, slo), *(tables.points_table(sweep) for _, sweep in sweeps)]
    elif charted and not results[0].agents:
        load += figures.load_figures(runs)
    latency: Blocks = [*figures.latency_figures(runs, slo)] if charted else []
    served: Blocks = []
    if any(result.by_prompt_size for result in results):
        served += [figures.size_figure(results), tables.size_table(results)]
        served += [figures.miss_figure(results), tables.reasons_table(results)]
        served += [figures.cache_figure(results), tables.class_table(results)]
    where = " at capacity" * all(sweep.limit_found for _, sweep in sweeps) * bool(sweeps)
    return [
        Section("Result", [*answer, *load]),
        Section(f"Latency{where}", [*latency, tables.latency_table(results)]),
        Section(f"Who was served{where}", served),
        Section(f"Over time{where}", figures.timeline_figures([run for run in runs if run.detail.slices])),
    ]


def _shown(stored: StoredRun) -> list[Shown]:
    study = stored.study
    results: list[Result] = [
        replace(sweep.at_capacity or sweep.points[0], name=sweep.workload) for sweep in study.sweeps if sweep.points
    ]
    results = results or [*study.arms] or [study]
    return [Shown(result, stored.details.get(result.name, Detail())) for result in results]


def _context(study: Study) -> str:
    policy = f" under {study.policy}" if study.policy else ""
    slo = f"SLO {study.slo}" if study.slo else "no SLO"
    return f"{study.workload} on {study.target}{policy}; {slo}." if study.target else ""
