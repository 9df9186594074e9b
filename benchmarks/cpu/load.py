"""The loads, and what each costs the router that it passes through."""

import asyncio
import re
from collections.abc import Callable, Iterator
from statistics import median
from time import monotonic_ns

from benchmarks.cpu.prompts import chat
from benchmarks.cpu.routers import API_KEY, Router
from gateway.fleet.backend import parse_backend
from gateway.proxy.headers import Header
from gateway.proxy.upstream import ConnectionPool, request_head

WARM_UP = 0.5
PATIENCE = 120.0
_STAMP = re.compile(rb'"content": ?" (\d+)"')


class Caller:
    """One connection to a router. It reports what arrives, and fails the run on anything but a 200."""

    def __init__(self, router: Router, failures: list[str], on_data: Callable[[bytes], None]) -> None:
        self.backend = parse_backend(router.url, API_KEY)
        self.upstream = ConnectionPool().take(self.backend, fresh=True)
        self.failures, self.on_data = failures, on_data
        self.on_end: Callable[[], None] = lambda: failures.append("a stream ended early")

    def send(self, body: bytes) -> None:
        head = request_head(
            self.backend, b"POST", b"/v1/chat/completions", b"content-type: application/json\r\n", len(body)
        )
        self.upstream.send(self, [head, body], PATIENCE)

    def on_head(self, status: int, headers: list[Header]) -> None:
        if status != 200:
            self.failures.append(f"status {status}")

    def on_broken(self, reason: str) -> None:
        self.failures.append(reason)


class Streams:
    """Streams that stay open for as long as the block lasts."""

    def __init__(self, router: Router, streams: int) -> None:
        self.router, self.streams = router, streams
        self.delays_us: list[int] = []  # of each token, from the replica's write to this client's read
        self.failures: list[str] = []
        self._callers: list[Caller] = []
        self._flowing: set[int] = set()

    async def __aenter__(self) -> "Streams":
        async with asyncio.timeout(PATIENCE):
            for number in range(self.streams):
                self._callers.append(Caller(self.router, self.failures, self._reader(number)))
                self._callers[-1].send(chat(self.router.model, 100_000, stream=True))
                await asyncio.sleep(0.001)  # spreads the streams over the replica's step
            while len(self._flowing) < self.streams and not self.failures:
                await asyncio.sleep(0.05)
        return self

    async def __aexit__(self, *error: object) -> None:
        _finish(self.router, self._callers, self.failures)

    def _reader(self, number: int) -> Callable[[bytes], None]:
        def read(data: bytes) -> None:
            now = monotonic_ns() // 1000
            for stamp in _STAMP.findall(data):
                self.delays_us.append(now - int(stamp))
                self._flowing.add(number)

        return read


async def per_token(router: Router, streams: int, seconds: float) -> tuple[float, float]:
    """Microseconds of CPU for each token, and the median token's delay in microseconds."""
    async with Streams(router, streams) as open_streams:
        await asyncio.sleep(WARM_UP)
        open_streams.delays_us.clear()
        before = router.cpu_seconds()
        await asyncio.sleep(seconds)
        spent, delays = router.cpu_seconds() - before, list(open_streams.delays_us)
    return spent * 1e6 / len(delays), median(delays)


async def per_request(router: Router, prompts: Callable[[str], Iterator[bytes]], clients: int, seconds: float) -> float:
    """Microseconds of CPU for each whole response, in a closed loop."""
    failures: list[str] = []
    answered = 0

    def keep_asking(caller: Caller) -> Caller:
        bodies = prompts(router.model)

        def again() -> None:
            nonlocal answered
            answered += 1
            caller.send(next(bodies))

        caller.on_end = again
        again()
        return caller

    callers = [keep_asking(Caller(router, failures, lambda _: None)) for _ in range(clients)]
    await asyncio.sleep(WARM_UP)
    answered, before = 0, router.cpu_seconds()
    await asyncio.sleep(seconds)
    spent = router.cpu_seconds() - before
    _finish(router, callers, failures)
    return spent * 1e6 / answered


async def holding(router: Router, streams: int) -> float:
    """Megabytes resident with this many streams open, each of which has had a token."""
    async with Streams(router, streams):
        await asyncio.sleep(2)
        return router.resident_bytes() / 1e6


def _finish(router: Router, callers: list[Caller], failures: list[str]) -> None:
    for caller in callers:
        caller.upstream.hang_up()
    if failures:
        raise RuntimeError(f"{router.name}: {len(failures)} requests failed, the first with {failures[0]}")
