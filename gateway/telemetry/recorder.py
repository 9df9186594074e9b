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
from gateway.core.job import Job
from gateway.core.record import Record
from gateway.experiment.runner import Experiments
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
        self.log: RequestLog | None = None
        self._otel = start_otel()
        self.tracer = self._otel.tracer if self._otel else None

    def set_request_log(self, path: Path | None) -> None:
        old = self.log
        if path != (old.path if old else None):
            self.log = RequestLog(path) if path else None
            if old:
                old.close()

    def finish(self, record: Record, job: Job | None = None, trace: RequestTrace | None = None) -> None:
        model = self._served_model(record, job)
        verdict = self._judge(record, job)
        self._count(record, job, model, verdict)
        if verdict:
            self.trend.add(record, verdict)
        # No arm had a say in a request without a job, such as one over its tenant's rate limit.
        self.experiments.tally(record, offered=bool(verdict and job), good=verdict == "good")
        if self.log:
            self.log.write(record)
        if self._otel:
            self._otel.finish(record, job, model, trace)

    def retried(self, job: Job, reason: str, trace: RequestTrace | None = None) -> None:
        if job.replica and job.replica.name in self.dispatcher.replicas:
            self.metrics.retries[job.replica.name, reason] += 1
        if trace:
            trace.end_attempt(job, reason)

    def forget(self, replica: str) -> None:
        self.metrics.forget(replica)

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

    def _served_model(self, record: Record, job: Job | None) -> str:
        """The model's name if a replica lists it. Any other name is the client's invention and labels nothing."""
        model = record.model or ""
        if job and job.replica and model in job.replica.models:
            return model
        return model if any(model in replica.models for replica in self.dispatcher.replicas.values()) else ""

    def _judge(self, record: Record, job: Job | None) -> str | None:
        """Either "good" or why not; None if the request does not count as offered."""
        slo = job.slo if job else self.dispatcher.settings.slo_for(record.model, record.service_class)
        return (slo.miss(record) or "good") if slo.counts(record) else None

    def _count(self, record: Record, job: Job | None, model: str, verdict: str | None) -> None:
        metrics, tenant = self.metrics, record.tenant or ""
        metrics.outcomes[record.outcome, record.reason or ""] += 1
        if verdict:
            service_class = record.service_class or ""
            known = service_class in self.dispatcher.settings.classes
            metrics.verdicts[model, service_class if known else "", tenant, verdict] += 1
        if not job or not job.replica:
            return
        if tenant and not job.weightless and record.outcome != "invalid":
            metrics.tenant_tokens[tenant, "input"] += record.input_tokens or 0
            metrics.tenant_tokens[tenant, "output"] += record.output_tokens or 0
        if job.replica.name in self.dispatcher.replicas:  # a straggler must not bring a departed replica back
            labels = model, job.replica.name, job.policy or ""
            series = metrics.series.get(labels) or metrics.series.setdefault(labels, Histograms())
            series.observe(record, job)

    async def _sample(self) -> None:
        while True:
            opened = time.monotonic()
            await asyncio.sleep(STEP)
            inflight = sum(len(replica.jobs) for replica in self.dispatcher.replicas.values())
            self.trend.close_step(time.time(), time.monotonic() - opened, len(self.dispatcher.queue), inflight)
