"""A Redis master, its replica, and a Sentinel that promotes the one when the other dies."""

import asyncio
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from redis import RedisError
from redis.asyncio import Redis

from benchmarks.cpu.routers import free_port, running

NAME = "chaos"


class WatchedRedis:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._port = folder, free_port()
        self._master, self._replica = free_port(), free_port()
        self._lives = {port: stack.enter_context(ExitStack()) for port in (self._master, self._replica, self._port)}
        self._start(self._master)
        self._start(self._replica, f"replicaof 127.0.0.1 {self._master}")
        watch = f"monitor {NAME} 127.0.0.1 {self._master} 1", f"down-after-milliseconds {NAME} 1000"
        self._start(self._port, *(f"sentinel {line}" for line in (*watch, f"failover-timeout {NAME} 2000")))
        self.url = f"redis+sentinel://127.0.0.1:{self._port}/{NAME}"

    async def fail_over(self) -> None:
        """Kill the master, and bring it back as the replica of the next."""
        while not any(map(_is_ready, await _ask(self._port, "sentinel_slaves") or ())):
            await asyncio.sleep(0.2)
        self._lives[self._master].close()
        while (await _ask(self._port, "sentinel_master") or {}).get("port") != self._replica:
            await asyncio.sleep(0.2)
        self._master, self._replica = self._replica, self._master
        self._start(self._replica, f"replicaof 127.0.0.1 {self._master}")

    def _start(self, port: int, *lines: str) -> None:
        config, sentinel = self._folder / f"redis-{port}.conf", port == self._port
        own = () if sentinel else ('save ""', f"dbfilename {port}.rdb", "repl-diskless-sync-delay 0")
        config.write_text("\n".join(("bind 127.0.0.1", f"port {port}", f'dir "{self._folder}"', *own, *lines)))
        command = ["redis-server", config, *["--sentinel"] * sentinel]
        self._lives[port].enter_context(running(command, self._folder / "redis.log"))


def _is_ready(replica: dict[str, Any]) -> bool:
    return bool(replica["flags"] == "slave" and replica["master-link-status"] == "ok")


async def _ask(port: int, method: str) -> Any:
    with suppress(RedisError):
        async with Redis(host="127.0.0.1", port=port, protocol=2) as client:
            return await getattr(client, method)(NAME)
