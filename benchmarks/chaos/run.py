"""One seeded run, and what must hold after it."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from time import monotonic
from typing import Any

import httpx
import uvloop

from benchmarks.chaos.clients import ALIAS, PATIENCE, Conversation, Ending, ask
from benchmarks.chaos.faults import FAULTS, STALL_TIMEOUT, ChaosGateway, Saboteur, Victim
from benchmarks.chaos.sentinel import WatchedRedis
from benchmarks.cpu.replica import MODEL
from benchmarks.cpu.routers import Launcher, Router
from gateway.background import cancel
from gateway.fleet.backend import parse_backend
from gateway.proxy.upstream import ConnectionPool

REPLICAS = 4
AGENTS = 2 * REPLICAS  # clients besides the others; twice as many as the caches hold
ROAMING = 0.1  # of later turns, which pick a gateway anew. With no Redis, one that goes elsewhere seems never to return
FULL_RUN = 100_000
SESSION_TABLE = 512  # full within the first quarter; the default would still be filling at the end
FLAT_MB, FILLING_MB = 2.0, 10.0  # the most that a gateway may grow in the second half of one, and of a shorter run
GAUGES = ("weir_inflight_requests", "weir_queued_requests", "weir_waiting_sessions")
# What the gateway's log may say of a request that the client saw end so. One that was cancelled may never have arrived.
LOGGED_AS: dict[Ending, tuple[list[str], ...]] = {
    "whole": (["ok"],),
    "error event": (["failed"],),
    "cancelled": ([], ["cancelled"], ["ok"], ["failed"]),
}


@dataclass
class ChaosResult:
    endings: dict[int, Ending] = field(default_factory=dict)  # by request, as its client saw it
    logged: dict[int, list[str]] = field(default_factory=dict)  # the outcomes of its rows in the request log
    faults: Counter[str] = field(default_factory=Counter)
    moved: int = 0
    pools: Counter[str] = field(default_factory=Counter)  # whole answers
    resident: int = 0  # the most sessions seen to have room in a cache
    waiting: int = 0  # and to wait for it
    wrong: Counter[str] = field(default_factory=Counter)  # what must not happen, in words
    resident_mb: list[list[float]] = field(default_factory=list)  # after each quarter, of each gateway
    gauges: float = 0.0
    tracebacks: int = 0

    def problems(self) -> list[str]:
        seen = Counter(self.endings.values())
        counts: dict[str, float] = {f"requests ended as {how}": seen[how] for how in seen if how not in LOGGED_AS}
        counts["requests were not logged exactly once as the client saw them"] = sum(
            self.logged.get(number, []) not in LOGGED_AS[how]
            for number, how in self.endings.items()
            if how in LOGGED_AS
        )
        counts.update(self.wrong)
        counts["requests are still in flight or queued"] = self.gauges
        counts["tracebacks in the gateway's output"] = self.tracebacks
        counts["run in which no session was resident, or none waited"] = not (self.resident and self.waiting)
        half, end = self.resident_mb[1], self.resident_mb[-1]
        growth = max(after - before for before, after in zip(half, end, strict=True))
        if growth > (FLAT_MB if len(self.endings) >= FULL_RUN else FILLING_MB):
            counts["MB of memory growth"] = growth
        return [f"{count:g} {what}" for what, count in counts.items() if count]


def run(requests: int, clients: int, seed: int, folder: Path, *, redis: bool = True) -> ChaosResult:
    """At least `requests`, and more if that is needed to see every fault and a waiting session. Logs go to `folder`."""
    result = ChaosResult()
    with ExitStack() as stack:
        victims = [Victim(folder, stack) for _ in range(REPLICAS)]
        group = WatchedRedis(folder, stack) if redis else None
        for victim in victims:
            uvloop.run(victim.recovered())
        urls = [victim.url for victim in victims]
        settings = {
            "stall_timeout": STALL_TIMEOUT,
            "resume_streams": True,
            "slo": "ttft=10s,tpot=1s",
            "shedding": "none",
            "session_wait": "1s",
            "session_table": SESSION_TABLE,
            "pools": {"stable": {"backends": urls[:2]}, "canary": {"backends": urls[2:]}},
            "models": {MODEL: {"aliases": ALIAS, "pools": {"stable": 50, "canary": 50}}},
        } | ({"redis": group.url} if group else {})
        routers = [stack.enter_context(Launcher(folder).weir("weir", settings)) for _ in range(2 if group else 1)]
        uvloop.run(_storm(routers, victims, group, folder, requests, clients, seed, result))
        for router in routers:
            router.process.terminate()  # it writes out its log
            router.process.wait(PATIENCE)
        _read_logs(folder, result)
    return result


async def _storm(
    routers: list[Router],
    victims: list[Victim],
    redis: WatchedRedis | None,
    folder: Path,
    requests: int,
    clients: int,
    seed: int,
    result: ChaosResult,
) -> None:
    pool, backends, sent = ConnectionPool(), [parse_backend(router.url) for router in routers], 0
    kinds = len(FAULTS) - (redis is None)
    enough = monotonic() + PATIENCE

    def unmet() -> bool:
        return len(result.faults) < kinds or (not (result.resident and result.waiting) and monotonic() < enough)

    async def client(quarter: int, agent: bool) -> None:
        nonlocal sent
        conversation, gateway = Conversation(agent), None
        while sent < requests * quarter / 4 or (quarter == 4 and unmet()):
            number = sent = sent + 1
            random = Random(seed << 32 | number)
            if not (gateway and conversation.turns) or random.random() < ROAMING:
                gateway = random.choice(backends)
            result.endings[number] = await ask(pool, gateway, conversation, number, random)

    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=PATIENCE) as http:
        gateways = [ChaosGateway(router, folder, http) for router in routers]
        harm = Saboteur(gateways, result.faults, result.wrong)
        harms = [harm.processes(victims, Random(seed)), harm.reloads(Random(seed)), _watch_sessions(gateways, result)]
        async with asyncio.TaskGroup() as tasks:
            harming = list(map(tasks.create_task, harms + ([harm.failovers(redis, Random(seed))] if redis else [])))
            for quarter in range(1, 5):
                await asyncio.gather(*(client(quarter, n < AGENTS) for n in range(AGENTS + clients)))
                result.resident_mb.append([router.resident_bytes() / 1e6 for router in routers])
            await cancel(harming)
        result.gauges = sum([await _settled_gauges(gateway) for gateway in gateways])
    pool.expire(float("inf"))


async def _watch_sessions(gateways: list[ChaosGateway], result: ChaosResult) -> None:
    while True:
        await asyncio.sleep(0.5)
        status = await gateways[0].status()
        result.resident = max(result.resident, sum(replica["resident_sessions"] for replica in status["replicas"]))
        result.waiting = max(result.waiting, status["waiting_sessions"])


async def _settled_gauges(gateway: ChaosGateway) -> float:
    for _ in range(100):
        values = await gateway.samples(*GAUGES)
        if len(values) != REPLICAS + 2:
            raise RuntimeError("/metrics lacks a gauge")
        if not any(values):
            break
        await asyncio.sleep(0.1)
    return sum(map(abs, values))


def _read_logs(folder: Path, result: ChaosResult) -> None:
    result.tracebacks = sum(log.read_text().count("Traceback") for log in folder.glob("[0-9]*.log"))
    for log in folder.glob("*.jsonl"):
        with log.open() as rows:
            for row in map(json.loads, rows):
                if row["request_id"].startswith("chaos-"):
                    _note_row(row, result)


def _note_row(row: dict[str, Any], result: ChaosResult) -> None:
    result.logged.setdefault(int(row["request_id"].removeprefix("chaos-")), []).append(row["outcome"])
    result.moved += row["attempts"] > 1
    result.pools[row["pool"]] += row["outcome"] == "ok"
    if row["outcome"] in ("failed", "refused") and row["ttft_ms"] is None:
        result.wrong[f"requests were logged as {row['reason']} after {row['attempts']} attempts"] += 1
