"""One seeded run, and what must hold after it."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import httpx
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.chaos.clients import PATIENCE, Ending, ask
from benchmarks.chaos.faults import FAULTS, Victim, harm
from benchmarks.cpu.routers import Launcher, Router
from gateway.fleet.backend import parse_backend
from gateway.proxy.upstream import ConnectionPool

REPLICAS = 4
STALL_TIMEOUT = 1.0
MOST_GROWTH_MB = 10.0  # from the first quarter's end, by when the prefix indexes are full, to the run's
GAUGES = ("weir_inflight_requests", "weir_queued_requests")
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
    needless: Counter[str] = field(default_factory=Counter)  # why the gateway gave up on requests without output
    resident_mb: list[float] = field(default_factory=list)  # after each quarter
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
        counts |= {f"requests were logged as {why}": count for why, count in self.needless.items()}
        counts["requests are still in flight or queued"] = self.gauges
        counts["tracebacks in the gateway's output"] = self.tracebacks
        if (growth := self.resident_mb[-1] - self.resident_mb[0]) > MOST_GROWTH_MB:
            counts["MB of memory growth"] = growth
        return [f"{count:g} {what}" for what, count in counts.items() if count]


def run(requests: int, clients: int, seed: int, folder: Path) -> ChaosResult:
    """At least `requests`, and more if that is needed to meet every kind of fault. Logs go to `folder`."""
    result = ChaosResult()
    with ExitStack() as stack:
        victims = [Victim(folder, stack) for _ in range(REPLICAS)]
        for victim in victims:
            uvloop.run(victim.recovered())
        launcher = Launcher(folder, [victim.url for victim in victims])
        gateway = stack.enter_context(launcher.weir("weir", {"stall_timeout": STALL_TIMEOUT, "resume_streams": True}))
        uvloop.run(_storm(gateway, victims, requests, clients, seed, result))
        gateway.process.terminate()  # it writes out its log
        gateway.process.wait(PATIENCE)
        _read_logs(folder, result)
    return result


async def _storm(
    gateway: Router, victims: list[Victim], requests: int, clients: int, seed: int, result: ChaosResult
) -> None:
    pool, backend, sent = ConnectionPool(), parse_backend(gateway.url), 0

    async def client(quarter: int) -> None:
        nonlocal sent
        while sent < requests * quarter / 4 or (quarter == 4 and result.faults.total() <= len(FAULTS)):
            number = sent = sent + 1
            result.endings[number] = await ask(pool, backend, number, Random(seed << 32 | number))

    async with asyncio.TaskGroup() as tasks:
        harming = tasks.create_task(harm(victims, Random(seed), 3 * STALL_TIMEOUT, result.faults))
        for quarter in range(1, 5):
            await asyncio.gather(*(client(quarter) for _ in range(clients)))
            result.resident_mb.append(gateway.resident_bytes() / 1e6)
        harming.cancel()
    result.gauges = await _settled_gauges(gateway.url)
    pool.expire(float("inf"))


async def _settled_gauges(url: str) -> float:
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=PATIENCE) as http:
        for _ in range(100):
            families = text_string_to_metric_families((await http.get(f"{url}/metrics")).text)
            values = [abs(sample.value) for family in families if family.name in GAUGES for sample in family.samples]
            if len(values) != REPLICAS + 1:
                raise RuntimeError("/metrics lacks a gauge")
            if not any(values):
                break
            await asyncio.sleep(0.1)
    return sum(values)


def _read_logs(folder: Path, result: ChaosResult) -> None:
    result.tracebacks = sum(log.read_text().count("Traceback") for log in folder.glob("[0-9]*.log"))
    with next(folder.glob("*.jsonl")).open() as rows:
        for row in map(json.loads, rows):
            if row["request_id"].startswith("chaos-"):
                result.logged.setdefault(int(row["request_id"].removeprefix("chaos-")), []).append(row["outcome"])
                result.moved += row["attempts"] > 1
                if row["outcome"] in ("failed", "refused") and row["ttft_ms"] is None:
                    result.needless[f"{row['reason']} after {row['attempts']} attempts"] += 1
