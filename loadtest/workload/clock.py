"""A trace's time column, whether numbers or dates in any common spelling, as seconds."""

import re
import warnings
from datetime import UTC, datetime

from loadtest.workload.cells import Numbers, is_empty, shown

TIME_UNITS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "d": 86400.0}
UNIX_FROM = 1e9  # the year 2001

_SECONDS = re.compile(r"([^:]*:\d\d):([0-5]\d|60)(?:[.,](\d+))?(?!\d)(.*)")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([/.-])(\d\d?)\2(\d{4}|\d\d)(?!\d)")
_SPREADSHEET_DAYS = (36_526, 73_050)  # the years 2000 to 2099
_UNIX_UNITS = ((1e17, "ns"), (1e14, "us"), (1e11, "ms"))  # as seconds, these lie beyond the year 5000


class TimeColumn:
    """The first cell settles whether the column holds numbers or dates. Raises ValueError with the cause."""

    def __init__(
        self, numbers: Numbers, unit: str | None, date_order: str | None, usual_unit: str | None = None
    ) -> None:
        """The format's `usual_unit` gives way to a Unix time, whose size shows its own."""
        self._numbers = numbers
        self._unit, self._usual_unit = unit, usual_unit
        self._date_order = date_order
        self._scale: float | None = None
        self._first: datetime | None = None
        self._first_as_iso: datetime | None = None  # with a time zone only if the file has them
        self._minutes: dict[str, float] = {}
        self._dates: set[str] = set()
        self._guessed: str | None = None

    def seconds(self, cell: object) -> float:
        if self._first_as_iso is not None and isinstance(cell, str):
            try:  # nearly all the time of a very large file is spent here
                return (datetime.fromisoformat(cell) - self._first_as_iso).total_seconds()
            except (ValueError, TypeError):
                pass
        if self._first is not None and isinstance(cell, str):
            return self._date(cell)
        if self._scale is None:
            if isinstance(cell, str) and re.search(r"\d[-/:T]\d|\d, ?\d{4} |\.\d+\.\d{4}", cell):
                return self._date(cell)
            self._scale = self._find_scale(self._numbers.number(cell))
        return self._numbers.number(cell) * self._scale

    def _find_scale(self, first: float) -> float:
        if self._first is not None:
            raise ValueError("this is a number, but earlier rows have dates")
        if self._unit:
            return TIME_UNITS[self._unit]
        if self._usual_unit and first < UNIX_FROM:
            return TIME_UNITS[self._usual_unit]
        if _SPREADSHEET_DAYS[0] < first < _SPREADSHEET_DAYS[1] and first != int(first):
            raise ValueError(f"{first} may be seconds or a spreadsheet's days; say which with --time-unit s or d")
        return TIME_UNITS[next((unit for least, unit in _UNIX_UNITS if first > least), "s")]

    def _date(self, cell: str) -> float:
        """Parsing a date is slow, so it is done once for each minute and the seconds are added."""
        parts = _SECONDS.match(cell)
        minute = f"{parts[1]}:00{parts[4]}" if parts else cell
        start = self._minutes.get(minute)
        if start is None:
            moment = self._parse(minute.strip(), cell)
            self._first = self._first or moment
            start = self._minutes[minute] = (moment - self._first).total_seconds()
        return start + float(f"{parts[2]}.{parts[3] or 0}") if parts else start

    def _parse(self, text: str, cell: str) -> datetime:
        if is_empty(text):
            raise ValueError("a value is missing")
        try:
            moment = datetime.fromisoformat(text)
            if self._first is None:
                self._first_as_iso = moment
        except ValueError:
            moment = self._parse_loosely(text, cell)
        return moment if moment.tzinfo else moment.replace(tzinfo=UTC)

    def _parse_loosely(self, text: str, cell: str) -> datetime:
        from dateutil import parser

        day_first = self._day_first(text)
        try:
            with warnings.catch_warnings(action="ignore"):  # a zone name that it does not know is taken as UTC
                moment = parser.parse(text, dayfirst=day_first, default=datetime(1, 1, 1))
        except (ValueError, OverflowError):
            moment = datetime.min
        if moment.year == 1 or ":" not in text:
            raise ValueError(f"{shown(cell)} is not a date and time, such as 2024-05-12 18:15:46.68")
        return moment

    def _day_first(self, text: str) -> bool:
        """01/02/2024 is read either way only while it is the file's one date, where the order changes nothing."""
        date = _YEAR_LAST.search(text)
        if not date:
            return False
        first, second = int(date[1]), int(date[3])
        self._dates.add(date[0])
        if not self._date_order and not self._guessed:
            if date[2] == "." or max(first, second) > 12:
                self._date_order = "month-first" if second > 12 else "day-first"
            elif first != second:
                self._guessed = date[0]
        if self._guessed and len(self._dates) > 1:
            raise ValueError(f"{self._guessed} can be read two ways; give --date-order day-first or month-first")
        return self._date_order == "day-first"
