"""One run of one workload, warmed up and summed up: the step that every study repeats."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import asdict, replace

from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.settings import Settings
from gateway.core.slo import Slo
from loadtest.live.progress import Watch
from loadtest.studies.detail import Detail, detail
from loadtest.studies.engines import EngineUse, engine_use
from loadtest.studies.results import Result
from loadtest.studies.sessions import AgentTally, agent_figures, tally
from loadtest.studies.summary import output_rate, summarize
from loadtest.studies.target import Run, Target
from loadtest.studies.warmup import SEAM_S, Window, between, warmed, warmed_by_sessions, without_warmup
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.model import Workload, end_s

SEED_STRIDE = 100_003  # so that the repeats of nearby seeds share no draw


@dataclasses.dataclass(frozen=True)
class Subject:
    """What is measured: a target under one set of the dispatcher's settings, whose SLO also judges the records."""

    name: str
    target: Target
    settings: Settings
    gpus: float | None = None
    tenant_classes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def slo(self) -> Slo:
        """For the requests of no class."""
        return self.settings.slo_for(self.target.model if self.settings.model_slos else None, None)

    @property
    def has_slo(self) -> bool:
        return bool(self.slo or any(each.slo for each in self.settings.classes.values()))

    @property
    def slo_hint(self) -> str:
        """For one that has no SLO."""
        other = next(iter(self.settings.model_slos), None)
        configured = f", or --model {other} for the one in the configuration" if other else ""
        return f"give one, such as --slo ttft=1s,tpot=50ms{configured}"


class Rerun(NamedTuple):
    """What `measure` needs to give agents the same run on another target."""

    workload: AgentWorkload
    seed: int
    warmup_s: float


@dataclasses.dataclass(frozen=True)
class Measurement:
    subject: Subject
    records: list[Record]
    result: Result
    interrupted: bool = False
    dropped: int = 0
    drawn: int = 0
    notes: Sequence[str] = ()
    carried: Sequence[Record] = ()  # over from the warm-up
    tally: AgentTally | None = None
    rerun: Rerun | None = None

    def require_records(self) -> None:
        if not self.records and self.interrupted:
            raise KeyboardInterrupt
        if not self.records:
            raise InputError("no request started after the warm-up; raise --duration or lower --warmup")

    def detail(self) -> Detail:
        return detail(self.records, self.subject.settings, self.result.window_s, self.carried)


def measure(
    subject: Subject,
    workload: Workload,
    seed: int = 0,
    warmup_s: float = 0.0,
    label: str | None = None,
    *,
    steady: bool = False,
    watch: Watch | None = None,
) -> Measurement:
    """Sessions start slowly and trail off. `steady` measures the turns that fall into the window, and not all."""
    watch = watch and _after_warmup(watch, warmup_s)
    if isinstance(workload, AgentWorkload):
        return _measure_agents(subject, Rerun(dataclasses.replace(workload, requests=[]), seed, warmup_s), label, watch)
    target, settings = subject.target, subject.settings
    workload = workload.within(target.context_limit).classed(subject.tenant_classes)
    if steady and not workload.concurrency and any(request.follows is not None for request in workload.requests):
        run = target.run(warmed_by_sessions(workload, warmup_s), settings, seed, label, watch)
        run = _until(run, warmup_s + workload.duration_s)
    else:
        run = target.run(warmed(workload, warmup_s), settings, seed, label, watch)
    window = without_warmup(run.records, run.window_s, warmup_s, workload.concurrency)
    return _summed_up(subject, workload, run, window, paced=bool(warmup_s))


def _after_warmup(watch: Watch, warmup_s: float) -> Watch:
    def measured(records: Sequence[Record]) -> None:
        kept = (record for record in records if record.arrival_s >= warmup_s - SEAM_S / 2)
        watch([replace(record, arrival_s=round(max(record.arrival_s - warmup_s, 0.0), 6)) for record in kept])

    return measured if warmup_s else watch


