"""One replica's try at a request: its response is measured, and held for as long as another could take over."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import monotonic

from gateway.core.jitter import jittered
from gateway.core.providers import Provider
from gateway.core.request import Refusal, Usage
from gateway.fleet.fleet import Failure
from gateway.proxy import answers, external, headers
from gateway.proxy.dialects.base import UNREADABLE, Fault, Reading
from gateway.proxy.dialects.responses import UNFINISHED, status_of
from gateway.proxy.ending import end, fail, refuse
from gateway.proxy.exchange import HEAD_SENT, Call, Exchange, Phase, Trigger
from gateway.proxy.form import rename_form
from gateway.proxy.headers import Header
from gateway.proxy.meter import Meter
from gateway.proxy.outline import Buffer
from gateway.proxy.renaming import rename_request, rename_whole, replace_ids
from gateway.proxy.routes import CANCEL_RESPONSE, GET_RESPONSE, VERSION
from gateway.proxy.splice import Splice
from gateway.proxy.stored import Holder, more_tries, sealed_id
from gateway.proxy.upstream import request_head

MOST_BUFFERED = 8 << 20  # a larger response is relayed as it comes, and then cannot be retried
MOST_RENAMED = 64 << 20  # one is held whole to be renamed; a larger one keeps the replica's name for its model
BYTES_PER_TOKEN = 4  # for an answer without usage
MOST_SILENT_TIMEOUTS = 20  # stall timeouts of silence after which even a working engine has lost a stream
LINGER = 1.0  # seconds for a replica to end its response after the last event
BODILESS = (GET_RESPONSE, CANCEL_RESPONSE, VERSION)
# What each failure says of the replica. Those that are missing, such as an idle socket it closed, say nothing.
BLAME: dict[str, Failure] = {
    "connect_failed": "connect",
    "connection_lost": "error",
    "stream_cut": "error",
    "bad_response": "error",
    "stream_stalled": "stall",
    "model_gone": "model",
}
# vLLM answers some bad requests with these, or by dropping the connection before any output, so they need evidence.
DOUBTFUL = ("replica_error", "replica_overloaded")
DROPPED = ("connection_lost", "stream_cut")


def send_or_refuse(exchange: Exchange) -> None:
    """Carry out the dispatcher's decision."""
    assert exchange.call
    placement = exchange.call.request.placement
    if placement.replica:
        exchange.advance(Trigger.PLACE)
        exchange.attempt = Attempt(exchange, exchange.call, placement.replica)
    else:
        assert placement.refusal
        (fail if placement.tried else refuse)(exchange, placement.refusal)


