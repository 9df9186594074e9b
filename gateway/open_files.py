"""The limit on open files, which a process with a socket for each stream soon meets."""

import errno
import resource
from contextlib import suppress

# Of this process's own files, memory or local ports, so no fault of whatever it was connecting to.
SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM, errno.EADDRNOTAVAIL)


def raise_file_limit() -> None:
    """The usual soft limit is 1024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS reports no hard limit, and refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 1 << 20) if hard > 0 else 24576, hard))
