"""The life of one request: admitted, queued, attempted until it is answered, and ended in exactly one place."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from gateway.access.access import ANYONE
from gateway.core.record import Outcome
from gateway.core.request import Refusal, Request, Usage
from gateway.fleet.fleet import Failure
from gateway.proxy import answers, headers
from gateway.proxy.attempt import Attempt
from gateway.proxy.call import Call, UnknownModel, prepare
from gateway.proxy.limits import Rejected
from gateway.proxy.meter import Meter
from gateway.proxy.records import make_record
from gateway.proxy.request import HttpRequest
from gateway.proxy.routes import Route
from gateway.proxy.stored import Holder
from gateway.proxy.upstream import request_head

if TYPE_CHECKING:
    from gateway.proxy.client import Client
    from gateway.proxy.server import Proxy

NOT_READY = Refusal("no_replica", "No replica that has been reached serves this model.")
# What each failure says of the replica. Those that are missing, such as an idle socket it closed, say nothing.
BLAME: dict[str, Failure] = {
    "connect_failed": "connect",
    "connection_lost": "reset",
    "stream_cut": "reset",
    "bad_response": "error",
    "replica_error": "error",
    "replica_overloaded": "overload",
    "stream_stalled": "stall",
    "model_gone": "model",
}


class Exchange:
    call: Call  # once it is `prepared`

    def __init__(self, proxy: Proxy, client: Client, request: HttpRequest, route: Route) -> None:
        self.proxy, self.client, self.request, self.route = proxy, client, request, route
        self.arrived = monotonic()
        self.tenant = request.tenant or ANYONE
        self.id = headers.request_id(request.header.get(b"x-request-id"))
        self.prepared = self.ended = False
        self.job: Request | None = None  # once the dispatcher has it
        self.committed = False  # the client has output, so the request cannot start over
        self.status: int | None = None
        self.meter: Meter | None = None
        self.attempt: Attempt | None = None
        tracer, header = proxy.telemetry.tracer, request.header.get
        self.trace = tracer.begin(header(b"traceparent"), header(b"tracestate"), self.arrived) if tracer else None

    def begin(self, *, may_wait: bool = True) -> None:
        proxy = self.proxy
        if self.ended:
            return
        try:
            if self.request.refusal:
                raise Rejected.of(self.request.refusal)
            call = prepare(proxy, self.request, self.route, self.tenant, self.arrived)
        except UnknownModel as unknown:
            if may_wait:  # an adapter may have been loaded a moment ago
                proxy.fleet.missed().add_done_callback(lambda _: self.begin(may_wait=False))
            else:
                self.refuse(unknown.refusal if proxy.fleet.complete else NOT_READY)
        except Rejected as rejected:
            self.refuse(rejected.refusal)
        else:
            self._admit(call)

    def _admit(self, call: Call) -> None:
        proxy, job, now = self.proxy, call.job, monotonic()
        self.call, self.prepared = call, True
        if refusal := proxy.access.admit(self.tenant, job.model, job.prompt_tokens, now):
            self.refuse(refusal)
            return
        self.job, proxy.exchanges[job] = job, self
        self.request.body = bytearray()  # the call has it now
        proxy.dispatch(proxy.dispatcher.arrive(job, now, call.pinned))

    def decided(self) -> None:
        """The dispatcher has placed or refused it."""
        proxy, request, call, job = self.proxy, self.request, self.call, self.call.job
        if job.placement.replica is None:
            assert job.placement.refusal
            (self.fail if job.placement.attempts else self.refuse)(job.placement.refusal)
            return
        lines = headers.to_replica(request.headers, traced=self.trace is not None)
        if self.trace:
            lines += self.trace.attempt(job)
        if not call.names_itself or b"x-request-id" in request.header:
            lines += headers.own(self.id)
        backend = proxy.fleet.backend(job.placement.replica)
        # A retry gets a new connection: if one idle socket had been closed, the next may have been too.
        self.attempt = Attempt(self, proxy.pool.take(backend, fresh=job.placement.attempts > 1))
        head = request_head(backend, request.method, request.target, lines, len(call.body))
        self.attempt.upstream.send(self.attempt, [head, call.body], proxy.limits.connect_timeout)

    def start_meter(self) -> Meter:
        call = self.call
        if self.meter:
            self.meter.restart()
        else:
            self.meter = Meter(self.route.dialect, call.job, hide_usage=call.hide_usage, transcript=call.transcript)
        return self.meter

    def first_output(self) -> None:
        job = self.call.job
        self.commit()
        self._remember(self.meter.id if self.meter else None)
        if job.progress.events:
            self.proxy.dispatch(self.proxy.dispatcher.first_token(job, job.progress.last_event))

    def commit(self) -> None:
        self.committed = True
        if not self.call.transcript:
            self.call.body = b""
            self.request.release()

    def own_headers(self, status: int) -> bytes:
        self.status = status
        return headers.own(self.id, self.job)

    def blame(self, reason: str) -> None:
        attempt, replica = self.attempt, self.call.job.placement.replica
        if attempt and replica and not attempt.condemned:
            attempt.condemned = True  # first, since the fleet may answer by abandoning the replica's requests
            if reason in BLAME:
                self.proxy.fleet.failed(replica, BLAME[reason])

    def retry(self, reason: str) -> bool:
        """The attempt has failed. Whether another follows; if not, the caller must tell the client."""
        call, meter = self.call, self.meter
        self.blame(reason)
        if call.job.placement.attempts >= self.proxy.limits.max_attempts:
            return False
        if self.committed:
            rest = call.transcript.continuation() if call.transcript and meter and not meter.finished else None
            if rest is None:
                return False
            call.body = rest
        self._move(reason)
        return True

    def look_elsewhere(self) -> bool:
        """The replica does not hold the stored response. Whether another may."""
        if not self.call.other_places:
            return False
        self.call.pinned = self.call.other_places.pop()
        self._move("response_not_found")
        return True

    def _move(self, reason: str) -> None:
        self._hang_up()
        self.proxy.telemetry.retried(self.call.job, reason, self.trace)
        self.call.job.progress.events = 0
        self.proxy.dispatch(self.proxy.dispatcher.retry(self.call.job, monotonic(), self.call.pinned))

    def abandon(self, reason: str) -> None:
        """The fleet has given up on its replica."""
        if self.attempt and not self.attempt.condemned:
            self.attempt.on_broken(reason)

    def cancel(self, reason: str) -> None:
        """The client has gone. Many do so on the last event, before the response has formally ended."""
        if self.attempt and self.attempt.said_all:
            self.attempt.conclude()
        else:
            self.end("cancelled", reason)

    def refuse(self, refusal: Refusal) -> None:
        self._tell(refusal)
        self.end("refused" if refusal.status in (429, 503) else "invalid", refusal.reason)

    def fail(self, refusal: Refusal) -> None:
        self._tell(refusal)
        self.end("failed", refusal.reason)

    def _tell(self, refusal: Refusal) -> None:
        client, dialect = self.client, self.route.dialect
        if not client.started:
            answers.refuse(client, dialect, refusal, self.own_headers(refusal.status))
        elif meter := self.meter:
            position = meter.position + meter.outputs
            client.write(dialect.error_event(refusal.status, refusal.reason, refusal.message, position))
            client.finish()
        else:
            client.transport.abort()  # half a JSON document can only be marked by never ending it

    def succeed(self, usage: Usage, response_id: str | None) -> None:
        """The client has the whole response. A `usage` without input tokens is a guess."""
        job = self.call.job
        if job.placement.replica and not job.weightless:
            self.proxy.fleet.succeeded(job.placement.replica)
            self._remember(response_id)
        self.end("ok", usage=usage)

    def end(self, outcome: Outcome, reason: str | None = None, usage: Usage | None = None) -> None:
        """Every request ends here, once."""
        if self.ended:
            return
        self.ended = True
        self._hang_up()
        proxy, job, now = self.proxy, self.job, monotonic()
        decided = proxy.dispatcher.end(job, now, usage) if job else []
        record = make_record(self, outcome, reason, usage, now)
        if job:
            del proxy.exchanges[job]
            ran = job.placement.attempts and not job.weightless and (outcome in ("ok", "cancelled") or self.committed)
            used = (record.input_tokens or 0) + (record.output_tokens or 0) if ran else 0
            proxy.access.settle(self.tenant, job.prompt_tokens, used, now)
        if not self.route.weightless:
            proxy.telemetry.finish(record, job, self.trace)
        if decided:
            proxy.dispatch(decided)

    def _hang_up(self) -> None:
        if self.attempt:
            self.attempt.upstream.drop(self.attempt)
            self.attempt = None

    def _remember(self, response_id: str | None) -> None:
        replica = self.call.job.placement.replica
        if self.call.stores and response_id and replica:
            self.proxy.stored.store(response_id, Holder(replica, self.tenant.name))
