"""A trace file as numbered rows of named cells, be it a table, JSON Lines or a JSON list."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import msgspec

from gateway.core.errors import InputError
from loadtest.workload.files import is_torn, lines_of
from loadtest.workload.formats import RECORDS, Format, ReadOptions, fold, recognise, unknown_format
from loadtest.workload.imported import Tool, tool_of

MAX_TITLE_LINES = 100
MAX_DOCUMENT_CHARS = 1 << 30
_DELIMITERS = ",;\t|"
ASIDES = ("#", "//", "```")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class BadRowError(ValueError):
    def __init__(self, cause: object, column: str | int | None = None) -> None:
        super().__init__(str(cause))
        self.column = column


class TornRowError(BadRowError):
    pass


class Sheet:
    """Rows stay raw until `fields` is asked, so that one outside the slice costs only its time cell."""

    format: Format
    names: list[str]  # the header, or the first row's keys
    decimal_mark: str | None = "."
    line = 0  # of the row last given
    _rows: Iterator[tuple[int, Any]]

    def __iter__(self) -> Iterator[Any]:
        for line, row in self._rows:
            self.line = line
            yield row

    def first_rows(self, count: int) -> list[Any]:
        """They are still given by the iteration."""
        first = list(islice(self._rows, count))
        self._rows = chain(first, self._rows)
        return [row for _, row in first]

    def cell(self, row: Any, name: str) -> object:
        return self.fields(row).get(name)

    def fields(self, row: Any) -> dict[str, Any]:
        if isinstance(row, BadRowError):
            raise row
        if not isinstance(row, dict):
            raise BadRowError("a row must be a JSON object")
        return row

    def is_filler(self, row: Any) -> bool:
        """Whether a row that could not be read holds no data anyway."""
        return False

    def spelling(self, name: str) -> str:
        """The file's own way of writing a field's name."""
        if name in self.names:
            return name
        return next((own for own in self.names if fold(own) == fold(name)), name)


class DelimitedSheet(Sheet):
    def __init__(self, file: TextIO, header_line: int, names: list[str], delimiter: str, format: Format) -> None:
        self.format, self.names = format, names
        self.decimal_mark = "." if delimiter == "," else None
        self._rows = self._read(file, delimiter, header_line)
        self._position = {name: index for index, name in enumerate(names)}

    def _read(self, file: TextIO, delimiter: str, header_line: int) -> Iterator[tuple[int, list[str]]]:
        reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True), header_line
        try:
            for row in reader:
                yield (line := header_line + reader.line_num), row
        except csv.Error as error:
            self.line = line + 1
            raise BadRowError(f"{error}; is a quote left open?") from None

    def cell(self, row: list[str], name: str) -> object:
        try:
            return row[self._position[name]]
        except LookupError:
            return None

    def fields(self, row: list[str]) -> dict[str, Any]:
        if any(map(str.strip, row[len(self.names) :])):
            raise BadRowError(f"the row has {len(row)} cells and the header {len(self.names)}", len(self.names) + 1)
        return dict(zip(self.names, row, strict=False))

    def is_filler(self, row: list[str]) -> bool:
        text = "".join(row).strip()
        comment = text.startswith("# ") or (text.startswith(ASIDES) and len(row) < len(self.names))  # not #DIV/0!
        return not text or comment or fold(text) == fold("".join(self.names))


class Objects(Sheet):
    def __init__(self, path: Path, rows: Iterator[tuple[int, Any]], options: ReadOptions) -> None:
        passed = []
        for first in rows:
            passed.append(first)
            if isinstance(first[1], dict) or not (options.skip_bad_rows or isinstance(first[1], TornRowError)):
                break
        if not passed:
            raise InputError(f"{path} holds no requests")
        self.line = first[0]
        self._rows = chain(passed, rows)
        try:
            self.names = list(self.fields(first[1]))
            format = recognise(self.names, options)
            tool = None if format and format.input else tool_of(first[1])
        except ValueError as error:
            raise located(path, self.line, error if isinstance(error, BadRowError) else BadRowError(error)) from None
        if tool:
            self._rows, self.names = _imported(tool, self._rows), []
            time = RECORDS.time if tool.timed else None
            format = replace(RECORDS, name=tool.name, time=time, logged=tool.logged, imported=True)
        if format is None:
            raise unknown_format(f"{path}, line {self.line}", self.names, options)
        self.format = format


def _imported(tool: Tool, objects: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    """Where a file holds several runs, each is a numbered scenario."""
    runs = _runs(tool, objects)
    if not tool.logged and len(listed := list(runs)) > 1:
        for number, (_, run) in enumerate(listed, 1):
            for row in filter(lambda row: isinstance(row, dict), run):
                row["scenario"] = str(number)
    return ((line, row) for line, run in (runs if tool.logged else listed) for row in run)


def _runs(tool: Tool, objects: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, list[Any]]]:
    for line, fields in objects:
        try:
            runs: list[list[Any]] = tool.runs(fields) if isinstance(fields, dict) else [[fields]]
        except (ValueError, KeyError, msgspec.ValidationError) as error:
            runs = [[BadRowError(f"cannot read this {tool.name}: {error}")]]
        yield from ((line, run) for run in runs)


def located(path: Path, line: int, error: BadRowError) -> InputError:
    column = "" if error.column is None else f", column {error.column}"
    return InputError(f"{path}, line {line}{column}: {error}")


def open_sheet(path: Path, file: TextIO, options: ReadOptions) -> Sheet:
    """Passes over title lines until one opens JSON or is a known header."""
    widest: tuple[int, list[str]] = (0, [])
    for number in range(1, MAX_TITLE_LINES + 1):
        line = file.readline(MAX_DOCUMENT_CHARS)
        if "\0" in line:
            raise InputError(f"{path} is not UTF-8 text; save it as CSV or JSON Lines in UTF-8")
        if re.match(r"\s*(\[\s*[{\]]|[{\[]\s*$)", line):
            return Objects(path, _document(path, line + file.read(MAX_DOCUMENT_CHARS - len(line)), number), options)
        if line.lstrip().startswith("{"):
            return Objects(path, _lines(chain([line], lines_of(file)), number), options)
        for delimiter in _DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line[:65536]], delimiter=delimiter), [])]
            format = recognise(names, options)
            if format and format.input:
                return DelimitedSheet(file, number, names, delimiter, format)
            if sum(map(bool, names)) > len(widest[1]):
                widest = (number, list(filter(None, names)))
    if not widest[1]:
        raise InputError(f"{path} holds no requests")
    raise unknown_format(f"{path}, line {widest[0]}", widest[1], options)


def _lines(lines: Iterator[str], first_line: int) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, first_line):
        try:
            yield number, msgspec.json.decode(line)
        except (msgspec.DecodeError, RecursionError):
            text = line.strip().lstrip("\ufeff")  # files that were joined keep their byte order marks
            if text and not text.startswith(ASIDES):
                yield number, _decode_slowly(text.removesuffix(","))


def _decode_slowly(text: str) -> Any:
    """The standard parser takes NaN, as pandas writes it, and says where a fault is."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if is_torn(text):
            return TornRowError("not valid JSON: it was cut short", error.colno)
        return BadRowError(f"not valid JSON ({error.msg})", error.colno)
    except (RecursionError, ValueError):
        return BadRowError("JSON that is nested too deeply, or a number that is too long")


def _document(path: Path, text: str, line: int) -> Iterator[tuple[int, Any]]:
    """The items of a JSON list, or a run of indented objects."""
    if len(text) >= MAX_DOCUMENT_CHARS:
        raise InputError(f"{path}: a JSON list may hold 1 GiB; save it as JSON Lines, which has no limit")
    text = text.rstrip().removesuffix("```")
    is_list = text.lstrip().startswith("[")
    first_line, counted, position = line, 0, text.index("[") + 1 if is_list else 0
    while True:
        gap = _BETWEEN_ITEMS.match(text, position)
        start = gap.end() if gap else position
        if text[start : start + 1] == ("]" if is_list else "") and not text[start + 1 :].strip():
            return
        line, counted = line + text.count("\n", counted, start), start
        try:
            item, position = json.JSONDecoder().raw_decode(text, start)
        except json.JSONDecodeError as error:
            fault = BadRowError(f"not valid JSON ({error.msg})", error.colno)
            raise located(path, first_line + error.lineno - 1, fault) from None
        except (RecursionError, ValueError):
            raise located(path, line, BadRowError("JSON that is nested too deeply")) from None
        yield line, item
