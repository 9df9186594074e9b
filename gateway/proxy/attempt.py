"""One replica's try at a request: its response is measured, and held for as long as another could take over."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from gateway.core.request import Refusal, Usage
from gateway.proxy import headers
from gateway.proxy.dialects.base import UNREADABLE, Fault, Reading
from gateway.proxy.headers import Header
from gateway.proxy.meter import Meter
from gateway.proxy.splice import Splice
from gateway.proxy.upstream import Upstream

if TYPE_CHECKING:
    from gateway.proxy.exchange import Exchange

MOST_BUFFERED = 8 << 20  # a larger response is relayed as it comes, and then cannot be retried
BYTES_PER_TOKEN = 4  # for an answer without usage
LINGER = 1.0  # seconds for a replica to end its response after the last event


class Attempt:
    __slots__ = ("_client", "_exchange", "_headers", "_heard", "_meter", "_status", "_whole", "condemned", "upstream")

    def __init__(self, exchange: Exchange, upstream: Upstream) -> None:
        self.upstream = upstream
        self.condemned = False  # it has failed, and the fleet has been told
        self._exchange, self._client = exchange, exchange.client
        self._status = 0
        self._headers = b""
        self._meter: Meter | None = None  # if the response is a stream
        self._whole = bytearray()
        self._heard = 0.0

    def on_head(self, status: int, received: list[Header]) -> None:
        self._status, self._headers = status, headers.to_client(received)
        if self._client.paused:
            self.pause()
        if status >= 500 and self._exchange.retry(_reason_for(status)):
            return
        if status == 404 and self._exchange.look_elsewhere():
            return
        if status == 200 and b"content-type: text/event-stream" in self._headers.lower():
            self._meter = self._exchange.start_meter()
        elif self._client.started:
            self._exchange.fail(Refusal("replica_error", f"The replica answered with status {status}.", status=502))
        elif status != 200:
            self._heard = monotonic()

    def on_data(self, data: bytes) -> None:
        meter = self._meter
        if meter is None:
            self._collect(data)
            return
        was_open = meter.open
        self._relay(meter.feed(data, monotonic()))
        if meter.open and not was_open:
            self._exchange.first_output()
        if meter.fault:
            self._on_fault(meter, meter.fault)
        elif self._client.chunked and (mould := meter.mould()):
            self.upstream.splice = Splice(*mould, meter, self._client.transport)

    def on_end(self) -> None:
        meter = self._meter
        if meter is None:
            self._end_whole()
            return
        self._relay(meter.close(monotonic()))
        meter.complete |= meter.finishes >= self._exchange.call.job.choices
        self.on_broken("stream_cut")

    def on_broken(self, reason: str) -> None:
        """The response is over or given up."""
        if self.said_all:
            self._client.finish()
            self.conclude()
        elif not self._exchange.retry(reason):
            self._exchange.fail(Refusal(reason, _explain(reason), status=504 if reason == "stream_stalled" else 502))

    @property
    def said_all(self) -> bool:
        """Whether a stream has had its last event, or an error event."""
        return bool(self._meter and (self._meter.complete or self._meter.fault))

    def conclude(self) -> None:
        """End the exchange by what its stream said."""
        exchange, meter = self._exchange, self._meter
        assert meter
        if meter.fault is None:
            exchange.succeed(meter.usage or Usage(0, meter.outputs), meter.id)
        elif _clients_fault(meter.fault.status) and not meter.outputs:
            exchange.end("invalid", "replica_rejected")
        else:
            exchange.end("failed", _reason_for(meter.fault.status))

    def check(self, now: float) -> None:
        """Before its first output a replica may be silent for any time: a queue or a long prefill looks the same."""
        meter, limits = self._meter, self._exchange.proxy.limits
        if meter and not meter.open:
            if now - self._exchange.arrived > limits.hold_timeout:
                self._start_response()
                self._client.write(meter.release_preamble())
            return
        heard = self._heard
        replica = self._exchange.proxy.dispatcher.replicas.get(self._exchange.call.job.placement.replica or "")
        if meter:
            # vLLM goes on sending keep-alive comments when its engine has frozen.
            heard = max(heard, meter.last or meter.heard, meter.heard if replica and replica.usable else 0.0)
        if heard and now - heard > (LINGER if self.said_all else limits.stall_timeout):
            self.on_broken("stream_stalled")

    def pause(self) -> None:
        if self.upstream.transport:
            self.upstream.transport.pause_reading()

    def resume(self) -> None:
        if self.upstream.transport:
            self.upstream.transport.resume_reading()
        if self._heard or self._meter:
            self._heard = monotonic()

    def _relay(self, data: bytes) -> None:
        if data:
            self._start_response()
            self._client.write(data)

    def _start_response(self) -> None:
        if not self._client.started:
            unbuffered = b"" if b"x-accel-buffering" in self._headers else b"x-accel-buffering: no\r\n"  # for nginx
            self._client.start(self._status, self._headers + unbuffered + self._exchange.own_headers(self._status))

    def _on_fault(self, meter: Meter, fault: Fault) -> None:
        if self.condemned:
            return
        reason = _reason_for(fault.status)
        if _clients_fault(fault.status):
            self.condemned = True
        elif self._exchange.retry(reason):
            return
        elif fault.disguised or not self._client.started:
            self._exchange.fail(Refusal(reason, fault.message, status=503 if fault.status == 429 else fault.status))
            return
        self._relay(meter.release_fault())

    def _collect(self, data: bytes) -> None:
        self._heard = monotonic()
        if self._client.started:
            self._client.write(data)
            return
        self._whole += data
        if len(self._whole) > MOST_BUFFERED:
            self._exchange.commit()
            self._relay(bytes(self._whole))
            self._whole.clear()

    def _end_whole(self) -> None:
        exchange, status, body = self._exchange, self._status, bytes(self._whole)
        if self._client.started:
            self._client.finish()
        else:
            if status in (429, 503) and b"retry-after:" not in self._headers:
                self._headers += b"retry-after: 1\r\n"
            self._client.respond(status, self._headers + exchange.own_headers(status), body)
        if status < 300:
            reading = self._read_whole(body)
            guess = len(body) // BYTES_PER_TOKEN if exchange.route.generates else 0
            exchange.succeed(reading.usage or Usage(0, guess), reading.id)
        elif status == 429:
            exchange.end("refused", "replica_overloaded")
        elif _clients_fault(status):
            if status == 404 and b"model" in body:
                exchange.blame("model_gone")
            exchange.end("invalid", "replica_rejected")
        else:
            exchange.end("failed", _reason_for(status))

    def _read_whole(self, body: bytes) -> Reading:
        try:
            return self._exchange.route.dialect.read_whole(body)
        except UNREADABLE:  # such as a transcription as plain text
            return Reading()


def _clients_fault(status: int) -> bool:
    """The replica's key and its load are not the client's doing."""
    return 400 <= status < 500 and status not in (401, 429)


def _reason_for(status: int) -> str:
    reasons = {401: "replica_key", 429: "replica_overloaded", 501: "unsupported", 503: "replica_overloaded"}
    return reasons.get(status, "replica_error")


def _explain(reason: str) -> str:
    return {
        "connect_failed": "The replica could not be reached.",
        "out_of_sockets": "The gateway has run out of sockets.",
        "bad_response": "The replica's response is not valid HTTP.",
        "stream_stalled": "The replica went silent in the middle of its response.",
        "replica_frozen": "The replica has stopped making progress.",
    }.get(reason, "The connection to the replica was lost before its response was complete.")
