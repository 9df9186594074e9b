"""One caller's request, from when it is due, through its retries, to its record."""

import asyncio
import re
from collections.abc import Callable
from math import isfinite
from random import Random
from time import monotonic
from typing import NamedTuple

from gateway.core.record import Outcome, Record
from gateway.fleet.backend import Backend
from gateway.proxy.headers import Header
from gateway.proxy.meter import LARGEST_EVENT
from gateway.proxy.splice import Splice
from gateway.proxy.upstream import request_head
from loadtest.live.advice import RetryAdvice
from loadtest.live.answer import Answer, error_field, error_message, printable
from loadtest.live.connections import CONNECT_TIMEOUT_S, Connections
from loadtest.live.conversations import answer_text
from loadtest.live.pacer import TokenSink
from loadtest.live.payload import Payload
from loadtest.workload.retry import retry_delay

STALE_WITHIN_S = 1.0  # a used connection that closes this soon was closed as idle, before the request reached it
LAST_EVENTS = 3  # a finish, the usage and the end
_HEADERS = b"content-type: application/json\r\naccept-encoding: identity\r\nuser-agent: weir-bench\r\n"


class Line(NamedTuple):
    """What a process's calls have in common."""

    connections: Connections
    pacer: TokenSink
    ended: Callable[["LiveCall"], None]
    retries: int
    jitter: Random


