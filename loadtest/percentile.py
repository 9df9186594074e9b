"""In plain Python, so that a load test loads no numeric library."""

from collections.abc import Sequence
from math import inf


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between neighbours, like numpy's and `vllm bench serve`'s. `ordered` is sorted and not empty."""
    low, fraction = divmod((len(ordered) - 1) * percent / 100, 1)
    below = ordered[int(low)]
    if not fraction or below == inf:
        return below
    return below + (ordered[int(low) + 1] - below) * fraction
