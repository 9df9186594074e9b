"""One attempt at a request in the twin, as its client sees it."""

from dataclasses import dataclass

from gateway.core.dispatcher import Dispatcher
from gateway.core.record import Outcome, Record
from gateway.core.request import Request
from gateway.core.slo import Slo, recorded
from loadtest.twin.meter import Cell
from loadtest.twin.sequence import Sequence
from loadtest.workload.model import Arrival


class SloText:
    """Remembers the last by identity, since to hash one costs as much as the rest of a record."""

    def __init__(self) -> None:
        self._last: tuple[Slo | None, str | None] = None, None

    def of(self, slo: Slo) -> str | None:
        if (last := self._last)[0] is not slo:
            last = self._last = slo, recorded(slo)
        return last[1]


_SLO_TEXT = SloText()


@dataclass(slots=True, eq=False)
class SimCall:
    """Joins the dispatcher's view of a `request` to the engine's `sequence`; neither sees the other."""

    index: int
    arrival: Arrival
    request: Request
    cell: Cell  # the request's progress
    sequence: Sequence
    dispatcher: Dispatcher | None  # None if it bypasses the gateway
    began: float  # when its caller first sent it
    queued: float = 0.0  # at gateways, in the caller's earlier attempts
    first: float | None = None
    unsent: int = 0  # tokens waiting for their chunk to fill

    def record(self, now: float, outcome: Outcome, reason: str | None = None, status: int | None = 200) -> Record:
        """A row that is not ok keeps the lengths that were asked for."""
        arrival, request, placement = self.arrival, self.request, self.request.placement
        total_ms = _ms(now - self.began)
        record = Record(
            arrival_s=self.began,
            input_tokens=arrival.input_tokens,
            output_tokens=arrival.output_tokens,
            hash_ids=arrival.recorded_ids if arrival.hash_ids else None,
            session=arrival.session,
            block_tokens=arrival.block_tokens,
            stream=arrival.stream,
            queue_ms=_ms(queued) if (queued := self.queued + placement.queued) else 0.0,
            total_ms=total_ms,
            outcome=outcome,
            reason=reason,
            status=status,
            attempts=placement.attempts,
            client_attempts=request.retries + 1,
            replica=placement.replica,
            policy=placement.policy,
            model=request.model,
            tenant=arrival.tenant,
            service_class=arrival.service_class,
            simulated=True,
            slo=_SLO_TEXT.of(placement.slo),
        )
        if outcome == "ok":
            record.cached_tokens, record.e2e_ms = self.sequence.cached, total_ms
        if self.first is not None:
            record.ttft_ms = _ms(self.first - self.began)
            record.max_gap_ms = _ms(self.cell.max_gap) if self.cell.events > 1 else None
        return record


def _ms(seconds: float) -> float:
    return round(seconds * 1e6) / 1000
