"""What one more prefill would do to the requests already on a replica.

A stream that has run faster than its TPOT limit has banked time. A prefill stalls every stream on the replica; one
that has banked less than the stall falls into debt, and is bad if it ends before it has caught up.
"""

from collections.abc import Mapping
from math import inf

from gateway.core.cost import CONTEXT, DECODED, PREFILLED
from gateway.core.job import Job
from gateway.core.lengths import Lengths
from gateway.core.replica import Replica

TOKEN_BUDGET = 8192  # vLLM's tokens a step on an H100
TPOT_MARGIN = 0.99
TTFT_MARGIN = 0.975
REPAY = 0.7  # of the time that a stream gains on its limit, the share that later prefills leave it
E2E_PACE = 1.1  # likewise, how much longer than a bare step its remaining tokens take


class Outlook:
    """One replica's predicted state. It stands until the replica's timeline changes."""

    def __init__(self, replica: Replica, lengths: Mapping[str, Lengths]) -> None:
        timeline = self.timeline = replica.timeline
        self.changes = timeline.changes
        self.step = timeline.step
        self.kv_free = (replica.kv_tokens or inf) - replica.kv_used
        self.kv_tokens = replica.kv_tokens or inf
        self.too_long = inf  # a prefill found to do too much damage; only saves work
        self._lengths = lengths
        self._banked: list[tuple[float, Job, float]] | None = None
        # Strangers' prompts are of unknown size: take them to be as long as those of theirs that are running.
        prompt = max(replica.stranger_tokens / max(timeline.strangers - replica.strangers_waiting, 1), 256)
        self._strangers_backlog = replica.strangers_waiting * timeline.cost.prefill(prompt, prompt)

    def backlog(self, now: float) -> float:
        return self.timeline.backlog(now) + self._strangers_backlog

    def step_with(self, job: Job) -> float:
        if not job.generates:
            return self.step
        weights = self.timeline.cost.weights
        return (
            self.step + (weights[CONTEXT] * job.prompt_tokens + weights[DECODED] * job.choices) * self.timeline.stretch
        )

    def damage(self, job: Job, seconds: float, now: float, enough: float) -> float:
        """The expected number of requests that a prefill of `seconds` turns bad. Counting stops past `enough`."""
        backlog, step, slower = self.backlog(now), self.step, self.step_with(job)
        total = self._damage_to_starting(job, seconds, now, backlog, slower)
        before = now + backlog + step
        after = before + seconds
        for due, other, made in self._streams():
            if due >= after or total > enough:
                break
            if other.priority <= job.priority:
                first = other.first or now
                total += self.risk(other, first, made, after, slower) - self.risk(other, first, made, before, step)
        return total

    def risk(self, job: Job, first: float, made: float, next_token: float, step: float) -> float:
        """The chance that a request with `made` tokens ends bad, if its next comes at `next_token`."""
        slo, cap = job.slo, job.max_tokens or inf
        if made >= cap or not job.generates:
            return 0.0
        shortest, longest = made, inf  # it is good if its length is above the one and at most the other
        if (debt := next_token - _tpot_due(job, first, made)) > 0:
            assert slo.tpot
            shortest = made + 1 + debt / max(REPAY * (TPOT_MARGIN * slo.tpot - step), 1e-4)
        if slo.e2e:
            longest = made + 1 + (job.arrived + TPOT_MARGIN * slo.e2e - next_token) / (E2E_PACE * step)
        if shortest >= cap or shortest >= longest:
            return 1.0
        if shortest == made and longest >= cap:
            return 0.0
        longer = self._lengths[job.model].longer
        return 1 - (longer(shortest) - (longer(longest) if longest < cap else 0.0)) / longer(made)

    def _streams(self) -> list[tuple[float, Job, float]]:
        """(the time from which a stall adds to its risk, the request, its tokens), the most pressed first."""
        if self._banked is None:
            self._banked = []
            for job in self.timeline.decoding:
                made = self.timeline.made(job)
                due = -inf if job.slo.e2e else _tpot_due(job, job.first or 0.0, made)
                if not _missed_ttft(job):
                    self._banked.append((due, job, made))
            self._banked.sort(key=lambda stream: stream[0])
        return self._banked

    def _damage_to_starting(self, job: Job, seconds: float, now: float, backlog: float, slower: float) -> float:
        """These have banked nothing. One that shares a step with the new prompt gets its first token later."""
        timeline, step = self.timeline, self.step
        full_step = timeline.cost.weights[PREFILLED] * TOKEN_BUDGET
        total = behind = 0.0  # `behind` is the prefill time of those sent after `other`
        for other in reversed(timeline.starting):
            own = timeline.prefill(other)
            if other.priority <= job.priority and not other.late:
                ahead, age = max(backlog - behind, 0.0), now - other.sent
                first = now + ahead + 2 * step
                spare = other.arrived + TTFT_MARGIN * first_limit(other) - first
                shares = age < step or ahead > full_step
                if shares and min(behind, full_step) <= spare < min(behind + seconds, full_step):
                    total += 1
                stall = behind - (max(full_step - own, 0.0) if age < step / 2 else 0.0)
                total += self.risk(other, first, 1, first + stall + seconds + slower, slower)
                total -= self.risk(other, first, 1, first + stall + step, slower)
            behind += own
        return total


def first_limit(job: Job) -> float:
    """Seconds from arrival within which its prefill has to end."""
    if job.stream:
        return min(job.slo.ttft or inf, job.slo.e2e or inf)
    return job.slo.whole_limit(1)


def _tpot_due(job: Job, first: float, made: float) -> float:
    """When its next token has to come for it to be on pace."""
    slo = job.slo
    if not slo.tpot:
        return inf
    if not job.stream:
        if slo.e2e or not slo.ttft:
            return inf
        first = job.arrived + TTFT_MARGIN * slo.ttft
    return first + TPOT_MARGIN * slo.tpot * made


def _missed_ttft(job: Job) -> bool:
    return job.stream and (job.first or 0.0) - job.arrived > (job.slo.ttft or inf)
