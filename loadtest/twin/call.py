"""One request in the twin, as its client sees it."""

from dataclasses import dataclass

from gateway.core.dispatcher import Dispatcher
from gateway.core.job import Job
from gateway.core.record import Outcome, Record
from loadtest.twin.sequence import Sequence
from loadtest.workload.model import Arrival


@dataclass(slots=True, eq=False)
class SimCall:
    """Joins the dispatcher's view of a request (`job`) to the engine's (`sequence`); neither sees the other."""

    index: int
    request: Arrival
    job: Job
    sequence: Sequence
    dispatcher: Dispatcher | None  # None if it bypasses the gateway
    first: float | None = None
    max_gap: float = 0.0
    unsent: int = 0  # tokens waiting for their chunk to fill

    def record(self, now: float, outcome: Outcome, reason: str | None = None, status: int | None = 200) -> Record:
        """A row that is not ok keeps the lengths that were asked for."""
        request, job = self.request, self.job
        total_ms = _ms(now - job.arrived)
        record = Record(
            arrival_s=job.arrived,
            input_tokens=request.input_tokens,
            output_tokens=request.output_tokens,
            hash_ids=list(request.hash_ids) or None,
            block_tokens=request.block_tokens,
            stream=request.stream,
            queue_ms=_ms(job.queued),
            total_ms=total_ms,
            outcome=outcome,
            reason=reason,
            status=status,
            attempts=job.attempts,
            replica=job.replica.name if job.replica else None,
            policy=job.policy,
            model=job.model,
            tenant=request.tenant,
            service_class=request.service_class,
            simulated=True,
        )
        if outcome == "ok":
            record.cached_tokens, record.e2e_ms = self.sequence.cached, total_ms
        if self.first is not None:
            record.ttft_ms = _ms(self.first - job.arrived)
            record.max_gap_ms = _ms(self.max_gap) if job.events > 1 else None
        return record


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 3)
