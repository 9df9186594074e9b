"""Work beside the data path. A bug in it is logged, counted and shown, and costs no stream."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager, suppress

import msgspec

from gateway.loop_clock import LoopClock

log = logging.getLogger(__name__)

RESTART_PAUSE = 1.0
QUIET = 60.0  # an error that recurs within this many seconds is counted, and not logged again


class TaskFailure(msgspec.Struct):
    task: str
    count: int
    error: str  # the last one
    time: float


class Background:
    def __init__(self) -> None:
        self.failures: dict[str, TaskFailure] = {}
        self.clock = LoopClock()
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, name: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """Run `work` until it returns or is cancelled, and anew whenever it raises. `name` labels a metric."""
        self._tasks.add(task := asyncio.create_task(self._keep_running(name, work), name=name))
        task.add_done_callback(self._tasks.discard)
        return task

    async def stop(self) -> None:
        self.clock.stop()
        while self._tasks:
            await cancel(self._tasks)

    @contextmanager
    def reporting(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            last, now, text = self.failures.get(name), time.time(), f"{type(error).__name__}: {error}"[:200]
            if not last or last.error != text or now - last.time > QUIET:
                log.exception("the background task %s failed and will start again", name)
            self.failures[name] = TaskFailure(name, last.count + 1 if last else 1, text, now)

    async def _keep_running(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            with self.reporting(name):
                return await work()
            await asyncio.sleep(RESTART_PAUSE)


async def cancel(tasks: Collection[asyncio.Task[None]]) -> None:
    """Again until they have ended, since a library may swallow one cancellation. A TaskGroup would wait for ever."""
    while tasks:
        for task in tasks:
            task.cancel()
        _, tasks = await asyncio.wait(tasks, timeout=RESTART_PAUSE)


async def pause(seconds: float | None, unless: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await unless.wait()
