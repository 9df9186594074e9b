"""What one more prefill would do to the requests already on a replica.

A stream that has run faster than its TPOT limit has banked time. A prefill stalls every stream on the replica; one
that has banked less than the stall falls into debt, and is bad if it ends before it has caught up.
"""

from collections.abc import Mapping
from math import inf

from gateway.core.cost import CONTEXT, DECODED, PREFILLED
from gateway.core.job import Job
from gateway.core.lengths import Lengths
from gateway.core.limits import TPOT_MARGIN, TTFT_MARGIN, first_limit, pace, paced_from
from gateway.core.replica import Replica

TOKEN_BUDGET = 8192  # vLLM's tokens a step on an H100
REPAY = 0.7  # of the time that a stream gains on its limit, the share that later prefills leave it
LAUNCH_SHARE = 0.5  # vLLM launches the next step before it hands out tokens, which takes up to this share of that step
COMPANY = 2
E2E_PACE = 1.1  # likewise, how much longer than a bare step its remaining tokens take


class Outlook:
    """One replica's predicted state. It stands until the replica's timeline changes."""

    def __init__(self, replica: Replica, lengths: Mapping[str, Lengths]) -> None:
        timeline = self.timeline = replica.timeline
        gauges = replica.gauges
        self.changes = timeline.changes
        self.step = timeline.step
        self.sequences = timeline.sequences + timeline.strangers
        self.kv_used = replica.kv_used + gauges.state_tokens
        self.kv_tokens = replica.kv_tokens or inf
        self.too_long: dict[int, float] = {}  # by priority, a stall found to do too much damage; only saves work
        self._lengths = lengths
        self._strangers_backlog = 0.0
        if gauges.strangers_waiting:
            # Their prompts are of unknown size: take them to be as long as those of theirs that are running.
            prompt = max(gauges.stranger_tokens / max(timeline.strangers - gauges.strangers_waiting, 1), 256)
            self._strangers_backlog = gauges.strangers_waiting * timeline.cost.prefill(prompt, prompt)

    def backlog(self, now: float) -> float:
        return self.timeline.backlog(now) + self._strangers_backlog

    def stall(self, job: Job, new: int, others_held: int, now: float) -> float:
        """Seconds for which a prefill stops the streams.

        Where a prefill step has a high fixed cost, sending held requests one by one as time is banked would pay it
        each time. So one that opens a step asks for room for others too, which then follow it at once.
        """
        timeline = self.timeline
        seconds = timeline.cost.prefill(job.prompt_tokens, new) * timeline.stretch
        if not timeline.launches(now, self.step):
            return seconds
        launch = timeline.cost.launch
        company = min(others_held, COMPANY) if others_held > 0 and timeline.decoding else 0
        return seconds + launch + min(company * seconds, 4 * launch)

    def wait(self, job: Job, new: int, stall: float, now: float) -> float:
        """Seconds to its first token."""
        margin = max(self.step, self.timeline.lateness)
        return self.backlog(now) + stall + self.step * (1 + new // TOKEN_BUDGET) + margin

    def least_wait(self, job: Job, new: int) -> float:
        """The same on an empty engine. Zero while the costs are only a guess."""
        cost = self.timeline.cost
        if cost.observations < 3:
            return 0.0
        return cost.prefill(job.prompt_tokens, new) + cost.launch + self.timeline.lateness

    def step_alone(self, job: Job) -> float:
        return self.timeline.cost.step(job.prompt_tokens, job.choices)

    def e2e_risk(self, job: Job, first: float, step: float) -> float:
        """The chance that a request yet to be sent runs past its E2E limit."""
        return self._risk(job, 0, inf, first, step, REPAY)

    def step_with(self, job: Job) -> float:
        if not job.generates:
            return self.step
        weights = self.timeline.cost.weights
        return (
            self.step + (weights[CONTEXT] * job.prompt_tokens + weights[DECODED] * job.choices) * self.timeline.stretch
        )

    def damage(self, job: Job, seconds: float, now: float, enough: float) -> float:
        """The expected number of requests that a prefill of `seconds` turns bad. Counting stops past `enough`."""
        timeline = self.timeline
        backlog, step, slower = self.backlog(now), self.step, self.step_with(job)
        total = self._damage_to_starting(job, seconds, now, backlog, slower)
        before = now + backlog + step
        after = before + seconds
        chunks, per_chunk = timeline.chunks - 1, timeline.tokens_per_chunk
        for other in reversed(timeline.decoding):  # the newest have banked least
            made = 1 + (chunks - other.origin) * per_chunk
            due = other.paced_from + other.pace * made
            if due >= after and not other.slo.e2e:
                continue
            if total > enough:
                break
            if other.priority <= job.priority and not other.late:
                total += self._risk(other, made, due, after, slower, REPAY)
                if due < before or other.slo.e2e:
                    total -= self._risk(other, made, due, before, step, 1.0)
        return total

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
                push = 1.0 if age < step or ahead > full_step else LAUNCH_SHARE
                if push * min(behind, full_step) <= spare < push * min(behind + seconds, full_step):
                    total += 1
                resumes = first + behind - (max(full_step - own, 0.0) if age < step / 2 else 0.0)
                due = paced_from(other, first) + pace(other)
                total += self._risk(other, 1, due, resumes + seconds + slower, slower, REPAY)
                total -= self._risk(other, 1, due, resumes + step, slower, REPAY)
            behind += own
        return total

    def _risk(self, job: Job, made: float, due: float, next_token: float, step: float, repay: float) -> float:
        """The chance that a request ends bad if it has `made` tokens, and the next is `due` but comes as given."""
        cap = job.max_tokens or inf
        if made >= cap or not job.generates:
            return 0.0
        shortest, longest = made, inf  # it is good if its length is above the one and at most the other
        if next_token > due:
            gain = repay * (pace(job) - step)
            shortest = made + 1 + (next_token - due) / gain if gain > 0 else inf
        if job.slo.e2e:
            longest = made + 1 + (job.arrived + TPOT_MARGIN * job.slo.e2e - next_token) / (E2E_PACE * step)
        if shortest >= cap or shortest >= longest:
            return 1.0
        if shortest == made and longest >= cap:
            return 0.0
        longer = self._lengths[job.model].longer
        return 1 - (longer(shortest) - (longer(longest) if longest < cap else 0.0)) / longer(made)
