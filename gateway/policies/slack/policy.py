"""Hold a request until its prefill fits into the time that some replica's streams have banked.

Sending a request does *damage*: the expected number of other requests that it turns bad. One that can still be good
waits for a replica and a moment with little, and settles for more as its time runs out. One that cannot is *late*: it
waits behind the others, and is refused only if the late backlog will not clear. With no SLO it places as `lmetric`.
"""

from collections import defaultdict
from math import inf
from operator import itemgetter

from gateway.core.dispatcher import QUEUE_TIMEOUT
from gateway.core.policy import Context, Decision
from gateway.core.replica import Replica
from gateway.core.request import Hold, Refusal, Request
from gateway.policies.lmetric import Lmetric
from gateway.policies.slack.cost import SETTLED
from gateway.policies.slack.engines import Engines
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.track import Track

LEAST_DAMAGE = 0.03  # requests, which one with time to spare may cost
PRESSED_DAMAGE = 0.1  # and one at its last moment, when others are being lost and misses would breed misses
CALM_DAMAGE = 0.6  # and else: almost what its own loss would cost
URGENCY = 3.0  # the power of its time used by which it moves from the first to those
TTFT_AIM = 0.95  # of the limit, leaving the rest for the prediction's error
TTFT_HOPE = 1.15  # of the limit, up to which that error leaves a chance
KV_AIM = 0.95  # of the cache, leaving the rest for outputs, since a full one preempts
END_RISK = 0.3  # the most that waiting and a busy replica may add to a request's own chance of ending too late
SPARE = 0.6  # the share of a higher class's limits, and of the KV cache, that a lower class may fill
PATIENCE = 0.3  # size-blind: arrivals are late once the head of the queue has waited this share of its time
UNSHED_WAIT = 300.0  # stands for the timeout of what would have been shed: half the true one, so that none starves
FORCED = 0.9  # of the queue's timeout, after which a late request goes where it harms least, however much that is
FORCED_WORK = 1.0  # seconds of late prefill on a replica, past which it gets no more
LATE_DAMAGE = 1.0  # what a late request settles for halfway to being forced
DOOMED = 2.0  # times the backlog that can clear, at which those that wait are refused too
RETRY_SPREAD = 0.5  # jitter, as a share of the time until room is expected
REMATCH = 0.25  # seconds for which a held request's cache matches are reused
SHORTLIST = 4  # in a large fleet only this many likely replicas, and as many drawn at random, are looked at each time
COMPARED = 3  # qualifying replicas whose damage is compared
AS_LONG = 0.9  # a stall this near to one that did too much damage is not tried
LOOSE_TTFT, LOOSE_TPOT = 10.0, 0.1  # seconds that scale a score where there is no tighter limit
ALIKE = 1.25  # replicas whose speeds differ by less are taken to be the same
HARMLESS_AGE = 0.5  # a late request served before this found time that was truly spare
CROWDING, FEW = 0.15, 16  # the weight of its share of requests, once they are more than a few: costs miss some effects
UNWANTED = 1.0  # seconds of idleness after which a replica takes a late request however scarce time is
MISSING = 0.15  # the share of a replica's requests that must have missed to prove it overloaded
TIE = 1e-6  # the most that chance adds to a score

TOO_LONG = Refusal(
    "slo_unreachable", "This request cannot meet its latency limit, and the fleet has no time to spare for late ones."
)
NO_SLACK = Refusal("no_slack", "No replica could start this request in time without making others miss their limits.")
NO_KV = Refusal("kv_full", "No replica had room for this request in its KV cache in time.")
BEHIND = Refusal("queue_slow", "The queue is too slow for this request to start within its latency limit.")
_WAIT = Hold(NO_SLACK)

Option = tuple[float, float, float, float, Outlook]  # score before damage, damage allowed, stall, step with it, where
_SCORE = itemgetter(0)


