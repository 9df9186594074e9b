"""One deployment at one load, measured as `weir capacity` measures a point. A worker process runs this."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from time import process_time
from typing import NamedTuple

from gateway.core.record import Record
from loadtest.studies.measure import Measurement, Subject
from loadtest.studies.results import Point
from loadtest.studies.search import OutOfRange
from loadtest.studies.sweep import LoadSearch, Method
from loadtest.workload.model import end_s
from loadtest.workload.spec import WorkloadSpec


class Entry(NamedTuple):
    subject: Subject
    spec: WorkloadSpec
    method: Method
    load: float
    keeps_records: bool


class Heat(NamedTuple):
    point: Point | None  # None if the load is more than one run may have
    cpu_s: float = 0.0
    lasted: float = 0.0  # the share of its requests that had ended when it was given up
    streams: int = 0  # the most that one replica decoded at once
    run: Measurement | None = None

    @property
    def passed(self) -> bool:
        return bool(self.point and self.point.passed)

    @property
    def merit(self) -> tuple[float, ...]:
        """Orders heats at one load."""
        if not self.point:
            return ()
        return self.passed, self.lasted, self.point.attainment - (self.point.waiting_share or 0.0)


def run_heat(entry: Entry) -> Heat:
    began, search = process_time(), LoadSearch(entry.subject, entry.spec, entry.method)
    try:
        point = search.point(entry.load)
    except OutOfRange:
        return Heat(None)
    run = search.runs[entry.load]
    lasted = 1 - sum(record.reason == "gave_up" for record in run.records) / (len(run.records) or 1)
    kept = replace(run, rerun=None, records=run.records if entry.keeps_records and point.passed else [])
    return Heat(point, process_time() - began, lasted, _most_streams(run.records), kept)


def _most_streams(records: Sequence[Record]) -> int:
    changes: dict[str | None, list[tuple[float, int]]] = defaultdict(list)
    for record in records:
        if record.outcome == "ok":
            first_ms = record.ttft_ms if record.stream else record.queue_ms
            changes[record.replica] += (record.arrival_s + (first_ms or 0.0) / 1000, 1), (end_s(record), -1)
    return max((max(accumulate(change for _, change in sorted(each))) for each in changes.values()), default=0)
