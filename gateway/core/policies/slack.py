"""Hold a request until its prefill fits into the time that some replica's streams have banked.

A replica qualifies if the request would meet its own limits there, the KV cache has room, and the damage (the expected
number of other requests turned bad) is small. A request that can no longer meet its limits is served only with time
that nothing else wants. With no SLO there is nothing to protect, and it places as `lmetric`.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf
from operator import itemgetter
from weakref import WeakKeyDictionary

from gateway.core.cost import SETTLED
from gateway.core.job import Job, Refusal
from gateway.core.outlook import TOKEN_BUDGET, TPOT_MARGIN, Outlook, first_limit
from gateway.core.policies.base import Context, Policy
from gateway.core.policies.lmetric import Lmetric
from gateway.core.replica import Replica
from gateway.core.slo import Slo

MAX_DAMAGE = 0.1
TTFT_AIM = 0.95
KV_AIM = 0.95
STEP_WEIGHT = 0.1
BACKLOG_WEIGHT = 0.0
DOOR = 0.3  # size-blind: arrivals are refused once the head of the queue has waited this share of its limit
PRESSURE = 10.0  # seconds after losing a request that could have been good, during which late ones are not served
SPARE = 0.6  # the share of a higher class's limits, and of the KV cache, that a lower class may fill
REMATCH = 0.25  # seconds for which a held request's cache matches are reused

TOO_LONG = Refusal(
    "slo_unreachable", "This request cannot meet its latency limit on any replica, and would make others miss theirs."
)
NO_SLACK = Refusal("no_slack", "No replica could start this request in time without making others miss their limits.")
NO_KV = Refusal("kv_full", "No replica had room for this request in its KV cache in time.")
BEHIND = Refusal("queue_slow", "The queue is too slow for this request to start within its latency limit.")


@dataclass(slots=True)
class Memo:
    matched: float
    new: dict[Replica, int]
    why: Refusal = NO_SLACK


class Slack(Policy):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = context.settings
        self._classes_have_limits = any(chosen.slo for chosen in settings.classes.values())
        self.holds = self._classes_have_limits or bool(settings.slo) or any(settings.model_slos.values())
        self._lmetric = Lmetric(context)
        self._outlooks: WeakKeyDictionary[Replica, Outlook] = WeakKeyDictionary()
        self._lost: defaultdict[str, float] = defaultdict(lambda: -inf)  # by model: when one last ran out of time

    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica | Refusal | None:
        settings = self.context.settings
        if not (job.slo or self._classes_have_limits or settings.slo_for(job.model, None)):
            return self._lmetric.place(job, replicas, ahead, now)
        if job.memo is None or now - job.memo.matched > REMATCH:
            job.memo = Memo(now, {}, job.memo.why if job.memo else NO_SLACK)
        if not job.late:
            if ahead and settings.shedding == "size-blind":
                if job.entered == now and not job.tried and now - ahead.entered > DOOR * first_limit(ahead):
                    self._lost[job.model] = now
                    return BEHIND
                return None
            if chosen := self._best(job, replicas, now, self._time_left(job, now)):
                return chosen
            if not any(r.timeline for r in replicas):
                job.late = True
            elif self._in_time(job, replicas, now):
                return None
            else:
                job.late = True
                if now - job.entered > 0.1 * first_limit(job):
                    self._lost[job.model] = now
                else:
                    job.memo.why = TOO_LONG
        return self._place_late(job, replicas, ahead, now)

    def why_held(self, job: Job) -> Refusal | None:
        return job.memo.why if isinstance(job.memo, Memo) else None

    def _place_late(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica | Refusal | None:
        if job.tried or not any(replica.timeline for replica in replicas):
            return self._lmetric.place(job, replicas, ahead, now)
        pressed = now - self._lost[job.model] < PRESSURE
        if pressed or ahead:
            # A replica that stays idle even so is one believed slow, and only work shows whether it still is.
            replicas = [r for r in replicas if not r.timeline and now - r.timeline.idle_since > 1.0]
        why: Refusal = job.memo.why
        chosen = self._best(job, replicas, now, inf)
        job.memo.why = why
        return chosen or (why if pressed else None)

    def _time_left(self, job: Job, now: float) -> float:
        return job.arrived + TTFT_AIM * first_limit(job) - now

    def _in_time(self, job: Job, replicas: list[Replica], now: float) -> bool:
        """Whether some replica could still prefill it in time, were nothing else in the way."""
        left = self._time_left(job, now)
        for replica in replicas:
            cost = replica.timeline.cost
            trusted = cost.observations >= SETTLED
            if cost.prefill(job.prompt_tokens, job.memo.new[replica]) * trusted < left:
                return True
        return False

    def _best(self, job: Job, replicas: list[Replica], now: float, left: float) -> Replica | None:
        """The qualifying replica with the lowest score. Damage is dear to compute, so the likeliest are tried first."""
        options = [option for replica in replicas if (option := self._option(job, replica, now, left))]
        options.sort(key=itemgetter(0))
        best, best_score = None, inf
        for score, replica, outlook, seconds in options:
            if score >= best_score:
                break
            enough = min(MAX_DAMAGE, best_score - score)
            damage = outlook.damage(job, seconds, now, enough) if replica.timeline else 0.0
            if damage <= enough:
                best, best_score = replica, score + damage
            elif damage > MAX_DAMAGE and not self.context.settings.classes:
                outlook.too_long = seconds
        return best

    def _option(
        self, job: Job, replica: Replica, now: float, left: float
    ) -> tuple[float, Replica, Outlook, float] | None:
        """Its score before damage and its prefill time there, if it meets its own limits."""
        timeline, memo = replica.timeline, job.memo
        outlook = self._outlook(replica, now)
        new = memo.new.get(replica) or memo.new.setdefault(replica, replica.uncached(job))
        seconds = timeline.cost.prefill(job.prompt_tokens, new) * timeline.stretch
        if seconds > 0.9 * outlook.too_long:
            return None
        if timeline.launches(now, outlook.step):
            seconds += timeline.cost.launch
        backlog, step = outlook.backlog(now), outlook.step_with(job)
        wait = backlog + seconds + outlook.step * (2 + new // TOKEN_BUDGET)
        if wait > left:
            return None
        tpot = TPOT_MARGIN * (job.slo.tpot or inf)
        if timeline:
            if outlook.kv_free - job.prompt_tokens < (1 - KV_AIM) * outlook.kv_tokens:
                memo.why = NO_KV
                return None
            if step > tpot and timeline.cost.step(0, 1) < tpot:
                return None
            if self.context.settings.classes and not self._leaves_room(job, outlook, wait, step):
                return None
        scale = min(first_limit(job), 10.0)
        score = (seconds + BACKLOG_WEIGHT * backlog) / scale + STEP_WEIGHT * step / min(tpot, 0.1)
        return score + 1e-6 * self.context.random.random(), replica, outlook, seconds

    def _leaves_room(self, job: Job, outlook: Outlook, wait: float, step: float) -> bool:
        """A lower class stays well inside the limits of each higher one, whose next request may come at any time."""
        settings = self.context.settings
        priorities = {None: 0} | {name: chosen.priority for name, chosen in settings.classes.items()}
        higher: list[Slo] = [settings.slo_for(job.model, name) for name, p in priorities.items() if p < job.priority]
        if higher and outlook.kv_free - job.prompt_tokens < (1 - SPARE) * outlook.kv_tokens:
            return False
        return all(wait <= SPARE * (slo.ttft or inf) and step <= SPARE * (slo.tpot or inf) for slo in higher)

    def _outlook(self, replica: Replica, now: float) -> Outlook:
        replica.timeline.advance(now)
        outlook = self._outlooks.get(replica)
        if outlook is None or outlook.changes != replica.timeline.changes:
            outlook = self._outlooks[replica] = Outlook(replica, self.context.lengths)
        return outlook
