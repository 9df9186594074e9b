"""Hold a request until its prefill fits into the time that some replica's streams have banked.

A replica qualifies if the request would meet its own limits there, the engine has room for it, and the damage (the
expected number of other requests turned bad) is small. A request that can no longer meet its limits is *late*, and is
served only with time that nothing else wants. With no SLO there is nothing to protect, and it places as `lmetric`.
"""

from math import inf
from operator import itemgetter

from gateway.core.policy import Context, Decision
from gateway.core.replica import Replica
from gateway.core.request import Hold, Refusal, Request
from gateway.policies.lmetric import Lmetric
from gateway.policies.slack.engines import Engines
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.track import Track

MAX_DAMAGE = 0.1  # requests. With none allowed too little is sent; with more, misses breed misses
TTFT_AIM = 0.95  # of the limit, leaving the rest for the prediction's error
KV_AIM = 0.95  # of the cache, leaving the rest for outputs, since a full one preempts
E2E_RISK = 0.3  # the most that waiting and a busy replica may add to a request's own chance of missing its E2E limit
SPARE = 0.6  # the share of a higher class's limits, and of the KV cache, that a lower class may fill
PATIENCE = 0.3  # size-blind: arrivals are refused once the head of the queue has waited this share of its time
MAX_VICTIMS = 0.5  # requests expected to arrive and miss while a late one blocks the last free replica
UNWANTED = 1.0  # seconds of idleness after which a replica takes a late request even so
REMATCH = 0.25  # seconds for which a held request's cache matches are reused
SHORTLIST = 4  # in a large fleet only this many likely replicas, and as many drawn at random, are looked at each time
COMPARED = 3  # qualifying replicas whose damage is compared
AS_LONG = 0.9  # a stall this near to one that did too much damage is not tried
LOOSE_TTFT, LOOSE_TPOT = 10.0, 0.1  # seconds that scale a score where there is no tighter limit
TIE = 1e-6  # the most that chance adds to a score

TOO_LONG = Refusal(
    "slo_unreachable", "This request cannot meet its latency limit on any replica, and would make others miss theirs."
)
NO_SLACK = Refusal("no_slack", "No replica could start this request in time without making others miss their limits.")
NO_KV = Refusal("kv_full", "No replica had room for this request in its KV cache in time.")
BEHIND = Refusal("queue_slow", "The queue is too slow for this request to start within its latency limit.")
_WAIT = Hold(NO_SLACK)

Option = tuple[float, float, float, Outlook]  # score before damage, stall, step with it, where
_SCORE = itemgetter(0)


