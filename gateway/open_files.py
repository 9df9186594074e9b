"""The limit on open files, which a process with a socket for each stream soon meets."""

import resource
from contextlib import suppress


def raise_file_limit() -> None:
    """The usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else 24576, hard))
