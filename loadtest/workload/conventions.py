"""What a file's first rows show that its field names do not. Many tools write Mooncake's names with other units."""

from collections.abc import Iterable, Sequence
from math import ceil

FIRST_ROWS = 200
FITTING = 0.9  # of the rows
MOST_RPS = 500  # above which milliseconds are more likely seconds
_USUAL_SIZES = tuple(1 << power for power in range(15))

Blocks = tuple[int, int]  # a prompt's tokens, and how many ids it has


def block_size(rows: Sequence[Blocks], default: int) -> tuple[int, str | None]:
    """The tokens that an id stands for, and a note unless it is plainly the default. Raises ValueError."""
    if not rows or _fits(rows, default):
        return default, None
    tokens, ids = max(rows)
    near = sorted(range(max(tokens // (ids + 1), 1), tokens // max(ids - 1, 1) + 1)[:4096], key=_roundness)
    for size in (*_USUAL_SIZES, *near):
        if _fits(rows, size):
            return size, f"Each hash id stands for {size} tokens, going by the lengths; --block-tokens says otherwise."
    if sum(ids for _, ids in rows) > 2 * sum(ceil(tokens / default) for tokens, _ in rows):
        raise ValueError(
            f"its hash ids are too many for blocks of {default} tokens; give their size with --block-tokens"
        )
    return default, f"The hash ids fit no one block size, so each is taken as {default} tokens; see --block-tokens."


def _fits(rows: Sequence[Blocks], size: int) -> bool:
    """Some tools give the last, partial block an id, and some do not."""
    return sum(tokens // size <= ids <= ceil(tokens / size) for tokens, ids in rows) >= FITTING * len(rows)


def _roundness(size: int) -> int:
    return len(str(size).rstrip("0"))


def like_seconds(millis: Iterable[float]) -> bool:
    """Whether times that were taken as milliseconds have fractions, or come faster than most fleets serve."""
    times = list(millis)
    span = max(times, default=0.0) - min(times, default=0.0)
    return any(time != int(time) for time in times) or 0 < span < (len(times) - 1) * 1000 / MOST_RPS
