"""What a study found: the contents of summary.json. A field is only ever added, and with a default."""

from typing import Literal

from msgspec import UNSET, Struct, UnsetType, field

from gateway.diagnosis.causes import Diagnosis
from loadtest.known_error import KnownError
from loadtest.studies.engines import EngineUse
from loadtest.studies.sessions import SessionCounts
from loadtest.studies.summary import Latency, Summary
from loadtest.studies.target import Tester

FORMAT_VERSION = 1

Verdict = Literal["winner", "no_winner", "too_light", "too_heavy", "one_run"]
LoadAxis = Literal["rate", "speed", "concurrency", "agents"]
COUNTED = ("concurrency", "agents")  # the axes whose loads are whole numbers
Measure = Literal["goodput_rps", "output_tokens_per_s"]


class Result(Summary, kw_only=True):
    """One or more runs of the same thing."""

    name: str = ""
    policy: str | None = None
    gpus: float | None = None
    goodputs: list[float] = field(default_factory=list)  # of each repeat
    engine: EngineUse = field(default_factory=EngineUse)
    tester: Tester | None = None
    policy_errors: int = 0  # times that an outside policy failed, over all repeats
    # Only agents have these.
    agents: int | None = None
    turns_per_min: float | None = None
    session_wait_ms: Latency | None = None  # of each turn, at the gateway
    longest_wait_ms: float | None = None
    waiting_share: float | None = None  # of the agents' time
    session_time_ms: Latency | None = None
    sessions: SessionCounts | None = None


class ComparedArm(Result, kw_only=True):
    goodput_per_gpu: float | None = None
    scaling_efficiency: float | None = None  # against the deployment with the fewest GPUs
    output_rates: list[float] = field(default_factory=list)  # tokens a second, of each repeat


class Difference(Struct, kw_only=True):
    """The leader's measure less another arm's, paired by repeat. One repeat gives no interval."""

    against: str
    mean: float
    low: float | None = None
    high: float | None = None
    base: float = 0.0  # the other arm's


class Comparison(Struct, kw_only=True):
    verdict: Verdict
    leader: str
    repeats: int
    per_gpu: bool = False
    measure: Measure = "goodput_rps"
    differences: list[Difference] = field(default_factory=list)  # the runner-up first


class Point(Result, kw_only=True):
    """The median repeat at one load."""

    load: float
    rate_rps: float
    passed: bool
    warmup_s: float = 0.0
    trace_requests: int | None = None  # in one play of it, if the workload is a trace
    # Each limited latency at the percentile; None if too few were served.
    held_ms: dict[str, float | None] = field(default_factory=dict)


class CapacityPlan(Struct, kw_only=True):
    """What follows from the point at capacity. Tokens are those of good requests."""

    tokens_per_s_per_gpu: float
    output_tokens_per_s_per_gpu: float
    demand_rps: float | None = None
    demand_agents: float | None = None
    replicas_needed: int | None = None  # with one spare
    gpu_hour_price: float | None = None
    cost_per_million_tokens: float | None = None
    cost_per_million_output_tokens: float | None = None
    api_price_per_million_tokens: float | None = None  # at this workload's mix of prompt and output
    break_even_tokens_per_day: float | None = None
    break_even_share: float | None = None  # of capacity; above 1, the API is always cheaper


class Sweep(Struct, kw_only=True):
    workload: str
    axis: LoadAxis
    criterion: str
    limit_found: bool = False
    capacity_load: float = 0.0  # on the axis; if no limit was found, the highest load that passed
    capacity_rps: float = 0.0
    failed_load: float | None = None
    knee_load: float | None = None
    peak_goodput_rps: float = 0.0
    plan: CapacityPlan | None = None
    points: list[Point] = field(default_factory=list)

    @property
    def at_capacity(self) -> Point | None:
        return next((point for point in self.points if point.load == self.capacity_load), None)


class Study(Result, kw_only=True):
    """The figures that it inherits always describe the rows of requests.jsonl."""

    format_version: int = FORMAT_VERSION
    kind: str = "bench"
    headline: str = ""
    simulated: bool = False
    estimated: KnownError | None = None
    interrupted: bool = False
    target: str = ""
    workload: str = ""
    slo: str = ""
    dropped: int = 0
    drawn: int = 0
    notes: list[str] = field(default_factory=list)
    failed_gates: list[str] = field(default_factory=list)
    diagnosis: Diagnosis | None = None

    winner: str | UnsetType | None = UNSET
    comparison: Comparison | UnsetType = UNSET
    arms: list[ComparedArm] = field(default_factory=list)

    capacity_rps: float | UnsetType = UNSET  # of the first workload
    capacity_agents: int | UnsetType = UNSET
    sweeps: list[Sweep] = field(default_factory=list)
