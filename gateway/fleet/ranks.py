"""The routes on which vLLM reads `X-data-parallel-rank`. On the others a server picks the rank itself."""

import re

Release = tuple[int, int]

OLDEST: Release = (0, 0)
# The first release that reads it, by the source of each from 0.26 to 0.36. No pooling route does.
RANKED_SINCE: dict[str, Release] = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/chat/completions/batch", "/v1/completions", "/v1/messages"), OLDEST),
    "/v1/responses": (0, 33),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), (0, 35)),
    **dict.fromkeys(("/generative_scoring", "/v1/decisions", "/v1/systemone"), (0, 36)),
}
_VERSION = re.compile(rb'"version": ?"(\d{1,4})\.(\d{1,4})')


def read_release(body: bytes) -> Release:
    """From the answer to /version."""
    found = _VERSION.search(body)
    return (int(found[1]), int(found[2])) if found else OLDEST


def takes_rank(path: str, release: Release) -> bool:
    return path in RANKED_SINCE and release >= RANKED_SINCE[path]
