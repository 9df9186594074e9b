"""Record files: a gateway's request log, or the `requests.jsonl` of a run."""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar, overload

import msgspec

from gateway.core.errors import InputError
from gateway.core.record import RECORD_VERSION, Record
from loadtest.workload.files import TornRows, is_torn, lines_of, locate, open_text
from loadtest.workload.formats import RECORDS, ReadOptions, UnknownFormatError
from loadtest.workload.sheets import TornRowError, open_sheet

Kind = TypeVar("Kind", bound=Record)
_TIME = re.compile(r'\{"arrival_s":[^{]*?"time":(\d+(?:\.\d+)?),')  # in a row as weir writes it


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
    """As `read_records`, but a row that a crash or a copy cut short is skipped, and `on_torn` is told its place.

    Other load testers' results are read too.
    """
    return _read(path, kind, on_torn) if is_json_lines(path) else _converted(locate(path), kind, on_torn)


def skim_log(path: Path, start: float, end: float) -> Iterator[Record]:
    """For a log that was read before. Rows that plainly lie outside these Unix times are not even decoded."""

    def outside(line: str) -> bool:
        return (found := _TIME.match(line)) is not None and not start <= float(found[1]) < end

    return _read(path, Record, TornRows(), outside) if is_json_lines(path) else read_log(path, TornRows())


def is_json_lines(path: Path) -> bool:
    """Of records, that is. An empty file is too."""
    with open_text(locate(path)) as text:
        first = next(filter(None, map(str.strip, lines_of(text))), None)
    return first is None or (first != "{" and first[0] in "{\0" and ('"arrival_s"' in first or is_torn(first)))


def _converted(file: Path, kind: type[Kind], on_torn: Callable[[str], None]) -> Iterator[Kind]:
    """Another tool's result, or records that were saved as a table or a list."""
    with open_text(file) as text:
        try:
            sheet = open_sheet(file, text, ReadOptions())
        except UnknownFormatError:
            raise InputError(
                f"{file} is neither weir's records nor the result of a load tester that it knows"
            ) from None
        if sheet.format is not RECORDS and not sheet.format.imported:
            raise InputError(f"{file} is a trace ({sheet.format.name}), and has no timings")
        if not sheet.format.time:
            raise InputError(
                f"{file} does not say when each request was sent, so the load behind its timings is unknown"
            )
        names = {sheet.spelling(each.encode_name): each.encode_name for each in msgspec.structs.fields(kind)}
        try:
            for row in sheet:
                if isinstance(row, TornRowError) and sheet.format.logged:
                    on_torn(f"{file}, line {sheet.line}")
                elif not sheet.is_filler(row):
                    cells = sheet.fields(row).items()
                    yield _convert({names[name]: cell for name, cell in cells if name in names and cell != ""}, kind)
        except (ValueError, msgspec.ValidationError) as error:
            raise InputError(f"{file}, line {sheet.line}: {error}") from None


def _read(
    path: Path, kind: type[Kind], on_torn: Callable[[str], None] | None, skips: Callable[[str], bool] | None = None
) -> Iterator[Kind]:
    file, decode = locate(path), msgspec.json.Decoder(kind).decode
    with open_text(file) as text:
        for number, line in enumerate(lines_of(text) if on_torn else text, 1):
            if skips and skips(line):
                continue
            try:
                try:
                    record = decode(line)
                except msgspec.DecodeError:
                    if not line.strip():
                        continue
                    record = _convert(msgspec.json.decode(line, type=dict), kind)
                if record.v > RECORD_VERSION:
                    check_version(record.v)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                if "truncated" in str(error) and not is_torn(line):
                    raise InputError(f"{file}, line {number}: it holds half of a surrogate pair") from None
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


def _convert(fields: dict[str, object], kind: type[Kind]) -> Kind:
    check_version(fields.get("v"))
    # Null means unknown in every field, also in those that have a default.
    return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind, strict=False)
