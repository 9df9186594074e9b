"""Counters and histograms as plain numbers. Only the event loop touches them, so they need no locks."""

from bisect import bisect_left
from collections import Counter

from gateway.core.record import Record
from gateway.core.request import Request

# fmt: off
WAIT_BUCKETS = (
    0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.75,
    1.0, 1.5, 2.0, 2.5, 3.0, 4.0, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 60.0, 120.0,
)
TOKEN_BUCKETS = (
    0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.025, 0.03, 0.04, 0.05, 0.06, 0.075, 0.08,
    0.1, 0.15, 0.2, 0.25, 0.3, 0.5, 1.0, 2.5,
)
RESPONSE_BUCKETS = (
    0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 5.0, 7.5, 10.0, 15.0, 20.0, 30.0, 45.0,
    60.0, 90.0, 120.0, 180.0, 300.0, 600.0, 1800.0,
)
RATIO_BUCKETS = (0.25, 0.5, 0.67, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 4.0)
# fmt: on


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


class Histograms:
    """All that is measured for one model, replica and policy, so that a request costs one look-up."""

    def __init__(self) -> None:
        self.queue = Histogram(WAIT_BUCKETS)
        self.ttft = Histogram(WAIT_BUCKETS)
        self.tpot = Histogram(TOKEN_BUCKETS)
        self.e2e = Histogram(RESPONSE_BUCKETS)
        self.max_gap = Histogram(WAIT_BUCKETS)
        self.predicted_ttft = Histogram(WAIT_BUCKETS)
        self.prediction_ratio = Histogram(RATIO_BUCKETS)
        self.input_tokens = 0
        self.output_tokens = 0
        self.cached_tokens = 0

    def observe(self, record: Record, request: Request) -> None:
        self.queue.observe((record.queue_ms or 0.0) / 1000)
        if record.ttft_ms is not None:
            self.ttft.observe(record.ttft_ms / 1000)
            if request.placement.predicted_ttft:
                self.predicted_ttft.observe(request.placement.predicted_ttft)
                self.prediction_ratio.observe(record.ttft_ms / 1000 / request.placement.predicted_ttft)
        if record.outcome == "ok":
            self._observe_whole(record, request)

    def _observe_whole(self, record: Record, request: Request) -> None:
        if record.e2e_ms is not None:
            self.e2e.observe(record.e2e_ms / 1000)
        if (tpot_ms := record.tpot_ms) is not None:
            self.tpot.observe(tpot_ms / 1000)
        if record.max_gap_ms is not None:
            self.max_gap.observe(record.max_gap_ms / 1000)
        if request.weightless:
            return
        input_tokens, cached = record.input_tokens or 0, record.cached_tokens
        if cached is None:  # vLLM reports it only with --enable-prompt-tokens-details
            new_share = request.placement.new_tokens / request.prompt_tokens if request.prompt_tokens else 1
            cached = round(input_tokens * (1 - new_share))
        self.input_tokens += input_tokens
        self.output_tokens += record.output_tokens or 0
        self.cached_tokens += cached if cached > 0 else 0


class Metrics:
    """Every key is a tuple of label values, in which "" stands for none."""

    def __init__(self) -> None:
        self.series: dict[tuple[str, str, str], Histograms] = {}  # model, replica, policy
        self.outcomes: Counter[tuple[str, str]] = Counter()  # outcome, reason
        self.verdicts: Counter[tuple[str, str, str, str]] = Counter()  # model, class, tenant, verdict
        self.pool_verdicts: Counter[tuple[str, str, str]] = Counter()  # model, pool, verdict
        self.overflows: Counter[tuple[str, str, str]] = Counter()  # model, home pool, pool
        self.retries: Counter[tuple[str, str]] = Counter()  # replica, reason
        self.tenant_tokens: Counter[tuple[str, str, str]] = Counter()  # tenant, model, kind
        self.tenant_cached: Counter[tuple[str, str]] = Counter()  # tenant, model

    def reasons(self, outcome: str) -> dict[str, int]:
        return {reason or "other": count for (ended, reason), count in self.outcomes.items() if ended == outcome}

    def offered(self) -> int:
        return self.verdicts.total()

    def good(self) -> int:
        return sum(count for (*_, verdict), count in self.verdicts.items() if verdict == "good")

    def forget(self, replica: str) -> None:
        self.series = {labels: series for labels, series in self.series.items() if labels[1] != replica}
        self.retries = Counter({labels: count for labels, count in self.retries.items() if labels[0] != replica})
