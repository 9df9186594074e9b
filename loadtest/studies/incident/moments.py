"""Wall-clock time as a reader wants it, in UTC."""

from datetime import UTC, datetime
from math import ceil, floor

MINUTE, HOUR, DAY = 60, 3600, 86400
STEPS_S = (1, 2, 5, 10, 15, 30, *(MINUTE * n for n in (1, 2, 5, 10, 15, 30)), *(HOUR * n for n in (1, 2, 3, 6, 12)))


def moment(time: float, form: str = "%Y-%m-%d %H:%M:%S") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(form)


def from_to(start: float, end: float) -> str:
    """Rounded outward, so that as --from and --to it holds the same requests."""
    return f"{moment(floor(start))} to {moment(ceil(end)).removeprefix(moment(start, '%Y-%m-%d '))}"


def as_options(start: float, end: float) -> list[str]:
    form = "%Y-%m-%dT%H:%M:%SZ"
    return ["--from", moment(floor(start), form), "--to", moment(floor(end) + 1, form)]


def round_edges(start: float, end: float, most: int) -> list[float]:
    """Of about `most` slices or fewer, which fall on round times and hold both moments."""
    least = (end - start) / most
    step = next((step for step in STEPS_S if step >= least), DAY * ceil(least / DAY))
    return [float(step * index) for index in range(floor(start / step), floor(end / step) + 2)]
