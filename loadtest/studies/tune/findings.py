"""What a tuning study found: the contents of its summary.json."""

from typing import Literal

from msgspec import Struct, field

from loadtest.studies.results import Point, Study, Sweep


class Tuned(Struct, kw_only=True):
    """One deployment, at its capacity."""

    name: str
    capacity_rps: float
    capacity_load: float  # the same for an open loop; else clients or agents
    limit_found: bool
    replicas: int
    tensor_parallel_size: int
    gpus: int
    policy: str
    vllm_args: list[str]
    attainment: float | None = None
    token_attainment: float | None = None
    refused_share: float | None = None
    cost_per_million_tokens: float | None = None


class SideBySide(Struct, kw_only=True):
    """The twin and the engines on the same stretch. `beside` is the twin at each load that was measured."""

    predicted: Sweep
    measured: Sweep
    beside: list[Point]


class Confirmation(Struct, kw_only=True):
    duration_s: float  # of each load
    simulated: bool = False  # the engines were stand-ins
    verdict: Literal["confirmed", "refuted", "unclear"] = "unclear"
    baseline: SideBySide | None = None
    best: SideBySide | None = None  # None too if it is the baseline


class Tuning(Study, kw_only=True):
    """The figures of a run are the best deployment's at its capacity."""

    # tuned: it beats the baseline. defaults: nothing did, and `best` is the baseline. none: nothing meets the SLO.
    verdict: Literal["tuned", "defaults", "none"]
    basis: Literal["unseen", "searched"]  # the half that the figures are from; the searched one after Ctrl-C
    model: str
    baseline: Tuned
    best: Tuned
    runners_up: list[Tuned] = field(default_factory=list)
    limited_by: str = ""
    command: str = ""  # for one replica of the best
    demand: float | None = None
    candidates: int = 0
    runs: int = 0
    confirmation: Confirmation | None = None

    @property
    def refuted(self) -> bool:
        return self.confirmation is not None and self.confirmation.verdict == "refuted"

    @property
    def falls_short(self) -> bool:
        return self.verdict == "none" or self.best.capacity_load < (self.demand or 0) or self.refuted
