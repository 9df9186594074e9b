"""What one more prefill would do to the requests already on a replica.

A stream that has run faster than its TPOT limit has banked time. A prefill stalls every stream on the replica; one
that has banked less than the stall falls into debt, and is bad if it ends before it has caught up.
"""

from math import inf

from gateway.core.replica import Replica
from gateway.policies.slack.cost import CONTEXT, DECODED, PREFILLED, Cost
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.room import Room
from gateway.policies.slack.timeline import Timeline
from gateway.policies.slack.track import TPOT_MARGIN, TTFT_MARGIN, Track

FED_STEPS = 3.5  # full steps of prefill that keep an engine busy until more can reach it
BYPASS_MEMORY = 600.0  # seconds for which requests that bypass the gateway are expected back
REPAY = 0.6  # of the time that a stream gains on its limit, the share that later prefills leave it
CONTENDED_REPAY = 0.15  # and when others wait to take it
E2E_PACE = 1.1  # how much longer than a bare step a stream's remaining tokens take
E2E_WEIGHT = 0.4  # harm under an E2E limit counts less, since no time is banked and holding would not avoid it
E2E_SAMPLE = 12  # that harm is spread over all streams, so it is estimated from about this many
LAUNCH_SHARE = 0.5  # vLLM launches the next step before it hands out tokens, which takes up to this share of that step
GROUP = 2  # held requests for which one that opens a prefill step asks room too
GROUP_LAUNCHES = 4  # and at most this many launches' time, past which sharing one saves little
LEAST_PROMPT = 256  # tokens assumed for a bypassing request, whose size is unknown
MISS_GAIN = 0.03  # misses are counted over the last 30 requests or so
UNHURRIED = 3  # steps to spare, with which a whole response cannot be harmed
MOST_DELAY = 0.5  # of a TTFT limit. Only requests that are sent show a delay to be over, so it must not stop them all