def _measure_agents(subject: Subject, rerun: Rerun, label: str | None, watch: Watch | None) -> Measurement:
    """Their warm-up is the run's own opening, since sessions take long to grow."""
    (planned, seed, warmup_s), target = rerun, subject.target
    workload = dataclasses.replace(planned, duration_s=planned.duration_s + warmup_s).within(target.context_limit)
    run = target.run(workload.classed(subject.tenant_classes), subject.settings, seed, label, watch)
    lasted_s = max(map(end_s, run.records), default=0.0)
    ran_out = any(record.session == workload.requests[-1].main_session for record in run.records)
    stop_s = min(workload.duration_s, lasted_s) if ran_out or run.interrupted else workload.duration_s
    window = between(run.records, warmup_s, stop_s)
    found = _summed_up(subject, workload, run, window, paced=True)
    counted = tally(run.records, workload, warmup_s, warmup_s + window.length_s)
    notes = list(found.notes)
    if ran_out and not workload.limit and workload.duration_s < inf:
        notes.append("The agents used up the sessions that were prepared, so some stood idle; --limit prepares more.")
    if subject.slo and subject.slo.whole_limit(2) == inf and not all(record.stream for record in window.records):
        notes.append("Turns that are not streamed have no TTFT, so all that are served pass; add tpot or e2e to --slo.")
    result = replace(found.result, **agent_figures([counted]))
    return dataclasses.replace(found, result=result, notes=notes, tally=counted, rerun=rerun)


def _summed_up(subject: Subject, workload: Workload, run: Run, window: Window, *, paced: bool) -> Measurement:
    (records, start_s, window_s, carried), target, settings = window, subject.target, subject.settings
    summary = summarize(records, settings, window_s)
    if paced:  # the engine was at full pace from the window's start, partly on requests of the warm-up
        summary.output_tokens_per_s = output_rate(run.records, start_s, start_s + window_s)
    result = Result(
        **asdict(summary),
        name=subject.name,
        policy=settings.policy if target.routed else None,
        gpus=subject.gpus,
        goodputs=[summary.goodput_rps],
        engine=engine_use(run.readings, start_s, start_s + window_s),
        tester=run.tester,
        policy_errors=run.policy_errors,
    )
    if result.cache_hit_rate is None:  # vLLM leaves cached tokens out of `usage` unless it is told otherwise
        result.cache_hit_rate = result.engine.cache_hit_rate
    notes = (*workload.notes, *run.notes)
    return Measurement(subject, records, result, run.interrupted, workload.dropped, workload.drawn, notes, carried)


def pooled(runs: Sequence[Measurement]) -> Result:
    """Several runs together. The tester is shown at its worst."""
    results = [run.result for run in runs]
    records = [record for run in runs for record in run.records]
    summary = summarize(records, runs[0].subject.settings, sum(result.window_s for result in results))
    summary.output_tokens_per_s = fmean(result.output_tokens_per_s for result in results)
    engine = EngineUse(
        **{name: _mean(getattr(result.engine, name) for result in results) for name in EngineUse.__struct_fields__}
    )
    if summary.cache_hit_rate is None:
        summary.cache_hit_rate = engine.cache_hit_rate
    testers = [result.tester for result in results if result.tester]
    tester = max(testers, key=lambda each: (each.bottleneck, each.lag_p99_ms), default=None)
    goodputs = [result.goodput_rps for result in results]
    errors = sum(result.policy_errors for result in results)
    figures = asdict(summary) | agent_figures([run.tally for run in runs if run.tally])
    return replace(results[0], **figures, goodputs=goodputs, engine=engine, tester=tester, policy_errors=errors)


def notes_of(runs: Iterable[Measurement]) -> list[str]:
    """Each kind of note once, though its figures differ from run to run."""
    kinds: dict[str, str] = {}
    for run in runs:
        for note in run.notes:
            kinds.setdefault("".join(filter(str.isalpha, note)), note)
    return list(kinds.values())


def _until(run: Run, stop_s: float) -> Run:
    records = [record for record in run.records if record.arrival_s < stop_s]
    return dataclasses.replace(run, records=records, window_s=min(run.window_s, stop_s))


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
