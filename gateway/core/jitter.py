"""The SDKs obey a Retry-After to the letter, so callers who were refused together would come back together."""

from math import ceil
from random import Random

SDK_PATIENCE = 60.0  # older SDKs ignore a longer wait, and OpenAI's gives up on one over twice this
_UNSEEDED = Random()


def jittered(wait: float, random: Random = _UNSEEDED) -> float:
    """It is never made shorter, nor longer than the SDKs would have put up with."""
    return random.uniform(wait, min(wait + max(wait / 2, 1.0), ceil(wait / SDK_PATIENCE or 1) * SDK_PATIENCE))
