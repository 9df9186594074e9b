"""When a caller sends a request again: the rule of the OpenAI and Anthropic SDKs, with no clock and no I/O."""

from random import Random

FIRST_BACKOFF_S, LONGEST_BACKOFF_S, JITTER = 0.5, 8.0, 0.25
LONGEST_WAIT_S = 120.0  # asked for more, OpenAI's SDK gives up; Anthropic's waits however long


def retry_delay(
    status: int | None,
    retries: int,
    random: Random,
    retry_after: float | None = None,
    should_retry: bool | None = None,
) -> float | None:
    """Seconds until a caller with retries left sends again, having retried `retries` times. None if it does not.

    `status` is None if the connection failed or timed out; a stream that has begun is never retried. `retry_after`
    is `retry-after-ms` or else `retry-after`, in seconds, and `should_retry` is `x-should-retry`.
    """
    if should_retry is None:
        should_retry = status is None or status in (408, 409, 429) or status >= 500
    if not should_retry:
        return None
    if retry_after is not None and retry_after > 0:  # obeyed to the letter, so any jitter has to be the server's
        return retry_after if retry_after <= LONGEST_WAIT_S else None
    return min(FIRST_BACKOFF_S * 2.0 ** min(retries, 16), LONGEST_BACKOFF_S) * (1 - JITTER * random.random())
