"""Opening a trace or a record file, plain or gzipped."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import msgspec

from gateway.core.errors import InputError

RECORDS_FILE, SWEEP_FILE = "requests.jsonl", "sweep.jsonl"
BROKEN_OFF = '{"(the gzip file ends early)'
_SURROGATE = re.compile(r"(?<!\\)\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)
_JSON = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


def locate(path: Path) -> Path:
    """The file itself, or the records of a run folder. A capacity study that did not finish has only its sweep."""
    file = path / RECORDS_FILE if path.is_dir() else path
    if not file.exists() and (path / SWEEP_FILE).exists():
        file = path / SWEEP_FILE
    if not file.exists():
        raise InputError(f"{file}: no such file")
    if not file.is_file():
        raise InputError(f"{file} is not a regular file; it is read more than once, so save it first")
    return file


def trace_files(path: Path) -> list[Path]:
    """As `locate`, or the JSON files of a folder that is no run's."""
    if path.is_dir() and not (path / RECORDS_FILE).exists():
        named = (file for file in path.iterdir() if file.name.lower().endswith(_JSON) and file.name[0] != ".")
        if files := sorted(filter(Path.is_file, named)):
            return files
    return [locate(path)]


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        zipped = raw.read(2) == b"\x1f\x8b"
    try:
        # A stray byte in a title or an unused column does no harm, and one in a number makes that row bad.
        with (gzip.open if zipped else open)(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield file
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged or unfinished gzip file: {error}") from None


def lines_of(file: Iterable[str]) -> Iterator[str]:
    """Where a gzip file breaks off, its last line is a torn one."""
    try:
        yield from file
    except EOFError:
        yield BROKEN_OFF


def is_torn(line: str) -> bool:
    """Whether it is a JSON object's beginning. It need not be the last: a gateway that starts again appends."""
    text = line.rstrip().rstrip("\0")  # a power cut can leave zeros in place of the last write
    try:
        msgspec.json.decode(_SURROGATE.sub("", text), type=dict)  # it would call half of a pair truncated
    except (msgspec.DecodeError, RecursionError) as error:
        # A number that was cut after its point or sign is called invalid.
        return text[:1] in "{" and ("truncated" in str(error) or text.endswith(tuple(".-+e")))
    return False


class TornRows:
    """Is told the place of each row that was skipped."""

    def __init__(self) -> None:
        self._count, self._first = 0, ""

    def __call__(self, place: str) -> None:
        self._count, self._first = self._count + 1, self._first or place

    @property
    def notes(self) -> tuple[str, ...]:
        more = f", and {self._count - 1:,} more" * (self._count > 1)
        return (f"{self._first}: skipped a row that was cut short{more}.",) * bool(self._count)
