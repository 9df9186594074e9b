"""Where every request ends: its record becomes metrics, a row of the log, spans and an experiment's tally."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from gateway.background import Background
from gateway.core.dispatcher import Dispatcher
from gateway.core.record import Record
from gateway.core.request import Request
from gateway.core.slo import NO_LIMITS, recorded
from gateway.experiment.runner import Experiments
from gateway.telemetry.casebook import Casebook
from gateway.telemetry.metrics import Histograms, Metrics
from gateway.telemetry.otel_switch import start_otel
from gateway.telemetry.request_log import RequestLog
from gateway.telemetry.trend import STEP, Trend

if TYPE_CHECKING:
    from gateway.telemetry.tracing import RequestTrace

FLUSH_TIMEOUT = 2.0


class Telemetry:
    def __init__(self, dispatcher: Dispatcher, experiments: Experiments, background: Background) -> None:
        self.started = time.monotonic()
        self.dispatcher, self.experiments, self.background = dispatcher, experiments, background
        self.metrics = Metrics()
        self.trend = Trend()
        self.casebook = Casebook()
        self.log: RequestLog | None = None
        self._slo, self._slo_text = NO_LIMITS, recorded(NO_LIMITS)
        self._otel = start_otel()
        self.tracer = self._otel.tracer if self._otel else None

    def set_request_log(self, path: Path | None) -> None:
        old = self.log
        if path != (old.path if old else None):
            self.log = RequestLog(path) if path else None
            if old:
                old.close()

    def finish(self, record: Record, request: Request | None = None, trace: RequestTrace | None = None) -> None:
        model = self._served_model(record, request)
        verdict = self._judge(record, request)
        self._count(record, request, model, verdict)
        named = record.service_class
        own_slo = named if named and self.dispatcher.settings.class_of(named).slo is not None else ""
        self.trend.add(record, verdict, model, own_slo)
        self.casebook.add(record)
        # No arm had a say in a request that no dispatcher saw, such as one over its tenant's rate limit.
        self.experiments.tally(record, offered=bool(verdict and request), good=verdict == "good", request=request)
        if self.log:
            self.log.write(record)
        if self._otel:
            self._otel.finish(record, request, model, trace)

    def retried(self, request: Request, reason: str, trace: RequestTrace | None = None) -> None:
        replica = request.placement.replica or ""
        if replica in self.dispatcher.replicas or replica in self.dispatcher.steering.providers.by_name:
            self.metrics.retries[replica, reason] += 1
        if trace:
            trace.end_attempt(request, reason)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.background.start("trend", self._sample)
        try:
            yield
        finally:
            if self.log:
                await asyncio.to_thread(self.log.close, FLUSH_TIMEOUT)
            if self._otel:
                await asyncio.to_thread(self._otel.close, FLUSH_TIMEOUT)

    def _served_model(self, record: Record, request: Request | None) -> str:
        """The model's name if a replica lists it. Any other name is the client's invention and labels nothing."""
        model = record.model or ""
        if (request and request.placement.replica) or model in self.dispatcher.settings.models:
            return model
        return model if any(model in replica.models for replica in self.dispatcher.replicas.values()) else ""

    def _judge(self, record: Record, request: Request | None) -> str | None:
        """Either "good" or why not; None if the request does not count as offered. Notes the SLO in the record."""
        settings = self.dispatcher.settings
        slo = request.placement.slo if request else settings.slo_for(record.model, record.service_class)
        if slo is not self._slo:  # even hashing one would cost every request
            self._slo, self._slo_text = slo, recorded(slo)
        record.slo = self._slo_text
        return (slo.miss(record) or "good") if slo.counts(record) else None

    def _count(self, record: Record, request: Request | None, model: str, verdict: str | None) -> None:
        metrics, tenant = self.metrics, record.tenant or ""
        metrics.outcomes[record.outcome, record.reason or ""] += 1
        if verdict:
            service_class = record.service_class or ""
            known = service_class in self.dispatcher.settings.classes
            metrics.verdicts[model, service_class if known else "", tenant, verdict] += 1
        if self.dispatcher.settings.pools and record.pool:
            if verdict:
                metrics.pool_verdicts[model, record.pool, verdict] += 1
            if record.home_pool:
                metrics.overflows[model, record.home_pool, record.pool] += 1
        if not request or not request.placement.replica:
            return
        if tenant and not request.weightless and record.outcome != "invalid":
            metrics.tenant_tokens[tenant, model, "input"] += record.input_tokens or 0
            metrics.tenant_tokens[tenant, model, "output"] += record.output_tokens or 0
            metrics.tenant_cached[tenant, model] += record.cached_tokens or 0
        if request.placement.replica in self.dispatcher.replicas:  # a straggler must not bring a departed replica back
            labels = model, request.placement.replica, request.placement.policy or ""
            series = metrics.series.get(labels) or metrics.series.setdefault(labels, Histograms())
            series.observe(record, request)

    async def _sample(self) -> None:
        while True:
            opened = time.monotonic()
            await asyncio.sleep(STEP)
            inflight = sum(len(replica.requests) for replica in self.dispatcher.replicas.values())
            self.trend.close_step(time.time(), time.monotonic() - opened, self.dispatcher.queued, inflight)
