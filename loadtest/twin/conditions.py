"""The circumstances of a simulated run, beyond its workload, fleet and settings."""

from dataclasses import dataclass

from loadtest.workload.model import Workload


@dataclass(frozen=True, kw_only=True)
class Conditions:
    model: str | None = None  # the name that requests ask for; None takes the first profile's
    gateways: int = 1  # each request goes to one at random
    message_delay: float | None = 0.002  # from one gateway to another; None if they share nothing
    scrape_s: float | None = 0.25  # None if the replicas have no metrics
    max_tokens: int = 4096  # the cap that every request carries, whatever its true length
    chunk_tokens: int = 1  # in each event of a stream after the first
    size_noise: float = 0.03  # spread of a prompt's bytes per token
    speed_noise: float = 0.0  # spread of a replica's speed from run to run
    named_sessions: bool = False  # agents name them, as Claude Code does; else the gateway goes by prefixes
    bypass: Workload | None = None  # sent straight to the replicas in turn, and left out of the records
    # Whether the gateways follow engines and sessions, which doubles the work. None: only if their policy needs it.
    predicted: bool | None = None
    sample_s: float | None = None
    # The run stops once more than this share of all requests, and of all their tokens, has missed.
    give_up: float | None = None
    give_up_tokens: float | None = None