class Slack:
    serves_late = True

    def __init__(self, context: Context) -> None:
        assert isinstance(context.predictor, Engines)
        self._context, self._engines = context, context.predictor
        self._lmetric = Lmetric(context)
        self._pressures: defaultdict[int, Pressure] = defaultdict(Pressure)  # by priority

    def pick(self, request: Request, replicas: list[Replica], ahead: Request | None, now: float) -> Decision:
        settings = self._context.settings
        if not (request.slo or settings.slo_for(request.model, None) or any(c.slo for c in settings.classes.values())):
            return self._lmetric.choose(request, replicas)
        track = self._engines.track(request)
        pressure = self._pressures[track.priority]
        pressure.advance(now, len(replicas))
        if now - track.matched > REMATCH:
            track.matched, track.uncached = now, {}
        if len(replicas) > 2 * SHORTLIST:
            replicas = self._shortlist(track, replicas)
        outlooks = [self._engines.outlook(replica) for replica in replicas]
        for outlook in outlooks:
            outlook.look(now)
        if not track.work:
            track.work = min([outlook.work(track, _uncached(track, outlook.replica)) for outlook in outlooks])
            pressure.offered(0.0 if request.retries else track.work, track.slo.e2e or 0.0)
            if request.retries and track.slo and pressure.scarcity == 1:
                track.late, track.hold = True, Hold(NO_SLACK, late=True)  # its caller has waited already
        if not track.late:
            if decision := self._pick_timely(track, outlooks, pressure, ahead, now):
                return decision
            track.late = True
            track.wait_in(None)
        return self._pick_late(track, outlooks, pressure, now)

    def _pick_timely(
        self, track: Track, outlooks: list[Outlook], pressure: Pressure, ahead: Request | None, now: float
    ) -> Decision | None:
        """None if it is late, with the reason in its `hold`."""
        why = BEHIND
        if ahead and self._context.settings.shedding == "size-blind":
            if self._keeps_place(track, ahead, now) and _has_time(track, outlooks, pressure, now):
                return _hold(track, pressure)
        else:
            age = self._age(track, now)
            options, hopeful = self._options(track, outlooks, pressure, age, now)
            if chosen := _best(track, options, pressure):
                pressure.sent(track.work)
                return chosen.replica
            if age >= 1 and not track.slo:  # it is good whenever it is served
                return self._lmetric.choose(track.request, [outlook.replica for outlook in outlooks])
            if hopeful and age < 1 and _busy(outlooks) and _has_time(track, outlooks, pressure, now):
                return _hold(track, pressure)
            if not _has_time(track, outlooks, pressure, track.arrived):
                why = TOO_LONG
            else:
                why = NO_SLACK if any(_kv_fits(track, outlook, KV_AIM) for outlook in outlooks) else NO_KV
        pressure.went_late(lost=why is not TOO_LONG)
        track.hold = Hold(why, late=True)
        return None

    def _options(
        self, track: Track, outlooks: list[Outlook], pressure: Pressure, age: float, now: float
    ) -> tuple[list[Option], bool]:
        """Where it could be good if sent now; and whether it could anywhere, for all the prefill that is ahead."""
        scarcity, queued = pressure.scarcity, pressure.held.work / pressure.replicas
        others = pressure.held.requests - (track.request.placement.entered < now)
        in_time, hopeful, urgency = [], False, 1.0
        for outlook in outlooks:
            stall, wait, step = outlook.forecast(track, _uncached(track, outlook.replica), others)
            hopeful |= now + outlook.backlog < track.arrived + track.first_limit
            used = _time_used(track, outlook, pressure, now + wait, step)
            if used <= (TTFT_AIM if scarcity == 1 else TTFT_HOPE):
                in_time.append((outlook, stall, wait, step, min((TTFT_HOPE - used) / (TTFT_HOPE - TTFT_AIM), 1.0)))
                urgency = min(
                    urgency, _time_used(track, outlook, pressure, now + wait + queued + 2 * step, step) / TTFT_AIM
                )
        urgency, options = min(max(urgency, age), 1.0), []
        most = CALM_DAMAGE + scarcity * (PRESSED_DAMAGE - CALM_DAMAGE)
        for outlook, stall, wait, step, chance in in_time:
            excused = _unproven(track, outlook, age)
            strict = age < 1 and (urgency < 1 or scarcity == 1)
            if self._has_room(track, outlook, wait, step, strict=strict, now=now):
                allowed = inf if excused else LEAST_DAMAGE + (chance * most - LEAST_DAMAGE) * urgency**URGENCY
                victims = pressure.rate * _blocked(track, outlook, outlooks, stall) if track.grows else 0.0
                score = self._score(track, outlook, outlooks) + 1 - chance + victims
                options.append((score, allowed - victims, stall, step, outlook))
        if in_time and not options:
            pressure.cramp()
        return options, hopeful

    def _pick_late(self, track: Track, outlooks: list[Outlook], pressure: Pressure, now: float) -> Decision:
        placement, settings = track.request.placement, self._context.settings
        if placement.tried or not _busy(outlooks):
            pressure.served_late(track.work)
            return self._lmetric.choose(track.request, [outlook.replica for outlook in outlooks])
        waits, age, sheds = placement.hold.late, self._age(track, now), settings.shedding != "none"
        before = pressure.late.work - waits * track.work
        doomed = before > (DOOMED if waits else 1.0) * pressure.clears(self._longest_wait(track))
        if doomed and not sheds and settings.timeout_for(track.request.service_class) is None:
            age *= QUEUE_TIMEOUT / UNSHED_WAIT
        if not (doomed and waits and sheds):
            allowed = LEAST_DAMAGE + LATE_DAMAGE * age / (1 - age) if age < 1 else inf
            if chosen := self._least_harm(track, outlooks, pressure, allowed - pressure.displaced(track.work), now):
                pressure.served_late(track.work if age < HARMLESS_AGE else 0.0)
                return chosen.replica
        if doomed and sheds:
            # An overload is likely to go on for as long again as it has lasted.
            room_in = min(max(now - pressure.since, before / pressure.replicas, 1.0), QUEUE_TIMEOUT)
            retry_after = room_in * (1 + RETRY_SPREAD * self._context.random.random())
            return (track.hold.why or NO_SLACK)._replace(retry_after=retry_after)
        track.wait_in(pressure.late)
        return track.hold

    def _least_harm(
        self, track: Track, outlooks: list[Outlook], pressure: Pressure, allowed: float, now: float
    ) -> Outlook | None:
        """For a late request. Harm is its damage, and the arrivals that would find every replica blocked."""
        options = []
        for outlook in outlooks:
            if allowed < 0 and (outlook.timeline.requests or now - outlook.timeline.idle_since < UNWANTED):
                continue
            stall, wait, step = outlook.forecast(track, _uncached(track, outlook.replica), 0)
            if allowed == inf:
                if sum([other.prefill for other in outlook.timeline.starting if other.late]) > FORCED_WORK:
                    continue
            elif not self._has_room(track, outlook, wait, step, strict=True, now=now):
                continue
            victims = pressure.rate * _blocked(track, outlook, outlooks, stall)
            options.append(
                (self._score(track, outlook, outlooks) + victims, max(allowed, 0.0) - victims, stall, step, outlook)
            )
        return _best(track, options, pressure)

    def _longest_wait(self, track: Track) -> float:
        settings = self._context.settings
        if (timeout := settings.timeout_for(track.request.service_class)) is not None:
            return timeout
        return max(QUEUE_TIMEOUT, track.slo.ttft or track.slo.e2e or 0.0)

    def _age(self, track: Track, now: float) -> float:
        """How much of its wait is gone; at 1 it is sent or refused."""
        return (now - track.request.placement.entered) / (FORCED * self._longest_wait(track) or inf)

    def _shortlist(self, track: Track, replicas: list[Replica]) -> list[Replica]:
        ranked = sorted(replicas, key=lambda r: (r.pending + _uncached(track, r)) * (len(r.carried) + 1))
        return ranked[:SHORTLIST] + self._context.random.sample(ranked[SHORTLIST:], SHORTLIST)

    def _keeps_place(self, track: Track, ahead: Request, now: float) -> bool:
        placement, since, slo = track.request.placement, ahead.placement.entered, self._engines.track(ahead).slo
        patience = PATIENCE * min(slo.ttft or slo.e2e or inf, ahead.placement.deadline - since)
        return placement.entered < now or bool(placement.tried) or now - since <= patience

    def _score(self, track: Track, outlook: Outlook, outlooks: list[Outlook]) -> float:
        """What sending it there takes from the replica.

        All are priced by the costs of the best known, so that errors of learning unbalance nothing. One counts as
        slower or faster only if it plainly is, and never while it is idle, since only work shows whether it still is.
        """
        timeline, own = outlook.timeline, outlook.timeline.cost
        cost, inflight = outlooks[0].timeline.cost, 0
        for each in outlooks:
            inflight += each.replica.inflight
            if each.timeline.cost.observations > cost.observations:
                cost = each.timeline.cost
        pace = own.pace_against(cost) if own.observations >= SETTLED and timeline.requests else 1.0
        size = track.prompt_tokens
        ahead = timeline.backlog(outlook.now) * cost.prefill(size, size) / own.prefill(size, size)
        busy = cost.prefill(size, _uncached(track, outlook.replica)) + ahead
        step = cost.step(timeline.context + size, timeline.sequences + track.choices)
        score = busy / min(track.slo.ttft or track.first_limit, LOOSE_TTFT) + step / min(track.pace, LOOSE_TPOT)
        score *= timeline.stretch * (1.0 if 1 / ALIKE < pace < ALIKE else pace)
        score += CROWDING * outlook.replica.inflight / (inflight / len(outlooks) + FEW)
        return score + TIE * self._context.random.random()

    def _has_room(self, track: Track, outlook: Outlook, wait: float, step: float, *, strict: bool, now: float) -> bool:
        """Unless `strict`, the margins and the limits that are only inferred give way."""
        if not outlook.timeline.requests:
            return True
        if strict and not (
            _kv_fits(track, outlook, KV_AIM)
            and outlook.room.has_slots(track.choices, now)
            and (step <= track.pace or outlook.step_alone(track) > track.pace)  # one beyond reach holds nothing back
        ):
            return False
        settings = self._context.settings
        # A lower class stays well inside the limits of each higher one, whose next request may come at any time.
        return not settings.classes or all(
            wait <= SPARE * (slo.ttft or inf) and step <= SPARE * (slo.tpot or inf) and _kv_fits(track, outlook, SPARE)
            for name in (None, *settings.classes)
            if settings.class_of(name).priority < track.priority and (slo := settings.slo_for(track.model, name))
        )


