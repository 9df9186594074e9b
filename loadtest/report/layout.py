"""Which tables and charts a report has, and in what order: for one study, or for several side by side."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gateway.core.slo import Slo
from loadtest.report import figures, tables, trust
from loadtest.report.answer import capacity_figure, headline, stats
from loadtest.report.figures import Shown
from loadtest.report.folder import StoredRun
from loadtest.report.manifest import manifest_table
from loadtest.report.page import Figure, Page, Section, Table
from loadtest.report.units import number
from loadtest.studies.autoscale.findings import Autoscaling
from loadtest.studies.detail import Detail
from loadtest.studies.results import Result, Study, Sweep

Blocks = list[Table | Figure]
MOST_NAMED = 4  # runs, in a headline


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
    answer += [figures.repeats_figure(study.arms)] if any(len(arm.goodputs) > 1 for arm in study.arms) else []
    about: Blocks = [tables.tester_table(results)]
    about += [manifest_table(stored.manifest)] if stored.manifest else []
    return Page(
        title=f"weir {study.kind}",
        headline=study.headline or headline(study),
        context=_context(study),
        simulated=study.simulated,
        stats=stats(study),
        notes=study.notes,
        failures=study.failed_gates,
        certainty=trust.certainty(study),
        warnings=trust.warnings(study),
        diagnosis=study.diagnosis,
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
        headline=_no_winner(studies, [run.result for run in runs]),
        failures=[f"{name}: {gate}" for name, study in studies.items() for gate in study.failed_gates],
        certainty="Separate runs are not paired, so no interval tells a gain from noise. `weir compare` gives one.",
        warnings=[f"{name}: {warning}" for name, study in studies.items() for warning in trust.warnings(study)],
        simulated=simulated,
        notes=[f"{name}: {note}" for name, study in studies.items() for note in study.notes],
        sections=_sections(answer, runs, sweeps, Slo.parse(slos.pop()) if len(slos) == 1 else Slo()),
    )


def _no_winner(studies: Mapping[str, Study], results: Sequence[Result]) -> str:
    """The figures, in the order that the runs were given."""
    if len({(study.slo, study.workload) for study in studies.values()}) > 1 or not results:
        return f"These {len(studies)} runs differ in workload, load or SLO, so their goodput is not like for like."
    if all(len(study.sweeps) == 1 for study in studies.values()):
        sweeps = {name: study.sweeps[0] for name, study in studies.items()}
        what = "Capacity" + " in requests/s" * all(sweep.axis != "agents" for sweep in sweeps.values())
        found = [(name, capacity_figure(sweep)) for name, sweep in sweeps.items()]
    elif all(result.agents for result in results):
        what, found = "Output in tokens/s", [(each.name, number(each.output_tokens_per_s)) for each in results]
    else:
        what, found = "Goodput in requests/s", [(each.name, number(each.goodput_rps)) for each in results]
    listed = ", ".join(f"{figure} for {name}" for name, figure in found[:MOST_NAMED])
    return f"No winner is named. {what} is {listed}{', and more below' * (len(found) > MOST_NAMED)}."


def _sections(answer: Blocks, runs: Sequence[Shown], sweeps: Sequence[tuple[str, Sweep]], slo: Slo) -> list[Section]:
    results = [run.result for run in runs]
    charted = any(run.detail.runs[0].slices for run in runs)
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
        served += [figures.cache_figure(results), *tables.part_tables(results)]
    where = " at capacity" * all(sweep.limit_found for _, sweep in sweeps) * bool(sweeps)
    return [
        Section("Result", [*answer, *load]),
        Section(f"Latency{where}", [*latency, tables.latency_table(results)]),
        Section(f"Who was served{where}", served),
        Section(f"Over time{where}", figures.timeline_figures([run for run in runs if run.detail.runs[0].slices])),
    ]


def _shown(stored: StoredRun) -> list[Shown]:
    study = stored.study
    results: list[Result] = [
        replace(sweep.at_capacity or sweep.points[0], name=sweep.workload) for sweep in study.sweeps if sweep.points
    ]
    if isinstance(study, Autoscaling):  # its own attainment is of more than the run that its other figures describe
        results = [replace(study, attainment=study.check.twin.attainment)] if study.check else []
    else:
        results = results or [*study.arms] or [study]
    return [Shown(result, stored.details.get(result.name, Detail())) for result in results]


def _context(study: Study) -> str:
    policy = f" under {study.policy}" if study.policy else ""
    slo = f"SLO {study.slo}" if study.slo else "no SLO"
    return f"{study.workload} on {study.target}{policy}; {slo}." if study.target else ""
