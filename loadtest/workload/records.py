"""Record files: a gateway's request log, or the `requests.jsonl` of a run."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar, overload

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import RECORD_VERSION, Record
from loadtest.workload.files import is_torn, lines_of, locate, open_text

Kind = TypeVar("Kind", bound=Record)


class RunRecord(Record, kw_only=True):
    """With what tells apart the runs in one file."""

    scenario: str | None = None
    repeat: int | None = None  # with `arm`, in a study


@overload
def read_records(path: Path | str) -> Iterator[Record]: ...
@overload
def read_records(path: Path | str, kind: type[Kind]) -> Iterator[Kind]: ...
def read_records(path: Path | str, kind: type[Record] = Record) -> Iterator[Record]:
    """The records of a file, plain or gzipped, or of a run folder. A subclass as `kind` reads further fields."""
    return _read(Path(path), kind, None)


@overload
def read_log(path: Path, on_torn: Callable[[str], None]) -> Iterator[Record]: ...
@overload
def read_log(path: Path, on_torn: Callable[[str], None], kind: type[Kind]) -> Iterator[Kind]: ...
def read_log(path: Path, on_torn: Callable[[str], None], kind: type[Record] = Record) -> Iterator[Record]:
    """As `read_records`, but a row that a crash or a copy cut short is skipped, and `on_torn` is told its place."""
    return _read(path, kind, on_torn)


def _read(path: Path, kind: type[Kind], on_torn: Callable[[str], None] | None) -> Iterator[Kind]:
    file, decode = locate(path), msgspec.json.Decoder(kind).decode
    with open_text(file) as text:
        for number, line in enumerate(lines_of(text) if on_torn else text, 1):
            try:
                try:
                    record = decode(line)
                except msgspec.DecodeError:
                    if not line.strip():
                        continue
                    record = _decode_loosely(line, kind)
                if record.v > RECORD_VERSION:
                    check_version(record.v)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                if not (on_torn and is_torn(line)):
                    raise InputError(f"{file}, line {number}: {error}") from None
                on_torn(f"{file}, line {number}")
            else:
                yield record


def write_records(path: Path, records: Iterable[Record]) -> None:
    encoder = msgspec.json.Encoder()
    with path.open("wb") as file:
        file.writelines(encoder.encode(record) + b"\n" for record in records)


def check_version(version: object) -> None:
    if isinstance(version, int | float) and version > RECORD_VERSION:
        raise ValueError(f"record format {version} is newer than this weir reads ({RECORD_VERSION}); upgrade weir")


def _decode_loosely(line: str, kind: type[Kind]) -> Kind:
    fields = msgspec.json.decode(line, type=dict)
    check_version(fields.get("v"))
    # Null means unknown in every field, also in those that have a default.
    return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind, strict=False)
