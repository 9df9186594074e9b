"""What many tenants cost a gateway whose clients queue behind a cap: python -m benchmarks.tenants"""

import asyncio
from contextlib import ExitStack, suppress
from dataclasses import replace
from operator import truediv
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import httpx
import uvloop

from benchmarks.cpu.load import Caller
from benchmarks.cpu.prompts import chat
from benchmarks.cpu.routers import API_KEY, Launcher, Router
from gateway.open_files import raise_file_limit

MAX_INFLIGHT = 32
TOKENS = 4  # few, so that the cost of relaying them does not hide the queue's
SCRAPE_INTERVAL = 1.0
ROUND_LIMIT = 60.0
SLOS = ("none", "ttft=30s,tpot=200ms")  # loose enough that the last in the queue can still be served


class ClosedLoop(NamedTuple):
    served: int
    cpu_us: float  # for each request served


async def closed_loop(gateway: Router, keys: list[str], each: int) -> ClosedLoop:
    """One client for each key, which sends `each` requests in turn."""
    served = 0

    async def client(key: str) -> None:
        nonlocal served
        failures: list[str] = []
        received, ended = bytearray(), asyncio.Event()
        caller = Caller(gateway, failures, received.extend)
        caller.backend, caller.on_end = replace(caller.backend, api_key=key), ended.set
        try:
            for _ in range(each):
                caller.send(chat(gateway.model, TOKENS, stream=True))
                await ended.wait()
                served += not failures and b"data: [DONE]" in received
                for state in failures, received, ended:
                    state.clear()
        finally:
            caller.upstream.hang_up()

    before = gateway.cpu_seconds()
    with suppress(TimeoutError):  # what is left then counts as not served
        async with asyncio.timeout(ROUND_LIMIT), asyncio.TaskGroup() as tasks:
            scraping = tasks.create_task(keep_scraping(gateway))
            await asyncio.gather(*map(client, keys))
            scraping.cancel()
    return ClosedLoop(served, (gateway.cpu_seconds() - before) * 1e6 / max(served, 1))


async def keep_scraping(gateway: Router) -> None:
    async with httpx.AsyncClient(trust_env=False, timeout=None) as http:
        while True:
            await asyncio.sleep(SCRAPE_INTERVAL)
            (await http.get(f"{gateway.url}/metrics")).raise_for_status()


def measure(launcher: Launcher, slo: str, clients: int, each: int, rounds: int) -> str:
    """Rounds take the two gateways in turn, so that a change in the machine's speed falls on both alike."""
    cases = [[API_KEY] * clients, [API_KEY, *(f"key-{number}" for number in range(1, clients))]]
    with ExitStack() as stack:
        gateways = []
        for keys in cases:
            tenants = {f"tenant-{key}": {"api_keys": [key], "tokens_per_minute": 1e12} for key in keys}
            settings = {"max_inflight": MAX_INFLIGHT, "max_queue": clients, "slo": slo, "tenants": tenants}
            gateways.append(stack.enter_context(launcher.weir("weir", settings)))
        done = [
            [uvloop.run(closed_loop(*case, each)) for case in zip(gateways, cases, strict=True)] for _ in range(rounds)
        ]
    one, many = ([pair[side].cpu_us for pair in done] for side in (0, 1))
    served, ratios = sum(run.served for pair in done for run in pair), list(map(truediv, many, one))
    return (
        f"{served:,} of {2 * rounds * clients * each:,} | {median(one):.0f} | {median(many):.0f} | "
        f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    )


@click.command(help=__doc__)
@click.option("--clients", type=click.IntRange(2, 5000), default=1000, show_default=True)
@click.option("--each", type=click.IntRange(1), default=3, show_default=True, help="A client's requests in a round.")
@click.option("--slo", "slos", multiple=True, default=SLOS, show_default=True, help="A row for each.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout of weir, to run as well.",
)
def main(clients: int, each: int, slos: tuple[str, ...], rounds: int, against: Path | None) -> None:
    if against and not (against / "weir" / "__main__.py").is_file():
        raise click.BadParameter(f"{against} is not a checkout of weir", param_hint="--against")
    raise_file_limit()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        launcher = Launcher(Path(folder))
        launcher.backends = [stack.enter_context(launcher.replica()).url for _ in range(2)]
        click.echo(f"| Checkout | SLO | Served | µs per request, 1 tenant | {clients:,} tenants | Ratio |")
        click.echo("|---|---|---|---|---|---|")
        for checkout in (None, against) if against else (None,):
            for slo in slos:
                figures = measure(replace(launcher, checkout=checkout), slo, clients, each, rounds)
                click.echo(f"| {checkout or 'this'} | {slo} | {figures} |")


if __name__ == "__main__":
    main()
