"""Work beside the data path. A bug in it is logged, and costs no stream."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

log = logging.getLogger(__name__)

RESTART_PAUSE = 1.0


async def keep_running(loop: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await loop()
        except Exception:
            log.exception("a background task failed and will start again")
        await asyncio.sleep(RESTART_PAUSE)


async def pause(seconds: float | None, unless: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await unless.wait()
