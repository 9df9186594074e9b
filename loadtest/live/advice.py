"""What a response's headers say about sending again, read as the OpenAI and Anthropic SDKs read it."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple


class RetryAdvice(NamedTuple):
    retry_after: float | None = None  # seconds
    should_retry: bool | None = None

    @classmethod
    def read(cls, headers: Mapping[bytes, bytes]) -> "RetryAdvice":
        return cls(_retry_after(headers), {b"true": True, b"false": False}.get(headers.get(b"x-should-retry", b"")))


def _retry_after(headers: Mapping[bytes, bytes]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers[b"retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers[b"retry-after"])
    with suppress(KeyError, ValueError, OverflowError):
        return parsedate_to_datetime(headers[b"retry-after"].decode()).timestamp() - time.time()
    return None