def _hold(track: Track, pressure: Pressure) -> Hold:
    track.wait_in(pressure.held)
    pressure.contend()
    return _WAIT


def _best(track: Track, options: list[Option], pressure: Pressure) -> Outlook | None:
    """The lowest score with damage, of those where it is allowed. Damage is dear, so the likeliest are tried first."""
    options.sort(key=_SCORE)
    best, best_score, compared = None, inf, 0
    for score, allowed, stall, step, outlook in options:
        if score >= best_score or compared == COMPARED:
            break
        too_long, too_much = outlook.too_long.get(track.priority) or (inf, inf)
        if allowed < 0 or (stall > AS_LONG * too_long and allowed < too_much):
            continue
        enough = min(allowed, best_score - score)
        damage = outlook.damage(track, _uncached(track, outlook.replica), stall, step, enough, pressure)
        if damage <= enough:
            best, best_score = outlook, score + damage
        elif damage > allowed and stall < too_long:
            outlook.too_long[track.priority] = stall, damage
        compared += best is not None
    return best


def _uncached(track: Track, replica: Replica) -> int:
    return track.uncached.get(replica) or track.uncached.setdefault(replica, replica.uncached(track.request))


def _busy(outlooks: list[Outlook]) -> bool:
    return any(outlook.timeline.requests for outlook in outlooks)


