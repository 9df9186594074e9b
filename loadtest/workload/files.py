"""Opening a trace or a record file, plain or gzipped."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gateway.core.errors import InputError

RECORDS_FILE = "requests.jsonl"
_JSON = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


def locate(path: Path) -> Path:
    """The file itself, or the records of a run folder."""
    file = path / RECORDS_FILE if path.is_dir() else path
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
