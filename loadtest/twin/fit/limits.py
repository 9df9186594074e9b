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
    spans = sorted((r.first, r.until, r.prompt, r.output) for r in stretch.sent if r.first and r.first < r.until)
    running: list[tuple[float, float, int, int]] = []
    sequences, tokens = 1, 0.0
    for first, until, prompt, output in spans:
        while running and running[0][0] <= first:
            heappop(running)
        heappush(running, (until, first, prompt, output))
        sequences = max(sequences, len(running))
        held = (size + length * (first - start) / (end - start) for end, start, size, length in running)
        tokens = max(tokens, sum(held))
    return sequences, tokens
