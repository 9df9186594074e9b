"""The engine's limits, where nobody stated them: the values worth trying, from what the records show."""

from collections.abc import Sequence
from heapq import heappop, heappush

from loadtest.twin.fit.stretch import Stretch

ASSUMED_KV_TOKENS = 500_000
ASSUMED_CONTEXT = 131_072


def candidates(stretches: Sequence[Stretch], longest: int) -> dict[str, list[int]]:
    """For each limit, first a value that the records do not reach, then those that would have held them back."""
    sequences, tokens = map(max, zip(*map(peaks, stretches), strict=True))
    tight = [max(round(tokens * factor), longest + 64) for factor in (1.0, 1.02, 1.1)]
    return {
        "max_model_len": [max(ASSUMED_CONTEXT, longest)],
        "max_num_batched_tokens": [8192, 512, 1024, 2048, 4096, 16384],
        "max_num_seqs": [max(1024, sequences), *range(max(sequences - 2, 1), sequences + 1)],
        "kv_tokens": [max(ASSUMED_KV_TOKENS, 2 * tight[0]), *tight],
    }


def peaks(stretch: Stretch) -> tuple[int, float]:
    """The most sequences seen decoding at once, and the most tokens that they held."""
    origin = stretch.sent[0].at
    spans = sorted((r.first, r.until, r.prompt, r.output) for r in stretch.sent if r.first and r.first < r.until)
    running: list[tuple[float, float, float]] = []  # until when each holds so many tokens, and so many more a second
    sequences, tokens, level, slope = 1, 0.0, 0.0, 0.0
    for first, until, prompt, output in spans:
        while running and running[0][0] <= first:
            _, its_level, its_slope = heappop(running)
            level, slope = level - its_level, slope - its_slope
        its_slope = output / (until - first)
        heappush(running, (until, its_level := prompt - its_slope * (first - origin), its_slope))
        level, slope = level + its_level, slope + its_slope
        sequences, tokens = max(sequences, len(running)), max(tokens, level + slope * (first - origin))
    return sequences, tokens