class Slack:
    def __init__(self, context: Context) -> None:
        assert isinstance(context.predictor, Engines)
        self._context, self._engines = context, context.predictor
        self._lmetric = Lmetric(context)
        self._pressure = Pressure()

    def pick(self, request: Request, replicas: list[Replica], ahead: Request | None, now: float) -> Decision:
        settings = self._context.settings
        if not (request.slo or settings.slo_for(request.model, None) or any(c.slo for c in settings.classes.values())):
            return self._lmetric.choose(request, replicas)
        track = self._engines.track(request)
        if now - track.matched > REMATCH:
            track.matched, track.uncached = now, {}
        if len(replicas) > 2 * SHORTLIST:
            replicas = self._shortlist(track, replicas)
        outlooks = list(map(self._engines.outlook, replicas))
        if track.late:
            return self._pick_late(track, outlooks, ahead, now)
        if ahead and settings.shedding == "size-blind":
            return self._keep_in_line(request, ahead, now)
        if chosen := self._best(track, outlooks, now):
            self._pressure.placed.append(now)
            return chosen.replica
        if _busy(outlooks) and _has_time(track, outlooks, now):
            return _WAIT
        track.late, track.why = True, TOO_LONG
        if now > request.placement.entered:
            self._pressure.lost = now
            track.why = NO_SLACK if any(_kv_fits(track, outlook, KV_AIM) for outlook in outlooks) else NO_KV
        return self._pick_late(track, outlooks, ahead, now)

    def _shortlist(self, track: Track, replicas: list[Replica]) -> list[Replica]:
        ranked = sorted(replicas, key=lambda r: (r.pending + _uncached(track, r)) * (len(r.carried) + 1))
        return ranked[:SHORTLIST] + self._context.random.sample(ranked[SHORTLIST:], SHORTLIST)

    def _keep_in_line(self, request: Request, ahead: Request, now: float) -> Decision:
        since = ahead.placement.entered
        patience = PATIENCE * min(self._engines.track(ahead).first_limit, ahead.placement.deadline - since)
        if request.placement.entered < now or request.placement.tried or now - since <= patience:
            return _WAIT
        self._pressure.lost = now
        return BEHIND

    def _pick_late(self, track: Track, outlooks: list[Outlook], ahead: Request | None, now: float) -> Decision:
        if track.request.placement.tried or not _busy(outlooks):
            return self._lmetric.choose(track.request, [outlook.replica for outlook in outlooks])
        pressed, spare = self._pressure.high(now), outlooks
        if pressed or ahead:
            # A replica that stays idle under pressure is one believed slow, and only work shows whether it still is.
            spare = [o for o in outlooks if not o.timeline.requests and now - o.timeline.idle_since > UNWANTED]
        chosen = self._best(track, spare, now)
        if chosen and self._pressure.rate(now) * _all_blocked_for(track, chosen, outlooks, now) <= MAX_VICTIMS:
            return chosen.replica
        return track.why if pressed and track.why else Hold(track.why, late=True)

    def _best(self, track: Track, outlooks: list[Outlook], now: float) -> Outlook | None:
        """The qualifying replica with the lowest score. Damage is dear to compute, so the likeliest are tried first."""
        others_held = len(self._context.queue) - 1
        options = [option for outlook in outlooks if (option := self._option(track, outlook, others_held, now))]
        options.sort(key=_SCORE)
        best, best_score, compared = None, inf, 0
        for score, stall, step, outlook in options:
            if score >= best_score or compared == COMPARED:
                break
            enough = min(MAX_DAMAGE, best_score - score)
            damage = outlook.damage(track, stall, step, enough)
            if damage <= enough:
                best, best_score = outlook, score + damage
            elif damage > MAX_DAMAGE:
                outlook.too_long[track.priority] = stall
            compared += best is not None
        return best

    def _option(self, track: Track, outlook: Outlook, others_held: int, now: float) -> Option | None:
        """None unless the engine has room for it and it would meet its own limits there."""
        outlook.look(now)
        stall, wait, step = outlook.forecast(track, _uncached(track, outlook.replica), others_held)
        if stall > AS_LONG * outlook.too_long.get(track.priority, inf):
            return None
        if not track.late and not _on_time(track, outlook, now + wait, step):
            return None
        if outlook.timeline.requests and not (
            _kv_fits(track, outlook, KV_AIM)
            and outlook.room.has_slots(track.choices, now)
            and (step <= track.pace or outlook.step_alone(track) > track.pace)  # one beyond reach holds nothing back
            and (not self._context.settings.classes or self._leaves_room(track, outlook, wait, step))
        ):
            return None
        score = stall / min(track.first_limit, LOOSE_TTFT) + step / min(track.pace, LOOSE_TPOT)
        return score + TIE * self._context.random.random(), stall, step, outlook

    def _leaves_room(self, track: Track, outlook: Outlook, wait: float, step: float) -> bool:
        """A lower class stays well inside the limits of each higher one, whose next request may come at any time."""
        settings = self._context.settings
        return all(
            wait <= SPARE * (slo.ttft or inf) and step <= SPARE * (slo.tpot or inf) and _kv_fits(track, outlook, SPARE)
            for name in (None, *settings.classes)
            if settings.class_of(name).priority < track.priority and (slo := settings.slo_for(track.model, name))
        )


def _uncached(track: Track, replica: Replica) -> int:
    return track.uncached.get(replica) or track.uncached.setdefault(replica, replica.uncached(track.request))


def _busy(outlooks: list[Outlook]) -> bool:
    return any(outlook.timeline.requests for outlook in outlooks)


def _kv_fits(track: Track, outlook: Outlook, share: float) -> bool:
    return outlook.kv_used + track.prompt_tokens <= share * (outlook.replica.kv_tokens or inf)


def _has_time(track: Track, outlooks: list[Outlook], now: float) -> bool:
    """Whether some replica could still serve it well, were nothing else in the way."""
    return any(
        _on_time(track, o, now + o.least_wait(track, _uncached(track, o.replica)), o.step_alone(track))
        for o in outlooks
    )


def _on_time(track: Track, outlook: Outlook, first: float, step: float) -> bool:
    """Whether it would be good with its first token at `first` and the rest `step` apart."""
    if first > track.arrived + TTFT_AIM * track.first_limit:
        return False
    if not track.slo.e2e:
        return True
    at_best = outlook.e2e_risk(track, track.arrived, outlook.step_alone(track))
    return outlook.e2e_risk(track, first, step) <= at_best + E2E_RISK


def _all_blocked_for(track: Track, chosen: Outlook, outlooks: list[Outlook], now: float) -> float:
    """Seconds by which sending this one lengthens the time in which no replica could start another in time."""
    backlogs = {outlook: outlook.timeline.backlog(now) for outlook in outlooks}
    before = max(min(backlogs.values()), track.first_limit)
    backlogs[chosen] += chosen.timeline.cost.prefill(track.prompt_tokens, _uncached(track, chosen.replica))
    return max(min(backlogs.values()) - before, 0.0)
