"""From a study's options to its run folder, and its exit status or returned result."""

import signal
import sys
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf
from typing import Any

import msgspec

from gateway.core.record import Record
from loadtest.commands.next_command import study_diagnosis
from loadtest.commands.options import Setup
from loadtest.live.progress import Watch
from loadtest.report.answer import headline, leader
from loadtest.report.folder import DETAILS, MANIFEST, REPORT, REQUESTS, RESULTS, SUMMARY, RunFolder, StoredRun
from loadtest.report.journal import Journal
from loadtest.report.layout import study_page
from loadtest.report.manifest import manifest
from loadtest.report.page import Page, render
from loadtest.report.terminal import say, show
from loadtest.report.units import number, percent
from loadtest.studies.findings import Findings, fallback_notes
from loadtest.studies.measure import Measurement, Subject
from loadtest.studies.results import Study
from loadtest.studies.summary import Summary
from loadtest.workload.spec import WorkloadSpec

BELOW_MINIMUM, INTERRUPTED = 1, 130
ECHO_S = 0.5


def interrupt_on_signals() -> None:
    """SIGTERM acts as Ctrl-C. `timeout` sends a signal twice, and the second must not cost the report."""
    last = -inf

    def interrupt(*_: object) -> None:
        nonlocal last
        previous, last = last, time.monotonic()
        if last - previous > ECHO_S:
            raise KeyboardInterrupt

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, interrupt)


def exit_below_minimum(study: Study) -> None:
    say(" ".join(study.failed_gates), err=True)
    sys.exit(BELOW_MINIMUM)


@dataclass(frozen=True)
class StudyResult:
    records: list[Record] = field(repr=False)  # the rows of requests.jsonl
    summary: dict[str, Any]  # summary.json
    passed: bool  # False below `min_attainment` or `min_token_attainment`, where the command exits with 1


class Output:
    """Made before any load is sent, so that a folder that cannot be written costs no run."""

    def __init__(self, setup: Setup, kind: str, rows: str = REQUESTS, files: Sequence[str] = RESULTS) -> None:
        self._setup, self._rows = setup, rows
        self._records: list[Record] = []  # kept only for a Python caller
        self._journals: dict[str, Journal] = {}
        self._writes = setup.out is not None or not setup.from_python
        if self._writes:
            self.folder = RunFolder(setup.out, kind, files)
        if not setup.from_python:
            interrupt_on_signals()

    def follow(self, name: str | None = None, repeat: int = 1) -> Watch | None:
        """For a run that is about to begin. Its records are written as they end, until `add` or `keep` has them all."""
        if not self._writes:
            return None
        journal = self._journal(self._rows)
        journal.settle([])
        return partial(journal.draft, arm=name, repeat=repeat) if name else journal.draft

    def add(self, records: Sequence[Record], name: str = REQUESTS, **labels: object) -> None:
        if self._writes:
            self._journal(name).settle(records, **labels)
        if self._setup.from_python and name == REQUESTS:
            self._records += records

    def _journal(self, name: str) -> Journal:
        warn = warnings.warn if self._setup.from_python else partial(say, err=True)
        return self._journals.setdefault(name, Journal(partial(self.folder.file, name), warn))

    def keep(self, run: Measurement, name: str, repeat: int) -> None:
        self.add([msgspec.structs.replace(record, arm=name) for record in run.records], self._rows, repeat=repeat)
        if not self._setup.from_python:
            figures = f"{number(run.result.goodput_rps)} good/s, {percent(run.result.attainment)}"
            if run.tally:
                figures = f"{number(run.result.turns_per_min)} turns/min, {percent(run.result.cache_hit_rate)} hits"
            say(f"{name}, repeat {repeat}: {figures}", err=True)

    def finish(self, findings: Findings, subjects: Sequence[Subject], specs: Sequence[WorkloadSpec]) -> StudyResult:
        study = findings.study
        study.headline = headline(study)
        study.notes[:0] = fallback_notes(study)
        study.failed_gates = self.failed_gates(leader(study))
        if findings.diagnosed:
            folder = self.folder.path if self._writes else None
            study.diagnosis = study_diagnosis(findings.diagnosed, self._setup, folder)
        if self._writes:
            stored = StoredRun(study, findings.details, manifest(subjects, specs, self._setup.seed))
            self.write(stored, study_page(stored), quiet=self._setup.from_python)
        if findings.error:
            raise findings.error
        if study.interrupted:
            raise KeyboardInterrupt if self._setup.from_python else SystemExit(INTERRUPTED)
        if study.failed_gates and not self._setup.from_python:
            exit_below_minimum(study)
        summary = msgspec.json.decode(msgspec.json.encode(study))
        return StudyResult(self._records, summary, passed=not study.failed_gates)

    def write(self, run: StoredRun, page: Page, *, quiet: bool = False) -> None:
        """The summary follows all that it describes, so a folder that has one is whole."""
        folder = self.folder
        try:
            for journal in self._journals.values():
                journal.close()
            folder.file(REQUESTS).touch()
            folder.write_json(MANIFEST, run.manifest)
            folder.write_json(DETAILS, run.details, indent=-1)
            folder.write_json(SUMMARY, run.study)
            if quiet:
                folder.write(REPORT, render(page))
            else:
                folder.publish(page)
        except BrokenPipeError:
            raise
        except OSError as error:
            if not quiet:
                show(page)
            kept = f"`weir report {folder.path}` opens what was written"
            raise OSError(error.errno, f"cannot write all of {folder.path} ({error.strerror}); {kept}") from None

    def failed_gates(self, found: Summary) -> list[str]:
        gates = (
            ("Attainment", found.attainment, "--min-attainment", self._setup.min_attainment),
            ("Token attainment", found.token_attainment, "--min-token-attainment", self._setup.min_token_attainment),
        )
        return [
            f"{name} of {percent(share)} is below {flag} {percent(least)}."
            for name, share, flag, least in gates
            if least and share < least
        ]
