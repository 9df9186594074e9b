"""The six workloads and fleets on which policies are judged."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from gateway.core.slo import Slo
from loadtest.workload.model import Workload
from loadtest.workload.spec import WorkloadSpec

Half = Literal["tune", "report"]
POISSON_REQUESTS = 3000


@dataclass(frozen=True)
class Case:
    name: str
    trace: str | None  # None is Poisson arrivals of 1024x256
    fleet: tuple[str, ...]
    slo: Slo
    start: float  # a load to begin a search at: a trace's speed-up, or requests a second
    shares_prefixes: bool = False

    def slo_at(self, target: float) -> Slo:
        """No replica meets a fixed 5 s on Mooncake's longest prompts, which are more than 1% of them."""
        return _GROWING if self.slo == _LONG and target >= 0.99 else self.slo

    def workload(self, traces: Path, half: Half, load: float, seed: int) -> Workload:
        if self.trace:
            return _half(traces / self.trace, half).faster(load)
        spec = WorkloadSpec(name="1024x256", rate=1.0, duration_s=POISSON_REQUESTS)
        return spec.build(seed + (1000 if half == "tune" else 0)).faster(load)


@cache
def _half(trace: Path, half: Half) -> Workload:
    rows = WorkloadSpec(trace=trace).build().requests
    rows = rows[: len(rows) // 2] if half == "tune" else rows[len(rows) // 2 :]
    rows = [replace(row, arrival_s=row.arrival_s - rows[0].arrival_s) for row in rows]
    return Workload(rows, rows[-1].arrival_s)


_FOUR = ("llama-8b-h100:4",)
_CHAT, _LONG = Slo(ttft=1.0, tpot=0.05), Slo(ttft=5.0, tpot=0.05)
_GROWING = Slo.parse("ttft=5s+60ms/1k,tpot=50ms")

CASES = {
    "azure-conv": Case("Azure conv", "azure_2023_conv.csv", _FOUR, _CHAT, 10.0),
    "azure-code": Case("Azure code", "azure_2023_code.csv", _FOUR, _CHAT, 3.0),
    "mooncake-conv": Case("Mooncake conv", "mooncake_conversation.jsonl.gz", _FOUR, _LONG, 1.0, True),
    "mooncake-synthetic": Case("Mooncake synthetic", "mooncake_synthetic.jsonl.gz", _FOUR, _LONG, 1.0, True),
    "mixed": Case("Mixed", "azure_2023_conv.csv", ("llama-8b-h100:2", "llama-8b-h100:2@1.7"), _CHAT, 14.0),
    "poisson": Case("Poisson", None, ("qwen-27b-h100-slow-host:2",), Slo(ttft=1.0, tpot=0.05, e2e=15.0), 6.0),
}
