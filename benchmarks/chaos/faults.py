"""Harms one replica at a time, so that healthy ones always have room."""

import asyncio
import signal
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from random import Random

from benchmarks.cpu.routers import Router, free_port, replica_command, running

STEP = 0.004
FAULTS = {  # the signal that causes it, and the one that cures it
    "killed": (signal.SIGKILL, None),
    "engine frozen, then thawed": (signal.SIGUSR1, signal.SIGUSR2),
    "engine frozen, then restarted": (signal.SIGUSR1, None),
    "process stopped, then continued": (signal.SIGSTOP, signal.SIGCONT),
}


class Victim:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._port, self._log = free_port(), folder / "replicas.log"
        self.url = f"http://127.0.0.1:{self._port}"
        self._life = stack.enter_context(ExitStack())
        self.restart()

    def restart(self) -> None:
        self._life.close()
        self.process = self._life.enter_context(running(replica_command(self._port, "--step", STEP), self._log))

    async def recovered(self) -> None:
        while not await asyncio.to_thread(Router("replica", self.url, self.process).answers):
            await asyncio.sleep(0.1)


async def harm(victims: list[Victim], random: Random, longest: float, done: Counter[str]) -> None:
    """Until cancelled. Faults are counted in `done` as they begin."""
    while True:
        for name in random.sample(list(FAULTS), len(FAULTS)):
            await asyncio.sleep(random.uniform(0.3, 1.0))
            victim, (cause, cure) = random.choice(victims), FAULTS[name]
            done[name] += 1
            victim.process.send_signal(cause)
            try:
                await asyncio.sleep(random.uniform(0.1, longest))
            finally:
                if cure:
                    victim.process.send_signal(cure)
                else:
                    victim.restart()
            await victim.recovered()
