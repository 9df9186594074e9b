"""What request logs show of a window of time: the contents of its summary.json. Moments are in Unix time."""

from msgspec import Struct, field

from loadtest.studies.results import Study
from loadtest.studies.summary import Latency


class Headcount(Struct, kw_only=True):
    requests: int = 0
    offered: int = 0
    good: int = 0
    refused: int = 0
    failed: int = 0
    tokens: int = 0  # of prompts and outputs

    @property
    def attainment(self) -> float | None:
        return self.good / self.offered if self.offered else None


class Spell(Headcount, kw_only=True):
    """The requests that arrived in it."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return max(self.end - self.start, 1.0)


class Party(Headcount, kw_only=True):
    """A tenant, a model or a replica."""

    name: str | None
    usual: Headcount
    worst: Headcount
    ttft_ms: Latency
    tpot_ms: Latency
    timeline: list[Spell] = field(default_factory=list)  # only of those that are charted


class Unserved(Struct, kw_only=True):
    tenant: str | None
    outcome: str
    reason: str
    requests: int


class Incident(Study, kw_only=True):
    start: float
    end: float
    worst: Spell | None = None  # when the diagnosed model fared worst, and its requests alone
    usual: Spell | None = None  # beside `worst`, to compare with; it may lie before the window
    falls: list[Spell] = field(default_factory=list)
    timeline: list[Spell] = field(default_factory=list)
    tenants: list[Party] = field(default_factory=list)
    models: list[Party] = field(default_factory=list)
    replicas: list[Party] = field(default_factory=list)
    unserved: list[Unserved] = field(default_factory=list)
    replay: str = ""  # a command
    replay_note: str = ""

    def added_rate(self, party: Party) -> float:
        """Tokens a second at the worst, above what is usual."""
        worst, usual = self.worst, self.usual
        return party.worst.tokens / worst.seconds - party.usual.tokens / usual.seconds if worst and usual else 0.0