class LiveCall:
    """`record` comes with the lengths that were asked for, and keeps them unless the answer is whole."""

    def __init__(self, record: Record, payload: Payload, due: float, backend: Backend, line: Line) -> None:
        self.record, self.payload = record, payload
        self.problem: str | None = None  # in the server's words
        self._backend, self._line = backend, line
        self._retries = 0
        self._start = min(due, monotonic())  # a timer may fire a fraction of a millisecond early
        self._attempt()
        self._note_lag()
        if not self._upstream.transport:  # connecting begins on the loop's next turn, and that wait is ours too
            asyncio.get_running_loop().call_soon(self._note_lag)

    def _note_lag(self) -> None:
        self.record.lag_ms = self._elapsed_ms(monotonic())

    def _attempt(self) -> None:
        self.backoff: asyncio.TimerHandle | None = None  # set between two attempts
        self.answer, self.sent = Answer(self.payload.path, streamed=self.payload.stream), monotonic()
        self._advice = RetryAdvice()
        self._opening: tuple[int, int] | None = None  # the first read with output: its events, and its bytes of text
        self.heard = bytearray()  # an agent's answer as it came, for its next turn to repeat
        record = self.record
        record.client_attempts = self._retries + 1
        record.status = record.attempts = record.replica = record.request_id = None
        self._send(fresh=False)

    def _send(self, *, fresh: bool) -> None:
        body, headers = self.payload.body, _HEADERS + self.payload.headers
        if self._line.retries:
            headers += b"x-stainless-retry-count: %d\r\n" % self._retries
        head = request_head(self._backend, b"POST", self.payload.path.encode(), headers, len(body))
        self._upstream = self._line.connections.take(self._backend, fresh=fresh)
        self._upstream.send(self, [head, body], CONNECT_TIMEOUT_S)

    def on_head(self, status: int, headers: list[Header]) -> None:
        named, record = dict(headers), self.record
        record.status = status
        if not self._may_retry:
            self.payload = self.payload._replace(body=b"")  # thousands of long prompts may be in flight
        elif status != 200:
            self._advice = RetryAdvice.read(named)
        record.replica = _text(named.get(b"x-weir-replica"))
        record.request_id = _text(named.get(b"x-request-id"))
        if (queue_ms := _millis(named.get(b"x-weir-queue-ms"))) is not None:
            record.queue_ms = (record.queue_ms or 0.0) + queue_ms
        if self.answer.streamed and (status != 200 or b"application/json" in named.get(b"content-type", b"")):
            self.answer = Answer(self.payload.path, streamed=False)

    def on_data(self, data: bytes) -> None:
        meter, pacer = self.answer.meter, self._line.pacer
        pacer.write(self.answer.feed(data, monotonic()))
        if self._opening is None and meter.outputs:
            self._opening = meter.outputs, len(answer_text(data, streamed=True).encode())
        if self.record.session and len(self.heard) < LARGEST_EVENT:
            self.heard += data
        if meter.fault:
            self._upstream.drop(self)
            self.on_end()
        elif not self.record.session and (template := meter.template()):
            self._upstream.splice = Splice(*template, meter, pacer)

    def on_end(self) -> None:
        answer, status = self.answer, self.record.status
        answer.close(monotonic())
        if status != 200:
            self._end_with_status(status or 0)
        elif answer.fault:
            self._end("failed", "error_event", printable(answer.fault.message))
        elif answer.streamed and not answer.meter.finished:
            self._end("failed", "stream_cut")
        elif self.payload.forced and self._is_empty():
            self._end(
                "failed", "no_output", f"it had no output, though {self.record.output_tokens:,} tokens were asked"
            )
        else:
            self._end("ok")

    def _is_empty(self) -> bool:
        """A token may have no text. It is believed if the server counted it, and sent events for such tokens."""
        answer = self.answer
        counted = answer.usage.output_tokens if answer.usage else 0
        if counted and self.record.tokens_per_choice <= 1:
            return False
        if answer.streamed:
            return not answer.meter.outputs and not (counted > 1 and answer.meter.position >= counted / 2 + LAST_EVENTS)
        return counted <= self.record.choices and not answer_text(answer.body, streamed=False)

    @property
    def opening_tokens(self) -> int:
        """At most so many came with the first output: each later event held one or more, and a token has a byte."""
        if not self.record.stream:
            return 0
        events, text_bytes = self._opening or (0, 0)
        most = (self.record.output_tokens or 0) - (self.answer.meter.outputs - events)
        return min(most, max(events, text_bytes)) if text_bytes and self.answer.meter.outputs > events else most

    def on_broken(self, reason: str) -> None:
        if reason == "stale_connection" and monotonic() - self.sent < STALE_WITHIN_S:
            self.record.attempts = 2
            self._send(fresh=True)
        elif self.answer.meter.complete or self.record.status not in (None, 200):
            self.on_end()
        elif reason == "out_of_sockets" or not self._retry(None):  # a retry would hide the tester's own limit
            self._end("failed", "stream_cut" if self.record.status else reason)

    def give_up(self, outcome: Outcome, reason: str) -> None:
        if self.backoff:
            self.backoff.cancel()
        else:
            self._upstream.drop(self)
        if self.answer.meter.complete:
            self.on_end()
        elif outcome == "cancelled" or not self._retry(None):
            self._end(outcome, reason)

    @property
    def _may_retry(self) -> bool:
        """An SDK hands a stream to its caller as soon as it has a good status."""
        return self._retries < self._line.retries and not (self.payload.stream and self.record.status == 200)

    def _retry(self, status: int | None) -> bool:
        """Whether another attempt will follow."""
        delay = retry_delay(status, self._retries, self._line.jitter, *self._advice) if self._may_retry else None
        if delay is not None:
            self._retries += 1
            self.backoff = asyncio.get_running_loop().call_later(delay, self._attempt)
        return delay is not None

    def _end_with_status(self, status: int) -> None:
        if self._retry(status):
            return
        stated = error_field(self.answer.body, "reason") or ""
        reason = stated if re.fullmatch(r"[a-z_]{1,32}", stated) else f"http_{status}"
        problem = f"{status} {error_message(self.answer.body)}"
        if status in (429, 503):
            self._end("refused", reason, problem)
        else:
            self._end("invalid" if status in (400, 413, 422) else "failed", reason, problem)

    def _end(self, outcome: Outcome, reason: str | None = None, problem: str | None = None) -> None:
        record, meter = self.record, self.answer.meter
        record.outcome, record.reason, self.problem = outcome, reason, problem
        record.total_ms = self._elapsed_ms(monotonic())
        if meter.first is not None:
            record.ttft_ms, record.e2e_ms = self._elapsed_ms(meter.first), self._elapsed_ms(meter.last)
            record.max_gap_ms = round(meter.max_gap * 1000, 3) if meter.outputs > 1 else None
        if outcome == "ok":
            self._measure_whole()
        self._line.ended(self)

    def _measure_whole(self) -> None:
        record, answer = self.record, self.answer
        record.stream = answer.streamed
        if not answer.streamed:
            record.e2e_ms = record.total_ms
        elif record.ttft_ms is None:
            record.ttft_ms = record.e2e_ms = self._elapsed_ms(answer.meter.finished)
        record.estimated = answer.usage is None
        if answer.usage:
            record.input_tokens, record.output_tokens, record.cached_tokens = answer.usage
        elif answer.streamed:
            record.output_tokens = answer.meter.outputs

    def _elapsed_ms(self, moment: float) -> float:
        return round((moment - self._start) * 1000, 3)


def _text(value: bytes | None) -> str | None:
    return None if value is None else printable(value.decode(errors="replace"))


def _millis(value: bytes | None) -> float | None:
    try:
        millis = float(value or b"")
    except ValueError:
        return None
    return millis if isfinite(millis) and millis >= 0 else None
