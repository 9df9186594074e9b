"""From a study's options to its run folder and exit status."""

import signal
import sys
import time
from collections.abc import Sequence
from math import inf

from loadtest.commands.options import Setup
from loadtest.report.answer import headline, leader
from loadtest.report.folder import DETAILS, MANIFEST, REQUESTS, RESULTS, SUMMARY, RunFolder, StoredRun
from loadtest.report.layout import study_page
from loadtest.report.manifest import manifest
from loadtest.report.terminal import say
from loadtest.report.units import number, percent
from loadtest.studies.findings import Findings
from loadtest.studies.measure import Measurement, Subject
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


class Output:
    """Made before any load is sent, so that a folder that cannot be written costs no run."""

    def __init__(self, setup: Setup, kind: str, rows: str = REQUESTS, files: Sequence[str] = RESULTS) -> None:
        self.folder = RunFolder(setup.out, kind, files)
        self._setup, self._rows = setup, rows
        interrupt_on_signals()

    def keep(self, run: Measurement, name: str, repeat: int) -> None:
        self.folder.append(self._rows, run.records, arm=name, repeat=repeat)
        result = run.result
        say(f"{name}, repeat {repeat}: {number(result.goodput_rps)} good/s, {percent(result.attainment)}", err=True)

    def finish(self, findings: Findings, subjects: Sequence[Subject], specs: Sequence[WorkloadSpec]) -> None:
        study = findings.study
        study.headline = headline(study)
        described = manifest(subjects, specs, self._setup.seed)
        self.folder.write_json(SUMMARY, study)
        self.folder.write_json(MANIFEST, described)
        self.folder.write_json(DETAILS, findings.details, indent=-1)
        self.folder.publish(study_page(StoredRun(study, findings.details, described)))
        if findings.error:
            raise findings.error
        if study.interrupted:
            sys.exit(INTERRUPTED)
        self.exit_if_below_minimum(leader(study).attainment)

    def exit_if_below_minimum(self, attainment: float) -> None:
        least = self._setup.min_attainment
        if least is not None and attainment < least:
            say(f"Attainment of {percent(attainment)} is below --min-attainment {percent(least)}.", err=True)
            sys.exit(BELOW_MINIMUM)
