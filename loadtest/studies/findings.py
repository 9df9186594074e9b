"""A study under way and its end: every run is kept as it finishes, and stopping early loses none of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gateway.core.errors import InputError
from gateway.diagnosis.causes import Readings
from gateway.diagnosis.symptoms import Symptoms
from loadtest.known_error import largest_error
from loadtest.live.progress import Watch
from loadtest.studies.detail import Detail
from loadtest.studies.measure import Measurement, Subject, notes_of
from loadtest.studies.results import Study
from loadtest.workload.spec import WorkloadSpec

Keep = Callable[[Measurement, str, int], None]  # a finished run, the name of its arm or point, and its repeat
Follow = Callable[[str, int], Watch | None]  # is told the same of a run that is about to begin


def discard(run: Measurement, name: str, repeat: int) -> None:
    """For a caller that wants only the answer."""


class Diagnosed(NamedTuple):
    """The run whose misses a study explains."""

    run: Measurement
    spec: WorkloadSpec
    label: str = ""  # which of the study's runs it is

    def symptoms(self) -> Symptoms:
        symptoms, settings = Symptoms(), self.run.subject.settings
        for record in self.run.records:
            symptoms.add(record, settings.slo_for(record.model, record.service_class))
        return symptoms

    def readings(self) -> Readings:
        engine, tester = self.run.result.engine, self.run.result.tester
        return Readings(
            kv_usage=None if engine.kv_headroom is None else 1 - engine.kv_headroom,
            cache_hit_rate=engine.cache_hit_rate,
            tester_cpu=tester.cpu_share if tester else None,
            tester_behind=bool(tester and tester.bottleneck),
        )


@dataclass
class Findings:
    study: Study
    details: dict[str, Detail] = field(default_factory=dict)
    error: InputError | None = None  # what ended it early, unless that was the user
    diagnosed: Diagnosed | None = None


@dataclass
class EarlyEnd:
    interrupted: bool = False
    error: InputError | None = None

    @contextmanager
    def catching(self, measured: Callable[[], object]) -> Iterator[None]:
        """Ctrl-C or a lost target ends the block. With nothing `measured` by then, there is nothing to report."""
        try:
            yield
        except (KeyboardInterrupt, InputError) as cause:
            if not measured():
                raise
            self.interrupted = True
            self.error = cause if isinstance(cause, InputError) else None


def fallback_notes(study: Study) -> list[str]:
    """A policy that fails loses no request, so nothing else in the figures shows that they are not its own."""
    errors: Counter[str | None] = Counter()
    for result in (*study.arms, *(point for sweep in study.sweeps for point in sweep.points)) or (study,):
        errors[result.policy] += result.policy_errors
    return [
        f"The policy {policy} failed on {count:,} of its choices, so those figures are least-inflight's."
        for policy, count in (+errors).items()
    ]


def context_of(subject: Subject, workload: str, runs: Sequence[Measurement], interrupted: bool) -> dict[str, Any]:
    """The fields of a Study that say what was run."""
    notes = notes_of(runs)
    if estimated := largest_error(run.subject.target.estimated for run in runs):
        notes.insert(0, estimated.caveat)
    if interrupted:
        notes.insert(0, "Stopped early: this is what had been measured by then.")
    if not subject.has_slo and not runs[0].tally and any(run.result.good for run in runs):
        notes.append(f"No SLO applies, so every whole response counts as good; {subject.slo_hint}.")
    return {
        "simulated": any(run.subject.target.simulated for run in runs),
        "estimated": estimated,
        "interrupted": interrupted,
        "target": subject.target.label,
        "workload": workload,
        "slo": str(subject.slo),
        "dropped": max(run.dropped for run in runs),
        "drawn": runs[0].drawn,
        "notes": notes,
    }