def _kv_fits(track: Track, outlook: Outlook, share: float) -> bool:
    return outlook.kv_used + track.prompt_tokens <= share * (outlook.replica.kv_tokens or inf)


def _unproven(track: Track, outlook: Outlook, age: float) -> bool:
    """Whether damage that is only predicted, while the replica's requests end well, would cost it all.

    Waiting uses up an E2E limit and spares others little, and a request with no deadline is good whenever it is sent.
    """
    if outlook.missed > MISSING:
        return False
    return not (track.slo.ttft or track.slo.tpot) if track.slo.e2e else age >= 1 and not track.slo.ttft


def _has_time(track: Track, outlooks: list[Outlook], pressure: Pressure, now: float) -> bool:
    """Whether some replica could still serve it well, were nothing else in the way."""
    for outlook in outlooks:
        first = now + outlook.least_wait(track, _uncached(track, outlook.replica))
        if _time_used(track, outlook, pressure, first, outlook.step_alone(track)) <= TTFT_AIM:
            return True
    return False


def _time_used(track: Track, outlook: Outlook, pressure: Pressure, first: float, step: float) -> float:
    """How much of its leeway is gone if its first token comes at `first` and the rest `step` apart; 1 is all."""
    used = (first - track.arrived) / track.first_limit
    if track.banks_ttft and track.slo.ttft:  # one that starts in debt can afford no stall, and shuts others out
        used = pressure.scarcity * (first - track.arrived) / track.slo.ttft
    weight = pressure.strain * (not _unproven(track, outlook, 0.0)) if track.slo.e2e else track.banks_ttft
    if used > TTFT_HOPE or not weight:
        return used
    at_best = outlook.end_risk(track, track.arrived, outlook.step_alone(track))
    return max(used, weight * TTFT_AIM * (outlook.end_risk(track, first, step) - at_best) / END_RISK)


def _blocked(track: Track, chosen: Outlook, outlooks: list[Outlook], stall: float) -> float:
    """Seconds more in which no replica could start another request in time, less what an idle pool would have."""
    limit = track.request.slo.ttft or track.first_limit
    elsewhere = min([outlook.backlog for outlook in outlooks if outlook is not chosen], default=inf)
    more = min(elsewhere, chosen.backlog + stall) - max(min(elsewhere, chosen.backlog), limit)
    return max(more - (max(stall - limit, 0.0) if len(outlooks) == 1 else 0.0), 0.0)
