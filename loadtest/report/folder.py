"""The run folder: writing one without losing what was there, and reading one of any earlier version."""

import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.slo import Slo
from loadtest.report.answer import headline
from loadtest.report.journal import encoded, replacing
from loadtest.report.page import Page, render
from loadtest.report.terminal import say, show
from loadtest.report.units import count as counted
from loadtest.studies.autoscale.findings import Autoscaling
from loadtest.studies.detail import Detail
from loadtest.studies.incident.findings import Incident
from loadtest.studies.recorded import recorded_findings
from loadtest.studies.results import FORMAT_VERSION, Study
from loadtest.studies.tune.findings import Tuning
from loadtest.workload.files import RECORDS_FILE, SWEEP_FILE

SUMMARY, REQUESTS, REPORT = "summary.json", RECORDS_FILE, "report.html"
MANIFEST, DETAILS, SWEEP = "manifest.json", "details.json", SWEEP_FILE
RESULTS = (SUMMARY, REQUESTS, REPORT, MANIFEST, DETAILS, SWEEP)
# Those whose summaries have more fields.
KINDS: dict[str, type[Study]] = {"tune": Tuning, "autoscale": Autoscaling, "incident": Incident}

T = TypeVar("T")


class RunFolder:
    """Checked before any load is sent, and left untouched until there is something to write."""

    def __init__(self, out: Path | None, kind: str, files: Sequence[str] = RESULTS) -> None:
        """Any of `files` that an earlier run left there are moved aside."""
        self.path = out or Path("runs", f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}")
        self._named = out is not None
        self._results = files
        self._begun = False
        self._earlier: Path | None = None
        check_writable(self.path)

    def write(self, name: str, text: str) -> None:
        with replacing(self.file(name)) as new:
            new.write_text(text, encoding="utf-8", errors="replace")

    def write_json(self, name: str, content: object, indent: int = 2) -> None:
        self.write(name, msgspec.json.format(msgspec.json.encode(content), indent=indent).decode() + "\n")

    def append(self, name: str, records: Iterable[Record]) -> None:
        with self.file(name).open("ab") as file:
            file.writelines(encoded(records, {}))

    def publish(self, page: Page, name: str = REPORT) -> None:
        self.write(name, render(page))
        show(page)
        say("")
        if self._earlier:
            say(f"The earlier results in {self.path} were moved to {self._earlier}")
        say(f"Report: {self.path / name}")

    def file(self, name: str) -> Path:
        if not self._begun:
            self._begin()
            self._begun = True
        return self.path / name

    def _begin(self) -> None:
        if not self._named:
            self.path, self._named = _new_folder(self.path), True
        self.path.mkdir(parents=True, exist_ok=True)
        if earlier := [self.path / name for name in self._results if (self.path / name).exists()]:
            self._earlier = _new_folder(self.path / "earlier")
            for file in earlier:
                file.rename(self._earlier / file.name)


def names_a_page(out: Path) -> bool:
    """Whether an --out is the report's own file, and not a folder."""
    return out.suffix.lower() in (".html", ".htm")


def check_writable(folder: Path) -> None:
    """It need not exist yet, and is not made."""
    try:
        nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}); choose another folder") from None


def cleared(path: Path) -> Path:
    """The path, with any earlier file moved aside."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and path.stat().st_size:
        aside = next(p for n in count(1) if not (p := path.with_name(f"{path.name}.{n}")).exists())
        path.rename(aside)
        say(f"The earlier {path} was moved to {aside}", err=True)
    return path


def _new_folder(wanted: Path) -> Path:
    """`wanted`, or the first of `wanted-2`, `wanted-3`, ... that nobody else has taken."""
    numbers, folder = count(2), wanted
    while True:
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            folder = wanted.with_name(f"{wanted.name}-{next(numbers)}")
        else:
            return folder


@dataclass(frozen=True)
class StoredRun:
    study: Study
    details: dict[str, Detail]
    manifest: dict[str, Any]


class _FolderVersion(msgspec.Struct):
    format_version: int


def finished(path: Path) -> bool:
    return (path / SUMMARY).is_file() and (path / SUMMARY).stat().st_size > 0


def read_run(path: Path, slo: Slo | None = None) -> StoredRun:
    """A run folder, finished or not, or a file of records. With an `slo`, the records are judged anew."""
    partial = path.is_dir() and not finished(path)
    if partial and not any((path / name).is_file() for name in (REQUESTS, SWEEP)):
        raise InputError(f"{path} is not a run folder: it has no {SUMMARY} and no records")
    if finished(path) and slo is None:
        return read_folder(path)
    found = recorded_findings(path, slo)
    study = found.study
    runs = (
        f"{counted(study.requests, 'request')} under {counted(len(study.arms), 'name')}; no winner or limit is given."
    )
    study.headline, study.interrupted = "Partial run: " * partial + (runs if study.arms else headline(study)), partial
    if partial:
        study.notes.insert(
            0, "It did not finish. Requests still in flight are missing, and they tend to be the slow ones."
        )
    return StoredRun(study, found.details, {})


def read_folder(folder: Path) -> StoredRun:
    """Only summary.json is needed. Without the other files, the report has less to show."""
    version = _read(folder / SUMMARY, _FolderVersion).format_version
    if version > FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version} and this weir reads {FORMAT_VERSION}; upgrade weir")
    study = _read(folder / SUMMARY, Study)
    return StoredRun(
        _read(folder / SUMMARY, KINDS[study.kind]) if study.kind in KINDS else study,
        _read(folder / DETAILS, dict[str, Detail]) if (folder / DETAILS).is_file() else {},
        _read(folder / MANIFEST, dict[str, Any]) if (folder / MANIFEST).is_file() else {},
    )


def _read(file: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(file.read_text(encoding="utf-8-sig"), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{file} cannot be read: {error}") from None
