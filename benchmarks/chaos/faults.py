"""Harms one replica or gateway at a time, so that healthy ones always have room. Redis and reloads come on top."""

import asyncio
import json
import re
import signal
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.chaos.clients import KV_TOKENS, PATIENCE
from benchmarks.chaos.sentinel import WatchedRedis
from benchmarks.cpu.replica import MODEL
from benchmarks.cpu.routers import Router, free_port, replica_command, running

STEP = 0.004
PREFILL = 3e-5  # seconds a token. No session is kept in a cache that costs nothing to fill
STALL_TIMEOUT = 1.0
REPLICA_FAULTS = {  # the signal that causes it, and the one that cures it
    "killed": (signal.SIGKILL, None),
    "engine frozen, then thawed": (signal.SIGUSR1, signal.SIGUSR2),
    "engine frozen, then restarted": (signal.SIGUSR1, None),
    "process stopped, then continued": (signal.SIGSTOP, signal.SIGCONT),
}
STALL, RELOAD, BAD_RELOAD, FAILOVER = "gateway stopped", "reload", "reload with a typo", "Redis failover"
FAULTS = (*REPLICA_FAULTS, STALL, RELOAD, BAD_RELOAD, FAILOVER)
_BLAME = re.compile(r"replica \S+ is (?:down|silent|failing|frozen)")


class Victim:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._port, self._log = free_port(), folder / "replicas.log"
        self.url = f"http://127.0.0.1:{self._port}"
        self._life = stack.enter_context(ExitStack())
        self.restart()

    def restart(self) -> None:
        self._life.close()
        command = replica_command(self._port, "--step", STEP, "--kv-tokens", KV_TOKENS, "--prefill", PREFILL)
        self.process = self._life.enter_context(running(command, self._log))

    async def recovered(self) -> None:
        while not await asyncio.to_thread(Router("replica", self.url, self.process).answers):
            await asyncio.sleep(0.1)


class ChaosGateway:
    """A gateway, seen as its operator would."""

    def __init__(self, router: Router, folder: Path, http: httpx.AsyncClient) -> None:
        self.router, self._http, port = router, http, router.url.rpartition(":")[2]
        self.config, self._log = folder / f"{port}.yaml", folder / f"{port}.log"
        self.settings = json.loads(self.config.read_text())

    async def status(self) -> Any:
        return (await self._http.get(f"{self.router.url}/admin/status")).raise_for_status().json()

    async def samples(self, *names: str) -> list[float]:
        families = text_string_to_metric_families((await self._http.get(f"{self.router.url}/metrics")).text)
        return [sample.value for family in families for sample in family.samples if sample.name in names]

    async def blamed(self) -> float:
        """Replicas taken out of rotation and requests failed, so far."""
        return len(_BLAME.findall(self._log.read_text())) + sum(await self.samples("weir_failures_total"))


@dataclass
class Saboteur:
    """Each method goes on until it is cancelled. Faults are counted in `done` once they are over."""

    gateways: list[ChaosGateway]
    done: Counter[str]
    wrong: Counter[str]

    async def processes(self, victims: list[Victim], random: Random) -> None:
        kinds = [*REPLICA_FAULTS, STALL]
        while True:
            for name in random.sample(kinds, len(kinds)):
                await asyncio.sleep(random.uniform(0.3, 1.0))
                if name == STALL:
                    await self._stall(random.choice(self.gateways), random.uniform(2, 4) * STALL_TIMEOUT)
                else:
                    await _hurt(random.choice(victims), name, random.uniform(0.1, 3) * STALL_TIMEOUT)
                    await self._await("replicas did not come back", _all_up)
                self.done[name] += 1

    async def reloads(self, random: Random) -> None:
        while True:
            for name in random.sample([RELOAD] * 3 + [BAD_RELOAD], 4):
                await asyncio.sleep(random.uniform(0.5, 2))
                share, policy = random.choice((0, 10, 50, 100)), random.choice(("slack", "slack", "lmetric"))
                model = {"aliases": "gpt-*", "pools": {"stable": 100 - share, "canary": share}}
                edit = {"polcy" if name == BAD_RELOAD else "policy": policy, "models": {MODEL: model}}
                for gateway in self.gateways:
                    gateway.config.with_suffix(".new").write_text(json.dumps(gateway.settings | edit))
                    gateway.config.with_suffix(".new").replace(gateway.config)
                    gateway.router.process.send_signal(signal.SIGHUP)
                await self._await("reloads did not end as they should", _reloaded(policy if name == RELOAD else None))
                self.done[name] += 1

    async def failovers(self, redis: WatchedRedis, random: Random) -> None:
        while True:
            await asyncio.sleep(random.uniform(1, 5))
            await redis.fail_over()
            await self._await("times the gateways did not find each other again", _sharing)
            self.done[FAILOVER] += 1

    async def _stall(self, gateway: ChaosGateway, seconds: float) -> None:
        before = await gateway.blamed()
        gateway.router.process.send_signal(signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            gateway.router.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(STALL_TIMEOUT)
        self.wrong["replicas or requests were blamed for a gateway's stall"] += round(await gateway.blamed() - before)

    async def _await(self, otherwise: str, holds: Callable[[Any], bool]) -> None:
        deadline = monotonic() + PATIENCE
        for gateway in self.gateways:
            while not holds(await gateway.status()):
                if monotonic() > deadline:
                    self.wrong[otherwise] += 1
                    return
                await asyncio.sleep(0.1)


async def _hurt(victim: Victim, name: str, seconds: float) -> None:
    cause, cure = REPLICA_FAULTS[name]
    victim.process.send_signal(cause)
    try:
        await asyncio.sleep(seconds)
    finally:
        if cure:
            victim.process.send_signal(cure)
        else:
            victim.restart()
    await victim.recovered()


def _all_up(status: Any) -> bool:
    return all(replica["state"] == "up" for replica in status["replicas"])


def _sharing(status: Any) -> bool:
    return bool(status["redis"] == "up" and status["peers"] == 1)


def _reloaded(policy: str | None) -> Callable[[Any], bool]:
    """With no policy, the file must have been refused."""
    return lambda status: (None if status["config"]["error"] else status["policy"]) == policy
