"""Sends one process's share of a workload on time, in an open or a closed loop."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from math import inf
from random import Random

from gateway.core.record import Record
from loadtest.live.call import Line, LiveCall
from loadtest.live.connections import Connections
from loadtest.live.conversations import answer_text
from loadtest.live.health import Measured
from loadtest.live.pacer import TokenSink
from loadtest.live.progress import Counts
from loadtest.live.schedule import Schedule, Shard, Written
from loadtest.workload.agenda import Agenda

TICK_S = 0.1
CONNECT_AHEAD_S = 0.25
TIMER_STEP_S = 0.001
SLOWEST_TOKEN_S = 0.1  # what an answer that is not streamed may take for each token before it counts as silent

GoOn = Callable[[Counts, list[Record]], bool]  # with the records that have ended since it was last asked


class Driver:
    def __init__(self, share: Shard) -> None:
        self._share, self._requests = share, share.workload.requests
        self._schedule = Schedule(share)
        self._line = Line(Connections(), TokenSink(), self._ended, share.workload.retries, Random())
        self._calls: dict[LiveCall, int] = {}  # in flight, with the request's row
        self._thinking: set[asyncio.TimerHandle] = set()
        self._agenda = Agenda(share.workload)
        self._measured, self._counts = Measured(), Counts()
        self._origin = self._unix_origin = self._last_output = 0.0
        self._stopped = False
        self._reported = 0

    async def prepare(self) -> None:
        """What can be done before the clock starts."""
        while not self._share.workload.concurrency and self._schedule.write_ahead():
            pass
        self._line.connections.expect(self._schedule.backends_until(CONNECT_AHEAD_S))
        if opening := list(self._line.connections.opening):
            await asyncio.wait(opening, timeout=CONNECT_AHEAD_S)

    async def run(self, origin: float, go_on: GoOn) -> Measured:
        """`origin` is on the monotonic clock. `go_on` is asked every tick, and a no cancels what is in flight."""
        self._origin = self._last_output = origin
        self._unix_origin = time.time() + origin - time.monotonic()
        await asyncio.sleep(max(0.0, origin - time.monotonic()))
        cpu_before = time.thread_time()
        sending = asyncio.create_task(self._closed_loop() if self._share.workload.concurrency else self._open_loop())
        while (self._calls or self._thinking or not sending.done()) and go_on(self._counts, self._newly_ended()):
            await self._tick()
        self._measured.cpu_share = (time.thread_time() - cpu_before) / max(1.0, time.monotonic() - origin)
        self._stop()
        if not sending.cancel():
            sending.result()
        return self._measured

    def _newly_ended(self) -> list[Record]:
        first, self._reported = self._reported, len(self._measured.records)
        return [record for _, record in self._measured.records[first:]]

    async def _open_loop(self) -> None:
        schedule = self._schedule
        while schedule.has_more():
            wait = self._origin + schedule.next_arrival_s - time.monotonic()
            if wait < TIMER_STEP_S / 2:
                self._send_those_due()
                await asyncio.sleep(0)  # they leave when the loop has its turn
            elif wait > 2 * TIMER_STEP_S and schedule.write_ahead():
                await asyncio.sleep(0)
            else:
                await asyncio.sleep(wait)

    def _send_those_due(self) -> None:
        while (due := self._origin + self._schedule.next_arrival_s) - time.monotonic() < TIMER_STEP_S / 2:
            self._send(self._schedule.take(), due)

    async def _closed_loop(self) -> None:
        for _ in range(self._share.part, self._share.workload.concurrency or 0, self._share.parts):
            self._open_session(time.monotonic())
            await asyncio.sleep(0)

    def _open_session(self, now: float) -> None:
        if self._may_start(now) and self._schedule.has_more():
            self._send(self._schedule.take(), now)

    def _may_start(self, due: float) -> bool:
        workload = self._share.workload
        return not self._stopped and due - self._origin < (workload.duration_s if workload.concurrency else inf)

    def _send(self, written: Written, due: float) -> None:
        request, server, payload = self._requests[written.row], self._share.server, written.payload
        record = Record(
            arrival_s=round(due - self._origin, 6),
            input_tokens=request.input_tokens,
            output_tokens=request.output_tokens * payload.choices,
            time=round(self._unix_origin + due - self._origin, 6),
            hash_ids=request.recorded_ids,
            block_tokens=request.block_tokens,
            estimated=request.body is not None,
            stream=payload.stream,
            choices=payload.choices,
            route=payload.path,
            model=server.model,
            tenant=request.tenant,
            session=request.session,
            service_class=request.service_class,
            simulated=server.simulated,
        )
        self._counts.sent += 1
        self._calls[LiveCall(record, payload, due, written.backend, self._line)] = written.row

    def _ended(self, call: LiveCall) -> None:
        row, now = self._calls.pop(call), time.monotonic()
        self._measured.add(row, self._requests[row], call)
        self._counts.add(call.record.outcome)
        request, conversations = self._requests[row], self._schedule.conversations
        if served := call.record.outcome == "ok":
            self._last_output = now
            if request.session:
                conversations.answered(row, call.record, answer_text(call.heard, streamed=call.record.stream))
        turns, pause_s = self._agenda.ended(row, served=served)
        for turn in turns:
            self._later(now + self._requests[turn].think_s, partial(self._send_turn, turn))
        if pause_s is not None and self._share.workload.concurrency:
            conversations.forget(request)
            if pause_s:
                self._later(now + pause_s, self._open_session)
            else:
                self._open_session(now)

    def _send_turn(self, row: int, due: float) -> None:
        self._send(self._schedule.write(row), due)

    def _later(self, due: float, action: Callable[[float], None]) -> None:
        def act() -> None:
            self._thinking.remove(timer)
            action(due)

        if self._may_start(due):
            self._thinking.add(timer := asyncio.get_running_loop().call_later(max(0.0, due - time.monotonic()), act))

    async def _tick(self) -> None:
        expected = time.monotonic() + TICK_S
        await asyncio.sleep(TICK_S)
        now = time.monotonic()
        self._measured.tick_lags_ms.append(max(0.0, now - expected) * 1000)
        self._line.connections.expire(now)
        self._line.connections.expect(self._schedule.backends_until(now - self._origin + CONNECT_AHEAD_S))
        self._line.pacer.streams = len(self._calls)
        if len(self._measured.tick_lags_ms) % 5 == 0:
            self._end_silent_calls(now)

    def _end_silent_calls(self, now: float) -> None:
        """A request without output may be in a long queue, so it waits for as long as the server serves any other."""
        timeout_s = self._share.server.endpoint.timeout_s
        self._last_output = max([self._last_output, *(call.answer.meter.last for call in self._calls)])
        for call in [call for call in self._calls if not call.backoff]:
            meter = call.answer.meter
            since = meter.last or max(call.sent, self._last_output)
            if not call.payload.stream:
                since += SLOWEST_TOKEN_S * call.record.tokens_per_choice  # it may only just have left a queue
            if now - since > timeout_s or (meter.complete and now - meter.heard > TICK_S):
                call.give_up("failed", "timeout")

    def _stop(self) -> None:
        self._stopped = True
        for timer in self._thinking:
            timer.cancel()
        for call in list(self._calls):
            call.give_up("cancelled", "interrupted")
        self._line.connections.expire(inf)
