"""What a row means in each format: when it arrived, and the requests it stands for."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, get_args

from gateway.core.record import Outcome
from gateway.proxy.routes import prefill_only
from loadtest.workload import bodies, cells, conventions
from loadtest.workload.clock import UNIX_FROM, TimeColumn
from loadtest.workload.formats import BODIES, RECORDS, SHAREGPT, WRAPPERS, ReadOptions, fold
from loadtest.workload.model import Arrival
from loadtest.workload.model_filter import ModelFilter
from loadtest.workload.records import check_version
from loadtest.workload.sheets import BadRowError, Sheet

UNKNOWN = 0  # a length that is still to be drawn
_ROUTE_FIELDS = ("url", "path", "route", "endpoint")
_PREFILL_NOTE = "Embeddings and other bodies that generate nothing go as one-token completions, of an estimated length."

Value = TypeVar("Value")


class Rows:
    """Rows of a time and two lengths, with or without block hashes. Methods raise BadRowError."""

    def __init__(self, sheet: Sheet, options: ReadOptions) -> None:
        self.sheet, self.options = sheet, options
        self.left_out: Counter[str] = Counter()
        self.notes: list[str] = []
        self.models = ModelFilter(options.trace_model)
        self._model = sheet.spelling("model")
        self.time_column = self._find_time_column()
        self._numbers = cells.Numbers(sheet.decimal_mark)
        self._clock = TimeColumn(self._numbers, options.time_unit, options.date_order, self._usual_unit)
        self._input = sheet.spelling(sheet.format.input or "")
        self._output = sheet.spelling(sheet.format.output or "")
        self._hashes = sheet.spelling(sheet.format.hashes)
        self._block_tokens = options.block_tokens or self._find_block_tokens()
        self._doubt_time_unit()
        if sheet.format.input == "input_length" and "session_id" in sheet.names:
            self.notes.append(
                "Each row is taken as a whole prompt. AIPerf would add the earlier turns of its session_id."
            )

    @property
    def _usual_unit(self) -> str | None:
        return self.sheet.format.time_unit

    def _first(self, read: Callable[[dict[str, Any]], Value]) -> list[Value]:
        """Of the first rows. A bad one is reported when its turn comes."""
        values = []
        for row in self.sheet.first_rows(conventions.FIRST_ROWS):
            with suppress(ValueError):
                values.append(read(self.sheet.fields(row)))
        return values

    def _find_block_tokens(self) -> int:
        if not self.sheet.format.input or self.sheet.spelling("block_tokens") in self.sheet.names:
            return self.sheet.format.block_tokens
        count = cells.Numbers(self.sheet.decimal_mark).count
        sizes = self._first(lambda row: (count(row.get(self._input)), len(cells.hash_ids(row.get(self._hashes)))))
        try:
            size, note = conventions.block_size([pair for pair in sizes if all(pair)], self.sheet.format.block_tokens)
        except ValueError as error:
            raise BadRowError(error, self._hashes) from None
        self.notes += filter(None, [note])
        return size

    def _doubt_time_unit(self) -> None:
        """Mooncake and Bailian differ in their units, and other tools use their names with either."""
        unit, format = self._usual_unit, self.sheet.format
        if self.options.time_unit or not self.time_column or not unit or format.time == RECORDS.time:
            return
        times = self._first(lambda row: self._numbers.number(row.get(self.time_column or "")))
        other_blocks = not self.options.block_tokens and self._block_tokens != format.block_tokens
        if times and times[0] < UNIX_FROM and (other_blocks or (unit == "ms" and conventions.like_seconds(times))):
            taken, other = ("milliseconds", "s") if unit == "ms" else ("seconds", "ms")
            self.notes.append(f"Its times are taken as {taken}. If they are not, give --time-unit {other}.")

    def _find_time_column(self) -> str | None:
        return self.sheet.format.time and self.sheet.spelling(self.sheet.format.time)

    def time(self, row: Any) -> float | None:
        """Seconds from any fixed moment, or None for a row that was not asked for."""
        if not self.time_column:
            return 0.0
        cell = self.sheet.cell(row, self.time_column)
        try:
            return self._clock.seconds(cell)
        except ValueError as error:
            raise BadRowError(error, self.time_column) from None

    def model(self, fields: dict[str, Any]) -> object:
        return fields.get(self._model)

    def requests(self, fields: dict[str, Any], time: float) -> list[Arrival]:
        """None, one, or the turns of a session."""
        input_tokens = _read(fields, self._input, self._numbers.count)
        output_tokens = _read(fields, self._output, self._numbers.count)
        if not input_tokens or not output_tokens:
            self.left_out["had 0 tokens, the mark of a failed request"] += 1
            return []
        hashes = _read(fields, self._hashes, cells.hash_ids)
        return [Arrival(time, input_tokens, output_tokens, hashes, self._block_tokens)]


class RecordRows(Rows):
    """weir's own records. Refused and failed ones were offered too, so they stay."""

    def __init__(self, sheet: Sheet, options: ReadOptions) -> None:
        super().__init__(sheet, options)
        optional = ("v", "time", "outcome", "route", "block_tokens", "stream", "class", "tenant", "scenario")
        self._name = {name: sheet.spelling(name) for name in (*optional, "client_attempts", "lag_ms", "simulated")}
        self._wall_clock = TimeColumn(self._numbers, None, options.date_order)
        self._by_wall_clock: bool | None = None
        self.scenarios: dict[str, float] = {}  # when each begins
        self._latest = 0.0

    def time(self, row: Any) -> float | None:
        fields = self.sheet.fields(row)
        _read(fields, self._name["v"], check_version)
        arrival = super().time(row) or 0.0
        if scenario := fields.get(self._name["scenario"]):
            return self._in_scenario(str(scenario), arrival)
        if self._by_wall_clock is None:
            self._by_wall_clock = not cells.is_empty(fields.get(self._name["time"]))
        # `arrival_s` starts again with every gateway that appends to a log; Unix time does not.
        return _read(fields, self._name["time"], self._wall_clock.seconds) if self._by_wall_clock else arrival

    def _in_scenario(self, scenario: str, arrival: float) -> float | None:
        """Each scenario counts from zero, so they are played one after another."""
        time = self.scenarios.setdefault(scenario, self._latest) + arrival
        if self.options.scenario not in (None, scenario):
            return None
        self._latest = max(self._latest, time)
        return time

    def requests(self, fields: dict[str, Any], time: float) -> list[Arrival]:
        name = self._name
        outcome = _read(fields, name["outcome"], _outcome)
        if outcome == "invalid":
            self.left_out["the server had rejected as invalid"] += 1
            return []
        if _read(fields, name["client_attempts"], self._length) > 1 and not self._from_study(fields):
            self.left_out["a caller had sent before, since a retry is no new demand"] += 1
            return []
        route = str(fields.get(name["route"]))
        if route.endswith(("tokenize", "count_tokens")):
            self.left_out["only counted tokens"] += 1
            return []
        served = outcome == "ok"
        request = Arrival(
            time,
            self._tokens(fields, self._input, served),
            1 if prefill_only(route) else self._tokens(fields, self._output, served),
            _read(fields, self._hashes, cells.hash_ids),
            self.options.block_tokens or _read(fields, name["block_tokens"], self._length) or self._block_tokens,
            stream=str(fields.get(name["stream"])).lower() != "false",
            service_class=_read(fields, name["class"], _label),
            tenant=_read(fields, name["tenant"], _label),
        )
        return [request]

    def _from_study(self, fields: dict[str, Any]) -> bool:
        """A study has one row for all of a caller's attempts, where a gateway's log has one for each."""
        lag, time, simulated = (fields.get(self._name[name]) for name in ("lag_ms", "time", "simulated"))
        return not cells.is_empty(lag) or (cells.is_empty(time) and str(simulated).lower() == "true")

    def _tokens(self, fields: dict[str, Any], column: str, served: bool) -> int:
        """A served row has its lengths, or says with a null that they are unknown."""
        if served and fields.get(column, "") is not None:
            return max(1, _read(fields, column, self._numbers.count))
        return _read(fields, column, self._length)

    def _length(self, cell: object) -> int:
        return UNKNOWN if cells.is_empty(cell) else self._numbers.count(cell)


