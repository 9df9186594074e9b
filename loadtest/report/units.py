"""Figures as a reader wants them. What is unknown is a dash."""

from math import floor, log10

UNKNOWN = "-"


def number(value: float | None) -> str:
    """Three significant digits, and all of the whole part."""
    if value is None:
        return UNKNOWN
    if not value or isinstance(value, int):
        return f"{value:,.0f}"
    return f"{value:,.{min(max(2 - floor(log10(abs(value))), 0), 6)}f}"


def signed(value: float) -> str:
    return "+" * (value > 0) + number(value)


def compact(value: float) -> str:
    """1.5k, 20M: for an axis, or a volume of tokens."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.4g}"


def percent(share: float | None) -> str:
    """Never rounds a miss up to 100%."""
    if share is None:
        return UNKNOWN
    return "100%" if share == 1 else f"{min(share, 0.999) if share < 1 else share:.1%}"


def millis(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{number(value)} ms" if value < 1000 else f"{number(value / 1000)} s"


def dollars(value: float) -> str:
    return f"${value:,.2f}" if value >= 1 else f"${number(value)}"


def count(many: int, noun: str) -> str:
    return f"{many:,} {noun}" + "s" * (many != 1)
