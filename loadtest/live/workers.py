"""Runs the shares of a workload, in this process or in one each."""

import asyncio
import gc
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, wait
from time import monotonic

import uvloop

from gateway.core.record import Record
from loadtest.live.driver import TICK_S, Driver, GoOn
from loadtest.live.health import Measured
from loadtest.live.progress import Counts
from loadtest.live.schedule import Shard
from loadtest.parallel import start_worker


def run_here(share: Shard, go_on: GoOn, agree_origin: Callable[[], float] = monotonic) -> Measured:
    async def drive() -> Measured:
        driver = Driver(share)
        await driver.prepare()
        return await driver.run(agree_origin(), go_on)

    gc.freeze()  # a full collection over a long trace would stall the loop
    turn_s = sys.getswitchinterval()
    sys.setswitchinterval(0.0005)  # and so would another thread's 5 ms turn
    try:
        if not _in_event_loop():
            return uvloop.run(drive())
        with ThreadPoolExecutor(1) as thread:  # as in a notebook; a thread runs one loop at a time
            return thread.submit(uvloop.run, drive()).result()
    finally:
        sys.setswitchinterval(turn_s)
        gc.unfreeze()


def _in_event_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


def run_apart(shares: Sequence[Shard], go_on: GoOn) -> list[Measured]:
    """A worker says that it is ready, is told the origin, reports each tick, and at last sends what it measured."""
    try:
        with ExitStack() as workers:
            pipes = [start_worker(__name__, workers) for _ in shares]
            for pipe, share in zip(pipes, shares, strict=True):
                pipe.send(share)
            for pipe in pipes:
                pipe.recv()
            origin = monotonic() + TICK_S  # the clock is the machine's, so all agree on it
            for pipe in pipes:
                pipe.send(origin)
            return _gather(pipes, go_on)
    except (EOFError, ConnectionError):
        raise OSError("a load process ended unexpectedly") from None


def _gather(pipes: list[Connection], go_on: GoOn) -> list[Measured]:
    counts = dict.fromkeys(pipes, Counts())
    measured: dict[Connection, Measured] = {}
    stopping = False
    while running := [pipe for pipe in pipes if pipe not in measured]:
        ready, ended = wait(running, TICK_S), []
        for pipe in filter(ready.__contains__, running):
            message = pipe.recv()
            if isinstance(message, Measured):
                measured[pipe] = message
            else:
                counts[pipe] = message[0]
                ended += message[1]
        if not go_on(sum(counts.values(), Counts()), ended) and not stopping:
            stopping = True
            for pipe in running:
                with suppress(ConnectionError):  # it has just finished
                    pipe.send("stop")
    return [measured[pipe] for pipe in pipes]


def _work(pipe: Connection) -> None:
    def agree_origin() -> float:
        pipe.send("ready")
        return float(pipe.recv())

    def go_on(counts: Counts, ended: list[Record]) -> bool:
        pipe.send((counts, ended))
        return not pipe.poll()

    with suppress(EOFError, ConnectionError):  # the parent is gone
        pipe.send(run_here(pipe.recv(), go_on, agree_origin))
        while True:  # leaving with an unread message would reset the pipe before the parent has read ours
            pipe.recv()


if __name__ == "__main__":
    _work(Connection(int(sys.argv[1])))