class BodyRows(Rows):
    """Request bodies, bare or under `body` as in a batch file, with or without a time beside them."""

    def _find_time_column(self) -> str | None:
        return next((name for name in self.sheet.names if fold(name) in ("arrivals", "timestamp", "time")), None)

    @property
    def _usual_unit(self) -> str | None:
        """AIPerf's Mooncake traces may have text in place of `input_length`."""
        return "ms" if {"output_length", "payload"} & set(self.sheet.names) else None

    def _body(self, fields: dict[str, Any]) -> object:
        if not (wrapper := _wrapper(fields)):
            return {name: value for name, value in fields.items() if name not in (self.time_column, *_ROUTE_FIELDS)}
        if isinstance(fields[wrapper], str):  # as an access log has it
            with suppress(ValueError, RecursionError):
                return json.loads(fields[wrapper])
        return fields[wrapper]

    def model(self, fields: dict[str, Any]) -> object:
        body = self._body(fields)
        return super().model(body if isinstance(body, dict) else fields)

    def requests(self, fields: dict[str, Any], time: float) -> list[Arrival]:
        url = next((fields[name] for name in _ROUTE_FIELDS if isinstance(fields.get(name), str)), None)
        url = url or ("/v1/messages" if _wrapper(fields) == "params" else None)
        request = bodies.from_logged(self._body(fields), url, time)
        if request is None:
            self.left_out["only counted tokens or fetched something"] += 1
            return []
        if request.body is None and _PREFILL_NOTE not in self.notes:
            self.notes.append(_PREFILL_NOTE)
        return [request]


def _wrapper(fields: dict[str, Any]) -> str | None:
    bare = fields.keys() & {"messages", "prompt", "input"}
    return next((name for name in WRAPPERS if name in fields and (name == "body" or not bare)), None)


class ConversationRows(Rows):
    def requests(self, fields: dict[str, Any], time: float) -> list[Arrival]:
        column = self.sheet.spelling("conversations")
        turns = bodies.from_conversation(fields.get(column), column)
        if not turns:
            self.left_out["had no reply"] += 1
        return turns


def rows_of(sheet: Sheet, options: ReadOptions) -> Rows:
    kinds = {RECORDS.name: RecordRows, BODIES: BodyRows, SHAREGPT.name: ConversationRows}
    return kinds.get(RECORDS.name if sheet.format.imported else sheet.format.name, Rows)(sheet, options)


def _read(fields: dict[str, Any], column: str, parse: Callable[[object], Value]) -> Value:
    try:
        return parse(fields.get(column))
    except ValueError as error:
        raise BadRowError(error, column) from None


def _outcome(cell: object) -> str:
    outcome = (_label(cell) or "ok").lower()
    if outcome not in get_args(Outcome):
        raise ValueError(f"{cells.shown(cell)} is none of {', '.join(get_args(Outcome))}")
    return outcome


def _label(cell: object) -> str | None:
    return None if cells.is_empty(cell) else str(cell).strip()
