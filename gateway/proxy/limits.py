"""What the data path accepts from clients and puts up with from replicas. Sizes are bytes, times seconds."""

from dataclasses import dataclass

from gateway.core.request import Refusal


@dataclass(frozen=True, slots=True)
class Limits:
    max_body_bytes: int = 64 << 20
    max_held_bytes: int = 2 << 30  # all bodies in memory: being received, queued, or kept for a retry
    max_header_bytes: int = 64 << 10
    max_json_depth: int = 128
    max_json_nodes: int = 500_000  # objects, arrays and strings
    max_json_values: int = 4_000_000  # numbers too
    receive_timeout: float = 30.0  # to send a request; a large body earns more
    send_timeout: float = 30.0  # for a client that has stopped reading
    idle_timeout: float = 75.0  # above the 60 s of common load balancers, so that they close first
    connect_timeout: float = 5.0
    hold_timeout: float = 15.0  # how long a stream's headers wait for its first output
    stall_timeout: float = 30.0
    max_attempts: int = 3
    resume_streams: bool = False
    cors_origins: frozenset[bytes] = frozenset()


class Rejected(Exception):
    """A request that is answered without reaching the dispatcher."""

    def __init__(self, status: int, reason: str, message: str) -> None:
        super().__init__(message)
        self.refusal = Refusal(reason, message, status=status)

    @classmethod
    def of(cls, refusal: Refusal) -> "Rejected":
        rejected = cls(refusal.status, refusal.reason, refusal.message)
        rejected.refusal = refusal
        return rejected