class Attempt:
    def __init__(self, exchange: Exchange, call: Call, replica: str) -> None:
        self._exchange, self._client, self._call, self._replica = exchange, exchange.client, call, replica
        self._status = 0
        self._headers = b""
        self._meter: Meter | None = None  # if the response is a stream
        self._whole = bytearray()
        self._heard = 0.0
        proxy, http, request = exchange.proxy, exchange.http, call.request
        request.progress.paused = exchange.client.paused
        lines = headers.to_replica(http.headers, traced=exchange.trace is not None)
        if exchange.trace:
            lines += exchange.trace.attempt(request)
        if not call.names_itself or b"x-request-id" in http.header:
            lines += headers.own(exchange.id)
        self._provider: Provider | None = None
        self._asked: str | None = None  # to put in the response
        body, target = call.body, http.target
        if call.asked:
            self._provider = proxy.dispatcher.steering.providers.serving.get(request)
            body = self._rename(call.asked)
        if self._provider:
            backend, self._heard = proxy.fleet.providers[replica], monotonic()
            lines = external.request_headers(http.header, backend, request.api)
            target = backend.route(http.path.decode()).encode()
        else:
            backend = proxy.fleet.backend(replica)
            if backend.rank is not None:
                request.progress.any_rank = not proxy.fleet.takes_rank(replica, exchange.route.path)
                backend = replace(backend, rank=None) if request.progress.any_rank else backend
        # A retry gets a new connection: if one idle socket had been closed, the next may have been too.
        self._upstream = proxy.pool.take(backend, fresh=request.placement.attempts > 1)
        pieces: list[Buffer] = http.outline.fill(body) if http.outline else [body]
        message = [request_head(backend, http.method, target, lines, sum(map(len, pieces))), *pieces]
        self._upstream.send(self, message, proxy.limits.connect_timeout)
        self._repeats = [message] * more_tries(proxy.fleet.engines(replica)) if call.pinned else None

    def on_head(self, status: int, received: list[Header]) -> None:
        exchange, call = self._exchange, self._call
        if self._repeats:
            if status == 404:
                self._ask_another_process(self._repeats.pop())
                return
            self._repeats = None
        if self._provider:
            if status >= 300 and self._sent_back(self._provider, status, received):
                return
            received = external.response_headers(received)
        self._status, self._headers = status, headers.to_client(received)
        if self._client.paused:
            self.set_paused(True)
        if status >= 500 and self._retry(_reason_for(status)):
            return
        if status == 404 and call.other_places:  # another replica may hold the stored response
            call.pinned = call.other_places.pop()
            self._requeue("response_not_found")
        elif status == 200 and b"content-type: text/event-stream" in self._headers.lower():
            dialect, progress = exchange.route.dialect, call.request.progress
            if exchange.meter:
                exchange.meter.restart()
            else:
                exchange.meter = Meter(dialect, progress, hide_usage=call.hide_usage, transcript=call.transcript)
            self._meter = exchange.meter
            self._meter.model = self._asked
            self._meter.shown_id = None if call.shown_ids is None else self._shown_id
        elif exchange.phase in HEAD_SENT:
            fail(exchange, Refusal("replica_error", f"The replica answered with status {status}.", status=502))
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
            self._on_first_output(meter)
        if meter.fault:
            self._on_fault(meter, meter.fault)
        elif (
            meter.finishes < self._call.request.choices
            and self._exchange.http.http11
            and (template := meter.template())
        ):
            self._upstream.splice = Splice(*template, meter, self._client.transport)

    def on_end(self) -> None:
        meter = self._meter
        if meter:
            self._relay(meter.close(monotonic()))
            meter.complete |= meter.finishes >= self._call.request.choices
            self.on_broken("stream_cut")
        elif self._status == 500:
            self._judge(self._end_whole)
        else:
            self._end_whole()

    def on_broken(self, reason: str) -> None:
        """The response is over or given up."""
        if self._had_last_event:
            self._client.finish()
            self._end_stream()
        elif not self._retry(reason):
            fail(self._exchange, Refusal(reason, _explain(reason), status=504 if reason == "stream_stalled" else 502))

    def cancel(self, reason: str) -> None:
        """The client has gone. Many do so on the last event, before the response has formally ended."""
        if self._had_last_event:
            self._end_stream()
        elif self._call.background:
            self._exchange.detach()
            self._client = self._exchange.client
            self.set_paused(False)
        else:
            end(self._exchange, "cancelled", reason)

    def check(self, now: float) -> None:
        """Before its first output a replica may be silent for any time: a queue or a long prefill looks the same."""
        meter, limits, heard = self._meter, self._exchange.proxy.limits, self._heard
        if meter and meter.open and now - meter.last < LINGER and now - meter.last < limits.stall_timeout:
            return
        since = self._exchange.proxy.fleet.clock.since
        if self._provider and not (meter and meter.open):  # no probe would find it frozen
            patience = limits.stall_timeout * (1 if self._call.request.stream else MOST_SILENT_TIMEOUTS)
            if since(max(heard, meter.heard if meter else 0.0)) > patience and not self._client.paused:
                self.on_broken("stream_stalled")
            if not meter or self._exchange.attempt is not self:
                return
        if meter and not meter.open:
            if now - self._exchange.arrived > limits.hold_timeout:
                self._send_head(Trigger.SEND_HEAD)
                self._client.write(meter.release_preamble())
            return
        if meter:
            # vLLM goes on sending keep-alive comments when its engine has frozen.
            replica = self._exchange.proxy.dispatcher.replicas.get(self._replica)
            heard = max(
                heard, meter.last or meter.heard, meter.heard if self._provider or (replica and replica.usable) else 0.0
            )
            # A tool parser may withhold a whole call, and a preempted stream pauses, while the engine works.
            if (
                not self._had_last_event
                and limits.stall_timeout < since(heard) < MOST_SILENT_TIMEOUTS * limits.stall_timeout
            ):
                heard = max(heard, self._exchange.proxy.fleet.generated(self._replica))
        if heard and since(heard) > (LINGER if self._had_last_event else limits.stall_timeout):
            self.on_broken("stream_stalled")

    def set_paused(self, paused: bool) -> None:
        """While the client is not reading, neither is the gateway, so silence says nothing of the replica."""
        self._call.request.progress.paused = paused
        if transport := self._upstream.transport:
            (transport.pause_reading if paused else transport.resume_reading)()
        if not paused and (self._heard or self._meter):
            self._heard = monotonic()

    def hang_up(self) -> None:
        self._upstream.drop(self)
        self._exchange.attempt = None

    @property
    def _had_last_event(self) -> bool:
        return bool(self._meter and (self._meter.complete or self._meter.fault))

    def _rename(self, asked: str) -> bytes | bytearray:
        """The body as this pool is to get it."""
        exchange, body, request = self._exchange, self._call.body, self._call.request
        model = exchange.proxy.dispatcher.settings.upstream_name(request.model, request.placement.pool)
        if model == asked and not self._provider:
            return body
        self._asked, keep = asked, external.FIELDS[request.api] if self._provider and request.api else None
        if exchange.route.form:
            return rename_form(exchange.http.header[b"content-type"], bytes(body), model, keep)
        if exchange.route in BODILESS:
            return b""
        return rename_request(body, model, keep)

    def _ask_another_process(self, message: list[Buffer]) -> None:
        proxy = self._exchange.proxy
        self._upstream.drop(self)
        self._upstream = proxy.pool.take(self._upstream.backend, fresh=True)
        self._upstream.send(self, message, proxy.limits.connect_timeout)

    def _sent_back(self, provider: Provider, status: int, received: list[Header]) -> bool:
        """A provider's error reaches the caller only if it is about the request, and no other pool was its home."""
        placement = self._call.request.placement
        rejected = status in (400, 413, 422) or (status == 404 and bool(placement.pinned))
        if rejected and placement.pool == placement.home:
            return False
        if not rejected:
            provider.failed(monotonic(), external.asked_pause(status, received))
        self._requeue("replica_rejected" if rejected else _reason_for(status))
        return True

    def _relay(self, data: bytes) -> None:
        if data:
            if self._exchange.phase not in HEAD_SENT:
                self._send_head(Trigger.SEND_HEAD)
            self._client.write(data)

    def _send_head(self, trigger: Trigger) -> None:
        if self._exchange.phase not in HEAD_SENT:
            self._exchange.advance(trigger)
            unbuffered = b"" if b"x-accel-buffering" in self._headers else b"x-accel-buffering: no\r\n"  # for nginx
            self._client.start(self._status, self._headers + unbuffered + self._own_headers())

    def _own_headers(self) -> bytes:
        self._exchange.status = self._status
        return headers.own(self._exchange.id, self._call.request)

    def _on_first_output(self, meter: Meter) -> None:
        proxy, request = self._exchange.proxy, self._call.request
        self._send_head(Trigger.SEND_HEAD)
        self._exchange.advance(Trigger.OUTPUT)
        self._release_body()
        self._remember(meter.id)
        if request.progress.events:
            proxy.dispatch(proxy.dispatcher.first_token(request, proxy.fleet.clock.now()))

    def _collect(self, data: bytes) -> None:
        self._heard = monotonic()
        if self._exchange.phase in HEAD_SENT:
            self._client.write(data)
            return
        self._whole += data
        if len(self._whole) > (MOST_RENAMED if self._asked or self._call.shown_ids is not None else MOST_BUFFERED):
            self._send_head(Trigger.SPILL)
            self._release_body()
            self._client.write(bytes(self._whole))
            self._whole.clear()

    def _release_body(self) -> None:
        if not self._call.transcript:
            self._call.body = b""
            self._exchange.http.release()

    def _on_fault(self, meter: Meter, fault: Fault) -> None:
        exchange, reason = self._exchange, _reason_for(fault.status)
        if not exchange.can(Trigger.FAIL):
            return
        if _clients_fault(fault.status):
            exchange.advance(Trigger.FAIL)
        elif self._retry(reason):
            return
        elif fault.disguised or exchange.phase not in HEAD_SENT:
            self._judge(partial(self._end_in_fault, fault))
            return
        self._relay(meter.release_fault())

    def _end_in_fault(self, fault: Fault, rejected: bool) -> None:
        status = 503 if fault.status == 429 else fault.status
        if rejected:
            refuse(self._exchange, Refusal("replica_rejected", fault.message, status=status, should_retry=False))
        else:
            reason = _reason_for(fault.status)
            fail(self._exchange, Refusal(reason, fault.message, status=status, should_retry=status != 501))

    def _judge(self, finish: Callable[[bool], None]) -> None:
        """Tell `finish` whether the request is at fault: it got 500 twice, and the replica then serves a good one."""
        exchange, statuses = self._exchange, [status for _, status in self._call.doubted]
        if self._provider or exchange.phase is not Phase.FAILING or statuses[-2:] != [500, 500]:
            finish(False)
            return
        self._upstream.drop(self)
        self._meter, self._heard = None, 0.0
        trial = exchange.proxy.fleet.put_on_trial(self._replica, self._call.request.model)

        def tried(_: object) -> None:
            if exchange.attempt is self and not trial.cancelled():
                finish(trial.result())

        trial.add_done_callback(tried)

    def _retry(self, reason: str) -> bool:
        """This attempt has failed. Whether another follows; if not, the caller must tell the client."""
        exchange, call, meter = self._exchange, self._call, self._exchange.meter
        placement = call.request.placement
        if self._provider:
            if reason != "stale_connection" and not self._excused(reason):
                self._provider.failed(monotonic())
            again = exchange.phase is not Phase.STREAMING  # other weights could not continue its answer
        else:
            again = len(placement.tried) + 1 < exchange.proxy.limits.max_attempts
        if again and exchange.can(Trigger.RETRY):
            body: bytes | bytearray | None = call.body
            if exchange.phase is Phase.STREAMING:
                body = call.transcript.continuation() if call.transcript and meter and not meter.finished else None
            if body is not None:
                call.body = body
                self._requeue(reason)
                return True
        if exchange.can(Trigger.FAIL):
            self._blame(Trigger.FAIL, reason)
        return False

    def _requeue(self, reason: str) -> None:
        proxy, request = self._exchange.proxy, self._call.request
        self._blame(Trigger.RETRY, reason)
        self.hang_up()
        proxy.telemetry.retried(request, reason, self._exchange.trace)
        request.progress.events, request.progress.any_rank, now = 0, False, proxy.fleet.clock.now()
        if self._provider:
            proxy.dispatch(proxy.dispatcher.bounce(request, now, for_good=reason == "replica_rejected"))
        else:
            resumes = self._exchange.phase is Phase.RESUMING
            proxy.dispatch(proxy.dispatcher.retry(request, now, self._call.pinned, resumes=resumes))

    def _blame(self, trigger: Trigger, reason: str) -> None:
        self._exchange.advance(trigger)  # first, since the fleet may answer by abandoning the replica's requests
        fleet, call, meter = self._exchange.proxy.fleet, self._call, self._meter
        if self._excused(reason):
            return
        if reason in DOUBTFUL or (reason in DROPPED and not (meter and meter.open)):
            if fleet.doubt(self._replica, call.request.model, overloaded=reason == "replica_overloaded"):
                call.doubted += ((self._replica, meter.fault.status if meter and meter.fault else self._status),)
        elif reason in BLAME:
            fleet.failed(self._replica, BLAME[reason])

    def _excused(self, reason: str) -> bool:
        """A server, or a proxy before it, may hang up on a gateway that has long been neither reading nor writing."""
        return reason in (*DROPPED, "connect_failed") and self._exchange.proxy.fleet.clock.waking

    def _end_stream(self) -> None:
        meter = self._meter
        assert meter
        if meter.fault is None:
            self._succeed(meter.usage or Usage(0, meter.outputs), meter.id)
        elif _clients_fault(meter.fault.status) and not meter.outputs:
            end(self._exchange, "invalid", "replica_rejected")
        else:
            end(self._exchange, "failed", _reason_for(meter.fault.status))

    def _end_whole(self, rejected: bool = False) -> None:
        exchange, status, body = self._exchange, self._status, bytes(self._whole)
        if exchange.phase in HEAD_SENT:
            self._client.finish()
        else:
            if status in (429, 503) and b"retry-after:" not in self._headers:
                self._headers += answers.retry_after(jittered(1.0))
            elif (rejected or status == 501) and b"x-should-retry:" not in self._headers:
                self._headers += answers.NO_RETRY
            shown = body if self._call.shown_ids is None else replace_ids(body, self._shown_id)
            self._client.respond(
                status, self._headers + self._own_headers(), rename_whole(shown, self._asked) if self._asked else shown
            )
        if status < 300:
            try:
                reading = exchange.route.dialect.read_whole(body)
            except UNREADABLE:  # such as a transcription as plain text
                reading = Reading()
            if self._call.background and reading.id and status_of(body) in UNFINISHED:
                self._leave_running(reading.id)
                return
            guess = len(body) // BYTES_PER_TOKEN if self._call.request.generates else 0
            self._succeed(reading.usage or Usage(0, guess), reading.id)
        elif status == 429:
            end(exchange, "refused", "replica_overloaded")
        elif rejected or _clients_fault(status):
            if not exchange.adapter and status == 404 and b"model" in body:
                self._blame(Trigger.FAIL, "model_gone")
            end(exchange, "invalid", "replica_rejected")
        else:
            end(exchange, "failed", _reason_for(status))

    def _succeed(self, usage: Usage, response_id: str | None) -> None:
        if not self._call.request.weightless:
            self._exchange.proxy.fleet.succeeded(self._replica)
            self._remember(response_id)
            for replica, _ in self._call.doubted:
                self._exchange.proxy.fleet.outdone(replica, self._replica)
        end(self._exchange, "ok", usage=usage)

    def _leave_running(self, response_id: str) -> None:
        self._call.running = response_id
        self._remember(response_id)
        self._release_body()
        self._exchange.detach()
        self.hang_up()

    def _remember(self, response_id: str | None) -> None:
        if self._call.stores and response_id and self._call.shown_ids is None:
            self._exchange.proxy.stored.store(response_id, self._holder())

    def _shown_id(self, response_id: str) -> str:
        used = self._call.shown_ids or {}
        return used.get(response_id) or sealed_id(self._exchange.tenant, response_id, self._holder())

    def _holder(self) -> Holder:
        return Holder(self._replica, self._call.request.session or self._call.session, self._call.asked)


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
