"""Hold a request until its prefill fits into the time that some replica's streams have banked.

A replica qualifies if the request would meet its own limits there, the engine has room for it, and the damage (the
expected number of other requests turned bad) is small. A request that can no longer meet its limits is *late*, and is
served only with time that nothing else wants. With no SLO there is nothing to protect, and it places as `lmetric`.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf
from operator import itemgetter

from gateway.core.job import Job, Refusal
from gateway.core.outlook import Outlook
from gateway.core.policies.base import Context, Policy
from gateway.core.policies.lmetric import Lmetric
from gateway.core.pressure import Pressure
from gateway.core.replica import Replica

MAX_DAMAGE = 0.1
TTFT_AIM = 0.95
KV_AIM = 0.95
E2E_RISK = 0.3  # the most that waiting and a busy replica may add to a request's own chance of missing its E2E limit
SPARE = 0.6  # the share of a higher class's limits, and of the KV cache, that a lower class may fill
DOOR = 0.3  # size-blind: arrivals are refused once the head of the queue has waited this share of its time
MAX_VICTIMS = 0.5  # requests expected to arrive and miss while a late one blocks the last free replica
UNWANTED = 1.0  # seconds of idleness after which a replica takes a late request even so
REMATCH = 0.25  # seconds for which a held request's cache matches are reused
SHORTLIST = 4  # in a large fleet only this many likely replicas, and as many drawn at random, are looked at each time
COMPARED = 3  # qualifying replicas whose damage is compared

TOO_LONG = Refusal(
    "slo_unreachable", "This request cannot meet its latency limit on any replica, and would make others miss theirs."
)
NO_SLACK = Refusal("no_slack", "No replica could start this request in time without making others miss their limits.")
NO_KV = Refusal("kv_full", "No replica had room for this request in its KV cache in time.")
BEHIND = Refusal("queue_slow", "The queue is too slow for this request to start within its latency limit.")


@dataclass(slots=True)
class Memo:
    """What is kept about a held request."""

    matched: float
    new: dict[Replica, int] = field(default_factory=dict)  # its uncached tokens there
    why: Refusal = NO_SLACK


Option = tuple[float, float, float, Outlook]  # score before damage, stall, step with it, where
_SCORE = itemgetter(0)


class Slack(Policy):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        settings = self._settings = context.settings
        self._classes_have_limits = any(chosen.slo for chosen in settings.classes.values())
        self.holds = self._classes_have_limits or bool(settings.slo) or any(settings.model_slos.values())
        self._priorities = {None: 0} | {name: chosen.priority for name, chosen in settings.classes.items()}
        self._top_priority = min(self._priorities.values())
        self._lmetric = Lmetric(context)
        self._pressure: defaultdict[str, Pressure] = defaultdict(Pressure)  # by model

    def place(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica | Refusal | None:
        if not (self.holds and (job.slo or self._classes_have_limits or self._settings.slo_for(job.model, None))):
            return self._lmetric.place(job, replicas, ahead, now)
        if job.memo is None:
            job.memo = Memo(now)
        elif now - job.memo.matched > REMATCH:
            job.memo.matched, job.memo.new = now, {}
        if len(replicas) > 2 * SHORTLIST:
            replicas = self._shortlist(job, replicas)
        if job.late:
            return self._place_late(job, replicas, ahead, now)
        if ahead and self._settings.shedding == "size-blind":
            return self._keep_in_line(job, ahead, now)
        if chosen := self._best(job, replicas, now):
            self._pressure[job.model].placed.append(now)
            return chosen
        if _busy(replicas) and self._has_time(job, replicas, now):
            return None
        job.late = True
        if now > job.entered:
            self._pressure[job.model].lost = now
            if not any(_kv_fits(job, self._outlook(replica, now), KV_AIM) for replica in replicas):
                job.memo.why = NO_KV
        else:
            job.memo.why = TOO_LONG
        return self._place_late(job, replicas, ahead, now)

    def why_held(self, job: Job) -> Refusal | None:
        return job.memo.why if isinstance(job.memo, Memo) else None

    def _shortlist(self, job: Job, replicas: list[Replica]) -> list[Replica]:
        new = job.memo.new
        new.update((replica, replica.uncached(job)) for replica in replicas if replica not in new)
        ranked = sorted(replicas, key=lambda r: (r.timeline.pending + new[r]) * (r.timeline.requests + 1))
        return ranked[:SHORTLIST] + self.context.random.sample(ranked[SHORTLIST:], SHORTLIST)

    def _keep_in_line(self, job: Job, ahead: Job, now: float) -> Refusal | None:
        patience = DOOR * min(ahead.first_limit, ahead.deadline - ahead.entered)
        if job.entered < now or job.tried or now - ahead.entered <= patience:
            return None
        self._pressure[job.model].lost = now
        return BEHIND

    def _place_late(self, job: Job, replicas: list[Replica], ahead: Job | None, now: float) -> Replica | Refusal | None:
        if job.tried or not _busy(replicas):
            return self._lmetric.place(job, replicas, ahead, now)
        pressure = self._pressure[job.model]
        pressed, wanted = pressure.high(now), replicas
        if pressed or ahead:
            # A replica that stays idle under pressure is one believed slow, and only work shows whether it still is.
            replicas = [r for r in replicas if not r.timeline.requests and now - r.timeline.idle_since > UNWANTED]
        chosen = self._best(job, replicas, now)
        if chosen and pressure.rate(now) * self._all_blocked_for(job, chosen, wanted, now) <= MAX_VICTIMS:
            return chosen
        why: Refusal = job.memo.why
        return why if pressed else None

    def _all_blocked_for(self, job: Job, chosen: Replica, replicas: list[Replica], now: float) -> float:
        """Seconds by which sending this one lengthens the time in which no replica could start another in time."""
        backlogs = {replica: replica.timeline.backlog(now) for replica in replicas}
        before = max(min(backlogs.values()), job.first_limit)
        backlogs[chosen] += chosen.timeline.cost.prefill(job.prompt_tokens, job.memo.new[chosen])
        return max(min(backlogs.values()) - before, 0.0)

    def _has_time(self, job: Job, replicas: list[Replica], now: float) -> bool:
        """Whether some replica could still serve it well, were nothing else in the way."""
        for replica in replicas:
            outlook = self._outlook(replica, now)
            first = now + outlook.least_wait(job, job.memo.new[replica])
            if _on_time(job, outlook, first, outlook.step_alone(job)):
                return True
        return False

    def _best(self, job: Job, replicas: list[Replica], now: float) -> Replica | None:
        """The qualifying replica with the lowest score. Damage is dear to compute, so the likeliest are tried first."""
        others_held = len(self.context.queue) - 1
        options = [option for replica in replicas if (option := self._option(job, replica, others_held, now))]
        options.sort(key=_SCORE)
        best, best_score, compared = None, inf, 0
        for score, stall, step, outlook in options:
            if score >= best_score or compared == COMPARED:
                break
            enough = min(MAX_DAMAGE, best_score - score)
            damage = outlook.damage(job, stall, step, enough)
            if damage <= enough:
                best, best_score = outlook.replica, score + damage
            elif damage > MAX_DAMAGE:
                outlook.too_long[job.priority] = stall
            compared += best is not None
        return best

    def _option(self, job: Job, replica: Replica, others_held: int, now: float) -> Option | None:
        """None unless the engine has room for it and it would meet its own limits there."""
        outlook, timeline = self._outlook(replica, now), replica.timeline
        new = job.memo.new.get(replica) or job.memo.new.setdefault(replica, replica.uncached(job))
        stall, wait, step = outlook.forecast(job, new, others_held)
        if stall > 0.9 * outlook.too_long.get(job.priority, inf):
            return None
        if not job.late and not _on_time(job, outlook, now + wait, step):
            return None
        if timeline.requests and not (
            _kv_fits(job, outlook, KV_AIM)
            and replica.gauges.has_slots(job.choices, now)
            and (step <= job.pace or outlook.step_alone(job) > job.pace)  # a limit beyond reach holds nothing back
            and (job.priority == self._top_priority or self._leaves_room(job, outlook, wait, step))
        ):
            return None
        score = stall / min(job.first_limit, 10.0) + step / min(job.pace, 0.1)
        return score + 1e-6 * self.context.random.random(), stall, step, outlook

    def _leaves_room(self, job: Job, outlook: Outlook, wait: float, step: float) -> bool:
        """A lower class stays well inside the limits of each higher one, whose next request may come at any time."""
        higher = (name for name, priority in self._priorities.items() if priority < job.priority)
        return all(
            wait <= SPARE * (slo.ttft or inf) and step <= SPARE * (slo.tpot or inf) and _kv_fits(job, outlook, SPARE)
            for name in higher
            if (slo := self._settings.slo_for(job.model, name))
        )

    def _outlook(self, replica: Replica, now: float) -> Outlook:
        if replica.outlook is None:
            replica.outlook = Outlook(replica, self.context.lengths)
        replica.outlook.look(now)
        return replica.outlook


def _busy(replicas: list[Replica]) -> bool:
    return any(replica.timeline.requests for replica in replicas)


def _kv_fits(job: Job, outlook: Outlook, share: float) -> bool:
    return outlook.kv_used + job.prompt_tokens <= share * (outlook.replica.kv_tokens or inf)


def _on_time(job: Job, outlook: Outlook, first: float, step: float) -> bool:
    """Whether it would be good with its first token at `first` and the rest `step` apart."""
    if first > job.arrived + TTFT_AIM * job.first_limit:
        return False
    if not job.slo.e2e:
        return True
    at_best = outlook.e2e_risk(job, job.arrived, outlook.step_alone(job))
    return outlook.e2e_risk(job, first, step) <= at_best + E2E_RISK
