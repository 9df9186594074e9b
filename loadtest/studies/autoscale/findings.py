"""What an autoscaling study found: the contents of its summary.json. Reading one loads no numeric library."""

from typing import Literal

from msgspec import Struct

from loadtest.studies.results import Study

# scale: the scaler saves GPU-hours. steady: the load leaves nothing to save. fixed: no threshold helps.
Verdict = Literal["scale", "steady", "fixed"]


class Scaler(Struct, frozen=True):
    signal: str
    threshold: float  # per replica
    min_replicas: int
    max_replicas: int
    scale_down_window_s: int = 300


class Outcome(Struct, kw_only=True):
    name: str
    scaler: Scaler | None = None
    attainment: float
    gpu_hours: float


class Check(Struct, kw_only=True):
    """The recommendation over one stretch of the held-out part, in the full twin and in the rate-level model."""

    start_s: float
    duration_s: float
    twin: Outcome
    rate_model: Outcome


class Autoscaling(Study, kw_only=True):
    """`attainment` and `gpu_hours` are for the whole held-out part; the other figures of a run are for `check`."""

    verdict: Verdict
    target_attainment: float
    cold_start_s: float
    signal: str | None
    threshold: float | None
    min_replicas: int
    max_replicas: int
    scale_down_window_s: int | None
    gpu_hours: float
    basis: Literal["twin", "rate_model"]  # of `attainment`, `gpu_hours` and the fixed fleet
    held_out_start_s: float
    held_out_duration_s: float
    fixed_replicas: int  # the smallest fixed fleet that holds the target on the held-out part
    fixed_attainment: float
    fixed_gpu_hours: float
    alternatives: list[Outcome]  # by the rate-level model
    check: Check | None = None
    # Older summaries lack these.
    best_scaler: Outcome | None = None  # on the held-out part, even if it is not recommended
    sudden_share: float | None = None  # of the load, what comes in bursts that outrun the cold start
    query: str = ""  # the signal in PromQL
