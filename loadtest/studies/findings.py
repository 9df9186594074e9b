"""A study under way and its end: every run is kept as it finishes, and stopping early loses none of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gateway.core.errors import InputError
from loadtest.known_error import largest_error
from loadtest.live.progress import Watch
from loadtest.studies.detail import Detail
from loadtest.studies.measure import Measurement, Subject, notes_of
from loadtest.studies.results import Study

Keep = Callable[[Measurement, str, int], None]  # a finished run, the name of its arm or point, and its repeat
Follow = Callable[[str, int], Watch | None]  # is told the same of a run that is about to begin


def discard(run: Measurement, name: str, repeat: int) -> None:
    """For a caller that wants only the answer."""


@dataclass
class Findings:
    study: Study
    details: dict[str, Detail] = field(default_factory=dict)
    error: InputError | None = None  # what ended it early, unless that was the user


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
    if not subject.has_slo and not runs[0].tally:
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
