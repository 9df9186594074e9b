"""The routes on which an older vLLM takes `cache_salt` and ignores it without a word."""

import asyncio
import logging
from collections.abc import Callable

from gateway.fleet.backend import Backend
from gateway.fleet.probe import Prober
from gateway.fleet.ranks import OLDEST, Release, read_release

log = logging.getLogger(__name__)

INTERVAL = 1.0
TIMEOUT = 5.0
# The first release that reads it, by the source of each from 0.26 to 0.36.
SALTED_SINCE: dict[str, Release] = {"/v1/messages": (0, 27), "/generative_scoring": (0, 32), "/v2/embed": (0, 36)}


async def salt_warning(backend: Backend) -> str | None:
    """Empty if there is none, and None if it did not answer."""
    prober = Prober()
    try:
        answer = await prober.ask(backend, "/version", TIMEOUT)
    finally:
        prober.hang_up()
    if answer.failed:
        return None
    if b'"simulated"' in answer.body:
        return ""
    if (release := read_release(answer.body)) == OLDEST:
        return "/version names no release of vLLM, so it may ignore tenants' cache_salt"
    routes = [f"{path} (before {first[0]}.{first[1]})" for path, first in SALTED_SINCE.items() if release < first]
    return f"vLLM {release[0]}.{release[1]} ignores tenants' cache_salt on {', '.join(routes)}" if routes else ""


async def warn_of_ignored_salts(salted: Callable[[], list[Backend]]) -> None:
    """Of each release once. A server that has been away is asked again."""
    asked: set[str] = set()
    told = {""}
    while True:
        backends = {backend.url: backend for backend in salted()}
        asked &= backends.keys()
        for url in backends.keys() - asked:
            if (warning := await salt_warning(backends[url])) is not None:
                asked.add(url)
                if warning not in told:
                    told.add(warning)
                    log.warning("%s: %s", url, warning)
        await asyncio.sleep(INTERVAL)
