"""How well the load tester did its own job, and so how far its figures can be trusted."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gateway.core.record import Record
from loadtest.live.call import LiveCall
from loadtest.live.conversations import MISCOUNT_TOKENS
from loadtest.percentile import percentile
from loadtest.workload.model import Arrival

MOST_LAG_MS = 50.0
MOST_CPU_SHARE = 0.9
MOST_OPENING = 0.1  # of an answer's later tokens may come with its first; TPOT is too low by as much
MOST_BUNCHED = 0.05  # of the answers


@dataclass
class Measured:
    """What one process saw."""

    records: list[tuple[int, Record]] = field(default_factory=list)  # with the request's index
    tick_lags_ms: list[float] = field(default_factory=list)
    cpu_share: float = 0.0
    faults: Counter[str] = field(default_factory=Counter)
    problems: dict[str, str] = field(default_factory=dict)  # the first of each outcome

    def add(self, index: int, request: Arrival, call: LiveCall) -> None:
        record = call.record
        self.records.append((index, record))
        if record.outcome != "ok":
            self.problems.setdefault(record.outcome, call.problem or str(record.reason))
            return
        missing = request.output_tokens * record.choices - (record.output_tokens or 0)
        if call.payload.forced and missing > 0:
            self.faults.update(short_outputs=1, missing_tokens=missing)
        if call.opening_tokens - record.choices > max(MOST_OPENING * (record.output_tokens or 0), 2):
            self.faults.update(bunched_starts=1)
        allowed = max(MISCOUNT_TOKENS, request.input_tokens // 100) if request.session else 0  # it repeats real answers
        if request.body is None and abs((record.input_tokens or 0) - request.input_tokens) > allowed:
            self.faults.update(miscounted_prompts=1)


@dataclass(frozen=True)
class TesterHealth:
    lag_p50_ms: float = 0.0
    lag_p99_ms: float = 0.0
    lag_max_ms: float = 0.0
    cpu_share: float = 0.0  # of one core, for the busiest process
    bottleneck: bool = False
    short_outputs: int = 0
    missing_tokens: int = 0
    miscounted_prompts: int = 0
    bunched_starts: int = 0  # none unless it is more than a few
    problems: tuple[str, ...] = ()

    def warnings(self) -> list[str]:
        warnings = []
        if self.bottleneck:
            warnings.append(
                f"The load tester was the bottleneck (p99 send lag {self.lag_p99_ms:,.0f} ms, {self.cpu_share:.0%} of "
                "a core), so the figures do not show the server. Use more --processes, or a machine with idle cores."
            )
        if self.short_outputs:
            warnings.append(
                f"{self.short_outputs:,} answers fell short of their length, by {self.missing_tokens:,} tokens in all, "
                "so the load was lighter than asked. Does the server honour ignore_eos?"
            )
        if self.miscounted_prompts:
            warnings.append(f"The server counted {self.miscounted_prompts:,} prompts at other lengths than asked.")
        if self.bunched_starts:
            warnings.append(
                f"{self.bunched_starts:,} answers began with many tokens at once, so their TPOT reads too low and "
                "TTFT too high. Does the server or a proxy buffer the stream? An e2e limit is not misled."
            )
        return [*warnings, *self.problems]


def assess(parts: Sequence[Measured]) -> TesterHealth:
    records = [record for part in parts for _, record in part.records]
    lags = sorted(record.lag_ms or 0.0 for record in records) or [0.0]
    lag_p99 = percentile(lags, 99)
    cpu_share = max(part.cpu_share for part in parts)
    # A closed loop is never late to send, but a starved one is late to read, and so are its ticks.
    read_lag = max(percentile(sorted(part.tick_lags_ms) or [0.0], 75) for part in parts)
    out_of_sockets = any(record.reason == "out_of_sockets" for record in records)
    faults = sum((part.faults for part in parts), Counter[str]())
    outcomes = Counter[str](record.outcome for record in records)
    return TesterHealth(
        lag_p50_ms=round(percentile(lags, 50), 3),
        lag_p99_ms=round(lag_p99, 3),
        lag_max_ms=lags[-1],
        cpu_share=round(cpu_share, 3),
        bottleneck=max(lag_p99, read_lag) > MOST_LAG_MS or cpu_share > MOST_CPU_SHARE or out_of_sockets,
        short_outputs=faults["short_outputs"],
        missing_tokens=faults["missing_tokens"],
        miscounted_prompts=faults["miscounted_prompts"],
        bunched_starts=faults["bunched_starts"] * (faults["bunched_starts"] > MOST_BUNCHED * outcomes["ok"]),
        problems=_problems(parts, outcomes),
    )


def _problems(parts: Sequence[Measured], outcomes: Counter[str]) -> tuple[str, ...]:
    first = {outcome: problem for part in reversed(parts) for outcome, problem in part.problems.items()}
    wording = {"failed": "failed", "invalid": "were rejected as invalid, and count neither way"}
    return tuple(
        f"{outcomes[outcome]:,} requests {what}. The first: {first[outcome]}"
        for outcome, what in wording.items()
        if outcome in first
    )