class Outlook:
    """One replica's predicted state, as of the last `look`."""

    def __init__(self, replica: Replica, common: Cost | None = None) -> None:
        self.replica, self.timeline = replica, Timeline(replica, common)
        self.room = Room(self.timeline)
        self.step = self.backlog = self.kv_used = self._delay = 0.0
        self.too_long: dict[int, tuple[float, float]] = {}  # by priority, a stall and its least damage; saves work
        self.missed = 0.0  # the share of recent requests, sent in time, that ended too late
        self._launches = True
        self.now, self._changes = -inf, -1

    def look(self, now: float) -> None:
        timeline, room, bypassing = self.timeline, self.room, self.replica.gauges.bypassing
        timeline.advance(now)
        if timeline.changes != self._changes:
            self._changes, self.too_long = timeline.changes, {}
            self.step, self.kv_used = timeline.step * timeline.cost.sure_step, room.kv_used + room.state_tokens
        elif now == self.now:
            return
        self.now, self._launches = now, timeline.launches(now, self.step)
        self.backlog = timeline.backlog(now) * timeline.sure_prefill
        self._delay = timeline.delays.allowance(now)
        if bypassing and room.bypass_waiting:
            # Their prompts are of unknown size: take them to be as long as those of theirs that are running.
            prompt = max(room.bypass_tokens / max(bypassing - room.bypass_waiting, 1), LEAST_PROMPT)
            self.backlog += room.bypass_waiting * timeline.cost.prefill(prompt, prompt)

    def forecast(self, track: Track, new: int, others_held: int) -> tuple[float, float, float]:
        """If it were sent now: the seconds its prefill stalls the streams, to its first token, and of a step after.

        Where a prefill step has a high fixed cost, sending held requests one by one as time is banked would pay it
        each time. So one that opens a step asks for room for others too, which then follow it at once.
        """
        timeline, cost, step = self.timeline, self.timeline.cost, self.step
        stall = cost.prefill(track.prompt_tokens, new) * timeline.stretch * timeline.sure_prefill
        if self._launches:
            if others_held > 0 and timeline.decoding:
                stall += min(min(others_held, GROUP) * stall, GROUP_LAUNCHES * cost.launch)
            stall += cost.launch
        delay = self._delay and min(self._delay, MOST_DELAY * track.first_limit)
        wait = (
            self.backlog
            + stall
            + step * (1 + (self.replica.pending + new) // timeline.budget.tokens)
            + (delay if delay > step else step)
        )
        if track.generates:
            added = cost.weights[CONTEXT] * track.prompt_tokens + cost.weights[DECODED] * track.choices
            step += added * timeline.stretch * cost.sure_step
        return stall, wait, step

    def fed(self, limit: float) -> bool:
        """Whether it has so much prefill queued that more could wait outside it at no loss."""
        if self.now - self.room.bypassed_at < BYPASS_MEMORY:  # theirs would take its place in the engine's queue
            return False
        cost = self.timeline.cost
        full_step = cost.weights[PREFILLED] * self.timeline.budget.tokens + self.step + cost.launch
        return self.backlog > max(FED_STEPS * full_step, limit)

    def judge(self, track: Track, tokens: float, now: float) -> None:
        """Its response has ended whole."""
        if not track.late:
            due = min(
                track.paced_from + track.pace / TPOT_MARGIN * max(tokens - 1, 1), track.arrived + (track.slo.e2e or inf)
            )
            self.missed += MISS_GAIN * ((now > due) - self.missed)

    def least_wait(self, track: Track, new: int) -> float:
        """Seconds to its first token on an empty engine."""
        cost = self.timeline.cost
        delay = min(self.timeline.delays.usual, MOST_DELAY * track.first_limit)
        return (
            (cost.prefill(track.prompt_tokens, new) + cost.launch) * self.timeline.sure_prefill
            + self.step_alone(track)
            + delay
        )

    def step_alone(self, track: Track) -> float:
        return self.timeline.cost.step(track.prompt_tokens, track.choices) * self.timeline.cost.sure_step

    def work(self, track: Track, new: int) -> tuple[float, float]:
        """The replica's time that it would take from others, if its answer is of the mean length; and its prefill's."""
        cost, made = self.timeline.cost, min(track.lengths.mean, track.max_tokens or inf)
        each = cost.weights[DECODED] * track.choices + cost.weights[CONTEXT] * track.prompt_tokens
        prefill = cost.prefill(track.prompt_tokens, new)
        launch = min(cost.launch, prefill) * LAUNCH_SHARE
        sure = self.timeline.sure_prefill
        return (prefill + launch) * sure + track.generates * made * each * cost.sure_step, prefill * sure

    def end_risk(self, track: Track, first: float, step: float) -> float:
        """The chance that a request yet to be sent ends too late, for its E2E limit or as a whole response."""
        return self._risk(track, 0, track.paced_from, first, step, REPAY)

    def damage(self, track: Track, new: int, stall: float, slower: float, enough: float, pressure: Pressure) -> float:
        """The expected number of requests that this one's prefill turns bad. Counting stops past `enough`."""
        timeline = self.timeline
        # The streams get a token with each step that a prefill fills, which gains them time.
        pending, budget = self.replica.pending, timeline.budget.tokens
        queued, filled = pending // budget, (pending + new) // budget
        spread, repay = (
            E2E_WEIGHT * (pressure.strain if track.slo.ttft or track.slo.tpot else 1.0),
            REPAY + pressure.contended * (CONTENDED_REPAY - REPAY),
        )
        total = self._damage_to_starting(track, stall, slower, filled, spread, repay)
        if not timeline.decoding:
            return total
        chunks, per_chunk = timeline.chunks - 1, timeline.tokens_per_chunk
        stride = 1 + len(timeline.decoding) // E2E_SAMPLE
        step, pace = self.step, None
        unstalled = self.now + step + self.backlog
        for place, other in enumerate(reversed(timeline.decoding)):  # the newest have banked least
            if other.pace != pace:  # nearly all share one
                pace = other.pace
                gain = min(max(pace - step, 0.0), 1e3)
                next_token = self.now + step + max(self.backlog - queued * gain, 0.0)  # in effect
                stalled = max(unstalled + stall - filled * gain, next_token)
            made = 1 + (chunks - other.origin) * per_chunk
            if (due := other.paced_from + pace * made) < stalled:
                before, after = next_token, stalled
            elif other.slo.e2e and spread and not place % stride:
                due, before, after = inf, unstalled, unstalled + stall
            else:
                continue
            if total > enough:
                break
            if other.priority <= track.priority and not other.late:
                rise = self._risk(other, made, due, after, slower, repay)
                if due < before or other.slo.e2e:
                    # Against the best case, or a stream that only restraint can save would count as lost already.
                    rise -= self._risk(other, made, due, before, step, 1.0)
                total += rise if due < after else spread * stride * rise
        return total

    def _damage_to_starting(
        self, track: Track, stall: float, slower: float, filled: int, spread: float, repay: float
    ) -> float:
        """These have banked nothing. One that shares a step with the new prompt gets its first token later."""
        now, step = self.now, self.step
        unread = max(self.timeline.delays.intake, step)  # for so long after it is sent, a request may not have begun
        full_step = self.timeline.cost.weights[PREFILLED] * self.timeline.budget.tokens
        all_done = now + self.backlog + stall + UNHURRIED * slower
        total = behind = 0.0  # `behind` is the prefill time of those sent after `other`
        for other in reversed(self.timeline.starting):
            unhurried = other.banks_ttft and other.paced_from > all_done
            if not unhurried and other.priority <= track.priority and not other.late:
                ahead, age = max(self.backlog - behind, 0.0), now - other.sent
                first = now + ahead + 2 * step + max(unread - step - age, 0.0)
                spare = other.arrived + TTFT_MARGIN * other.first_limit - first
                push = 1.0 if age < unread or ahead > full_step else LAUNCH_SHARE
                if push * min(behind, full_step) <= spare < push * min(behind + stall, full_step):
                    total += 1
                resumes = first + behind - (max(full_step - other.prefill, 0.0) if age < step / 2 else 0.0)
                due = (first if other.stream else other.paced_from) + other.pace
                if due < inf:
                    due += max(other.pace - step, 0.0) * int(filled * (behind + stall) / (self.backlog + stall))
                after = resumes + stall + slower
                if due < after or other.slo.e2e:
                    rise = self._risk(other, 1, due, after, slower, repay)
                    rise -= self._risk(other, 1, due, resumes + step, slower, repay)
                    total += rise if due < after else spread * rise
            behind += other.prefill
        return total

    def _risk(self, track: Track, made: float, due: float, next_token: float, step: float, repay: float) -> float:
        """The chance that a request ends bad if it has `made` tokens, and the next is `due` but comes as given."""
        cap = track.max_tokens or inf
        if made >= cap or not track.generates:
            return 0.0
        shortest, longest = made, inf  # it is good if its length is above the one and at most the other
        if next_token > due:
            gain = repay * (track.pace - step)
            shortest = made + 1 + (next_token - due) / gain if gain > 0 else inf
        if track.slo.e2e:
            longest = made + 1 + (track.arrived + TPOT_MARGIN * track.slo.e2e - next_token) / (E2E_PACE * step)
        if shortest >= cap or shortest >= longest:
            return 1.0
        if shortest == made and longest >= cap:
            return 0.0
        longer = track.lengths.longer
        return 1 - (longer(shortest) - (longer(longest) if longest < cap else 0.0)) / longer(made)
