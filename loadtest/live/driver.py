"""Sends one process's share of a workload on time, in an open or a closed loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from math import inf

from gateway.core.record import Record
from gateway.proxy.upstream import Pool
from loadtest.live.call import Call
from loadtest.live.endpoint import Server
from loadtest.live.health import Measured
from loadtest.live.payload import Payload, payload
from loadtest.live.progress import Counts
from loadtest.workload.model import Workload

TICK_S = 0.1
AHEAD_REQUESTS, AHEAD_BYTES = 128, 16 << 20  # prompts are written before they are due, so that a burst leaves at once
TIMER_STEP_S = 0.001
SLOWEST_TOKEN_S = 0.1  # what an answer that is not streamed may take for each token before it counts as silent


@dataclass(frozen=True)
class Share:
    """Every `parts`-th session of a run, from the `part`-th."""

    workload: Workload
    server: Server
    salt: bytes
    part: int = 0
    parts: int = 1


class Driver:
    def __init__(self, share: Share) -> None:
        self._share, self._requests = share, share.workload.requests
        self._measured = Measured()
        self._pool = Pool()
        self._calls: dict[Call, int] = {}  # in flight, with the request's index
        self._thinking: dict[int, asyncio.TimerHandle] = {}
        self._next_turn = {r.follows: index for index, r in enumerate(self._requests) if r.follows is not None}
        self._openers = self._own_openers()
        self._ready: deque[tuple[int, Payload]] = deque()
        self._ready_bytes = 0
        endpoint = share.server.endpoint
        self._backends = {name: endpoint.backends(name) for name in (None, *endpoint.class_keys)}
        self._counts = Counts()
        self._origin = self._unix_origin = self._last_output = 0.0
        self._stopped = False
        while not share.workload.concurrency and self._write_ahead():
            pass

    def _own_openers(self) -> Iterator[int]:
        openers = (index for index, request in enumerate(self._requests) if request.follows is None)
        return islice(openers, self._share.part, None, self._share.parts)

    async def run(self, origin: float, go_on: Callable[[Counts], bool]) -> Measured:
        """`origin` is on the monotonic clock. `go_on` is asked every tick, and a no cancels what is in flight."""
        self._origin = self._last_output = origin
        self._unix_origin = time.time() + origin - time.monotonic()
        await asyncio.sleep(max(0.0, origin - time.monotonic()))
        cpu_before = time.thread_time()
        sending = asyncio.create_task(self._closed_loop() if self._share.workload.concurrency else self._open_loop())
        while (self._calls or self._thinking or not sending.done()) and go_on(self._counts):
            await self._tick()
        self._measured.cpu_share = (time.thread_time() - cpu_before) / max(1.0, time.monotonic() - origin)
        self._stop()
        if not sending.cancel():
            sending.result()
        return self._measured

    async def _open_loop(self) -> None:
        while self._ready or self._write_ahead():
            due = self._origin + self._requests[self._ready[0][0]].arrival_s
            wait = due - time.monotonic()
            if wait < TIMER_STEP_S / 2:
                index, written = self._ready.popleft()
                self._ready_bytes -= len(written.body)
                self._send(index, due, written)
                if not self._ready:  # behind the schedule, and answers must still be read
                    await asyncio.sleep(0)
            elif wait > 2 * TIMER_STEP_S and self._write_ahead():
                await asyncio.sleep(0)
            else:
                await asyncio.sleep(wait)

    def _write_ahead(self) -> bool:
        full = len(self._ready) >= AHEAD_REQUESTS or self._ready_bytes >= AHEAD_BYTES
        index = None if full else next(self._openers, None)
        if index is not None:
            written = self._payload(index)
            self._ready.append((index, written))
            self._ready_bytes += len(written.body)
        return index is not None

    async def _closed_loop(self) -> None:
        for _ in range(self._share.part, self._share.workload.concurrency or 0, self._share.parts):
            self._open_session(time.monotonic())
            await asyncio.sleep(0)

    def _open_session(self, now: float) -> None:
        if self._may_start(now) and (index := next(self._openers, None)) is not None:
            self._send(index, now, self._payload(index))

    def _may_start(self, due: float) -> bool:
        workload = self._share.workload
        return not self._stopped and due - self._origin < (workload.duration_s if workload.concurrency else inf)

    def _payload(self, index: int) -> Payload:
        return payload(self._requests[index], index, self._share.server, self._share.salt)

    def _send(self, index: int, due: float, written: Payload) -> None:
        request, server = self._requests[index], self._share.server
        record = Record(
            arrival_s=round(due - self._origin, 6),
            input_tokens=request.input_tokens,
            output_tokens=request.output_tokens * written.choices,
            time=round(self._unix_origin + due - self._origin, 6),
            hash_ids=list(request.hash_ids) or None,
            block_tokens=request.block_tokens,
            estimated=request.body is not None,
            stream=written.stream,
            choices=written.choices,
            route=written.path,
            model=server.model,
            tenant=request.tenant,
            service_class=request.service_class,
            simulated=server.simulated,
        )
        backends = self._backends.get(request.service_class) or self._backends[None]
        backend = backends[(self._counts.sent + self._share.part) % len(backends)]
        self._counts.sent += 1
        self._calls[Call(record, written, due, self._pool, backend, self._ended)] = index

    def _ended(self, call: Call) -> None:
        index, now = self._calls.pop(call), time.monotonic()
        self._measured.add(index, self._requests[index], call)
        self._counts.add(call.record.outcome)
        if call.record.outcome == "ok":
            self._last_output = now
        following = self._next_turn.get(index)
        if following is not None:
            self._think(following, now + self._requests[following].think_s)
        elif self._share.workload.concurrency:
            self._open_session(now)

    def _think(self, index: int, due: float) -> None:
        def send() -> None:
            del self._thinking[index]
            self._send(index, due, self._payload(index))

        if self._may_start(due):
            self._thinking[index] = asyncio.get_running_loop().call_later(max(0.0, due - time.monotonic()), send)

    async def _tick(self) -> None:
        expected = time.monotonic() + TICK_S
        await asyncio.sleep(TICK_S)
        now = time.monotonic()
        self._measured.tick_lags_ms.append(max(0.0, now - expected) * 1000)
        self._pool.expire(now)
        if len(self._measured.tick_lags_ms) % 5 == 0:
            self._end_silent_calls(now)

    def _end_silent_calls(self, now: float) -> None:
        """A request without output may be in a long queue, so it waits for as long as the server serves any other."""
        timeout_s = self._share.server.endpoint.timeout_s
        self._last_output = max([self._last_output, *(call.answer.meter.last for call in self._calls)])
        for call in list(self._calls):
            meter = call.answer.meter
            since = meter.last or max(call.sent, self._last_output)
            if not call.payload.stream:
                since = max(since, call.sent + SLOWEST_TOKEN_S * call.record.tokens_per_choice)
            if now - since > timeout_s or (meter.complete and now - meter.heard > TICK_S):
                call.give_up("failed", "timeout")

    def _stop(self) -> None:
        self._stopped = True
        for timer in self._thinking.values():
            timer.cancel()
        for call in list(self._calls):
            call.give_up("cancelled", "interrupted")
        self._pool.expire(inf)
