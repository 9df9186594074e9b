"""Numbers as people and spreadsheets write them. Each function raises ValueError with the cause."""

import re
import reprlib
from typing import Annotated

from msgspec import Meta

MAX_TOKENS = 100_000_000
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.\s'\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_NOTHING = {"", "null", "none", "nan", "na", "n/a"}


def is_empty(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in _NOTHING)


def shown(cell: object) -> str:
    """Short and free of control characters, for a message."""
    return repr(cell[:40]) if isinstance(cell, str) else reprlib.repr(cell)


class Numbers:
    """One file's numbers. Where its decimal mark is not known, the first count that shows it settles it."""

    def __init__(self, decimal_mark: str | None) -> None:
        self._decimal_mark = decimal_mark

    def number(self, cell: object) -> float:
        if is_empty(cell):
            raise ValueError("a value is missing")
        try:
            value = float(self._plain(cell.strip()) if isinstance(cell, str) else str(cell))
        except ValueError:
            raise ValueError(f"{shown(cell)} is not a number") from None
        if not abs(value) < 1e20:  # Unix nanoseconds fit, and NaN does not
            raise ValueError(f"{shown(cell)} is out of range")
        return value

    def count(self, cell: object) -> int:
        if isinstance(cell, str) and cell.isdecimal() and len(cell) < 9:
            return int(cell)
        if isinstance(cell, str) and self._decimal_mark is None:
            self._learn_mark(cell.strip())
        value = self.number(cell)
        if value != int(value) or not 0 <= value <= MAX_TOKENS:
            raise ValueError(f"{shown(cell)} is not a whole number of tokens from 0 to {MAX_TOKENS:,}")
        return int(value)

    def _learn_mark(self, text: str) -> None:
        """A count is whole, so the mark in 1.234 groups thousands. Only 1.000 can be read both ways."""
        if re.fullmatch(r"[1-9]\d{0,2}[.,]000", text):
            raise ValueError(f"{shown(text)} may mean {text[:-4]} or {text[:-4]}000; save numbers without separators")
        grouped = _GROUPED.fullmatch(text)
        if grouped and grouped[1] in ".,":
            self._decimal_mark = "," if grouped[1] == "." else "."

    def _plain(self, text: str) -> str:
        grouped = _GROUPED.fullmatch(text)
        if grouped and (text.count(".") + text.count(",") > 1 or grouped[1] not in (self._decimal_mark or ".,")):
            text = text.replace(grouped[1], "")
        return text.replace(",", ".")


def hash_ids(cell: object) -> tuple[int, ...]:
    """A JSON list, or in a table a cell such as `[1, 2, 3]` or `1 2 3`."""
    if is_empty(cell):
        return ()
    if isinstance(cell, list) and all(type(item) is int for item in cell):
        return tuple(cell)
    items = cell if isinstance(cell, list) else re.findall(r"[^\s,;|\[\]]+", str(cell))
    try:
        return tuple(int(str(item).removesuffix(".0")) for item in items)
    except ValueError:
        raise ValueError(f"{shown(cell)} is not a list of whole numbers") from None
