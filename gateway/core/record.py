"""One request's row: a line of the request log, of a load test's output and of the twin's, and also of a trace."""

from typing import Literal

import msgspec

RECORD_VERSION = 1
SIMULATED_OWNER = "weir-sim"  # the `owned_by` of a model whose answers are simulated

Outcome = Literal["ok", "refused", "failed", "cancelled", "invalid"]


class Record(msgspec.Struct, kw_only=True, gc=False, rename={"service_class": "class"}):
    """What is unknown is None. Times count from the request's start. Never holds prompt text."""

    arrival_s: float
    input_tokens: int | None = None
    output_tokens: int | None = None  # of all choices together
    v: int = RECORD_VERSION
    time: float | None = None
    hash_ids: list[int] | None = None
    block_tokens: int = 512
    cached_tokens: int | None = None
    estimated: bool = False  # the token counts are not the server's own
    stream: bool = True
    choices: int = 1
    queue_ms: float | None = None
    ttft_ms: float | None = None
    e2e_ms: float | None = None  # to the last output
    max_gap_ms: float | None = None
    total_ms: float | None = None  # to the end, whatever the outcome
    lag_ms: float | None = None  # how late a load tester sent it
    outcome: Outcome = "ok"
    reason: str | None = None  # why it was not ok, from a fixed vocabulary
    status: int | None = None
    attempts: int | None = None
    client_attempts: int | None = None  # times its caller has sent it, this one included
    request_id: str | None = None
    route: str | None = None
    pool: str | None = None
    home_pool: str | None = None  # the pool that it left for `pool`, if any
    replica: str | None = None
    policy: str | None = None
    arm: str | None = None
    model: str | None = None
    requested_model: str | None = None  # as the client gave it
    tenant: str | None = None
    key_id: str | None = None
    session: str | None = None
    service_class: str | None = None
    user: str | None = None  # as the client gave it
    user_agent: str | None = None
    simulated: bool = False
    slo: str | None = None  # the one that applied

    @property
    def charged(self) -> bool:
        """An engine worked on it, and its caller got some of that or left. Limits and bills count only these."""
        had_output = self.output_tokens or (self.status == 200 and not self.stream)
        return self.attempts != 0 and (self.outcome in ("ok", "cancelled") or bool(had_output))

    @property
    def tokens_per_choice(self) -> float:
        return (self.output_tokens or 0) / self.choices

    @property
    def lasted_s(self) -> float:
        return (self.total_ms or self.e2e_ms or 0.0) / 1000

    @property
    def tpot_ms(self) -> float | None:
        """None for a one-token answer and for a response that was not streamed."""
        tokens = self.tokens_per_choice
        if self.ttft_ms is None or self.e2e_ms is None or tokens <= 1:
            return None
        return (self.e2e_ms - self.ttft_ms) / (tokens - 1)
