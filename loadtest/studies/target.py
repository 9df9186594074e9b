"""A study asks a target to run a workload and gets records back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct

from gateway.core.record import Record
from gateway.core.settings import Settings
from loadtest.known_error import KnownError
from loadtest.live.progress import Watch
from loadtest.studies.engines import TimedScrape
from loadtest.workload.model import Workload


class Tester(Struct, kw_only=True):
    """How the load tester itself did."""

    lag_p50_ms: float = 0.0
    lag_p99_ms: float = 0.0
    lag_max_ms: float = 0.0
    cpu_share: float = 0.0
    bottleneck: bool = False
    short_outputs: int = 0
    missing_tokens: int = 0
    miscounted_prompts: int = 0
    bunched_starts: int = 0


@dataclass(frozen=True)
class Run:
    records: list[Record]  # in order of arrival
    window_s: float
    interrupted: bool = False
    readings: Sequence[TimedScrape] = ()
    tester: Tester | None = None
    notes: Sequence[str] = ()
    policy_errors: int = 0


class Target(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def model(self) -> str:
        """The name that requests ask for."""

    @property
    def replicas(self) -> int:
        """A URL counts as one, whatever is behind it."""

    @property
    def gpus(self) -> int:
        """As its profiles say, or else one for each replica."""

    @property
    def routed(self) -> bool:
        """Whether requests pass weir's dispatcher, so that a policy applies."""

    @property
    def live(self) -> bool:
        """Whether a run takes real time. A live target is still `simulated` if it is `weir sim`."""

    @property
    def simulated(self) -> bool: ...

    @property
    def estimated(self) -> KnownError | None:
        """For one that is simulated from a profile which no timings were fitted to."""

    @property
    def context_limit(self) -> int | None: ...

    def run(
        self, workload: Workload, settings: Settings, seed: int, label: str | None, watch: Watch | None = None
    ) -> Run:
        """Each run starts with a cold prefix cache and a new dispatcher. With a `label` it shows progress."""

    def with_host_cache(self, tokens: float) -> "tuple[Target, int] | None":
        """The same with room for this many tokens in its hosts, and the GiB of each. Only the twin can try that."""

    def manifest(self) -> dict[str, Any]:
        """The engines' versions and settings. Never a key."""
