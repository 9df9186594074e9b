"""Durations as people write them: 50ms, 1.5s, 2m, 1h30m."""

import re
from math import inf

from gateway.core.errors import InputError

UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
UNLIMITED = "unlimited"
_NUMBER = r"(?:\d{1,12}(?:\.\d{0,12})?|\.\d{1,12})"
_PART = re.compile(rf"({_NUMBER}) ?({'|'.join(UNITS)}) ?")


def parse_duration(text: str, *, need_unit: bool = False) -> float:
    """Seconds. A bare number counts as seconds unless `need_unit`."""
    clean = text.strip().lower()
    if not need_unit and re.fullmatch(_NUMBER, clean):
        return float(clean)
    if not clean or _PART.sub("", clean):
        raise InputError(f"{text!r} is not a duration; write a number and a unit, such as 50ms, 1.5s, 2m or 1h")
    return round(sum(float(number) * UNITS[unit] for number, unit in _PART.findall(clean)), 9)


def parse_wait(text: str) -> float:
    """A duration, or `unlimited`."""
    try:
        return inf if text.strip().lower() == UNLIMITED else parse_duration(text)
    except InputError as error:
        raise InputError(f"{error}, or {UNLIMITED}") from None


def format_wait(seconds: float) -> str:
    return UNLIMITED if seconds == inf else format_duration(seconds)


def format_duration(seconds: float) -> str:
    """Text that `parse_duration` reads back."""
    value, unit = (seconds * 1000, "ms") if 0 < seconds < 1 else (seconds, "s")
    return f"{value:.6f}".rstrip("0").rstrip(".") + unit
