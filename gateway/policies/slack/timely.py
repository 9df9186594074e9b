"""Where and when a request that can still be good is sent, and when it no longer can be."""

from math import inf

from gateway.core.policy import Context, Decision
from gateway.core.request import Hold, Refusal, Request
from gateway.policies.lmetric import Lmetric
from gateway.policies.slack.engines import Engines
from gateway.policies.slack.fit import KV_AIM, has_room, kv_fits
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.scoring import Option, best, blocked, busy, score
from gateway.policies.slack.track import Track
from gateway.policies.slack.triage import Triage

FED = 0.2  # of a TTFT limit. With more prefill than that on a replica, the rest waits here, where it can be reordered
LEAST_DAMAGE = 0.03  # requests, which one with time to spare may cost
PRESSED_DAMAGE = 0.1  # and one at its last moment, when others are being lost and misses would breed misses
CALM_DAMAGE = 0.6  # and else: almost what its own loss would cost
URGENCY = 3.0  # the power of its time used by which it moves from the first to those
TTFT_AIM = 0.95  # of the limit, leaving the rest for the prediction's error
TTFT_HOPE = 1.15  # of the limit, up to which that error leaves a chance
END_RISK = 0.3  # the most that waiting and a busy replica may add to a request's own chance of ending too late
PATIENCE = 0.3  # size-blind: arrivals are late once the head of the queue has waited this share of its time
MISSING = 0.15  # the share of a replica's requests that must have missed to prove it overloaded
STRAINED = 0.3  # and under an E2E limit the strain, since long answers miss that at any load

TOO_LONG = Refusal(
    "slo_unreachable", "This request cannot meet its latency limit, and the fleet has no time to spare for late ones."
)
NO_SLACK = Refusal("no_slack", "No replica could start this request in time without making others miss their limits.")
NO_KV = Refusal("kv_full", "No replica had room for this request in its KV cache in time.")
BEHIND = Refusal("queue_slow", "The queue is too slow for this request to start within its latency limit.")
_WAIT = Hold(NO_SLACK)


class Timely:
    def __init__(self, context: Context, engines: Engines) -> None:
        self._context, self._engines, self._lmetric = context, engines, Lmetric(context)
        self._triages: dict[Pressure, Triage] = {}

    def pick(
        self, track: Track, outlooks: list[Outlook], pressure: Pressure, ahead: Request | None, now: float
    ) -> Decision | None:
        """None if it is late, with the reason in its `hold`."""
        why = BEHIND
        if ahead and self._context.settings.shedding == "size-blind":
            if self._keeps_place(track, ahead, now) and _has_time(track, outlooks, pressure, now):
                return self._hold(track, outlooks, pressure)
        else:
            age = track.age(self._context.settings, now)
            options, hopeful = self._options(track, outlooks, pressure, age, now)
            if chosen := best(track, options, pressure):
                # One whose first token is not seen is held only so as not to overtake those that are.
                limit = min(track.first_limit, (track.request.slo.ttft if ahead else None) or inf)
                if age < 1 and chosen.fed(FED * limit):
                    return self._hold(track, outlooks, pressure)
                pressure.sent(track.work)
                return chosen.replica
            if age >= 1 and not track.slo:  # it is good whenever it is served
                return self._lmetric.choose(track.request, [each.replica for each in outlooks])
            if hopeful and age < 1 and busy(outlooks) and _has_time(track, outlooks, pressure, now):
                return self._hold(track, outlooks, pressure)
            if not _has_time(track, outlooks, pressure, track.arrived):
                why = TOO_LONG
            else:
                why = NO_SLACK if any(kv_fits(track, outlook, KV_AIM) for outlook in outlooks) else NO_KV
        _give_up(track, pressure, why)
        return None

    def _hold(self, track: Track, outlooks: list[Outlook], pressure: Pressure) -> Hold | None:
        pressure.contend()
        if track.backlog is None and self._context.settings.shedding != "size-blind":
            triage = self._triages.get(pressure) or self._triages.setdefault(pressure, Triage(pressure))
            if largest := triage.join(track, sum([each.backlog for each in outlooks]) / len(outlooks)):
                _give_up(largest, pressure, NO_SLACK)
        else:
            track.wait_in(pressure.held)
        return None if track.late else _WAIT

    def _options(
        self, track: Track, outlooks: list[Outlook], pressure: Pressure, age: float, now: float
    ) -> tuple[list[Option], bool]:
        """Where it could be good if sent now; and whether it could anywhere, for all the prefill that is ahead."""
        scarcity, queued = pressure.scarcity, pressure.held.work / pressure.replicas
        others = pressure.held.requests - (track.request.placement.entered < now)
        in_time, hopeful, urgency = [], False, 1.0
        for outlook in outlooks:
            stall, wait, step = outlook.forecast(track, track.uncached(outlook.replica), others)
            hopeful |= now + outlook.backlog < track.arrived + track.first_limit
            used = _time_used(track, outlook, pressure, now + wait, step)
            if used <= (TTFT_AIM if scarcity == 1 else TTFT_HOPE):
                in_time.append((outlook, stall, wait, step, min((TTFT_HOPE - used) / (TTFT_HOPE - TTFT_AIM), 1.0)))
                urgency = min(
                    urgency, _time_used(track, outlook, pressure, now + wait + queued + 2 * step, step) / TTFT_AIM
                )
        urgency, options = min(max(urgency, age), 1.0), []
        blame = 0.0 if not scarcity or pressure.held.dwarfs(track.request.tenant) else scarcity
        most = CALM_DAMAGE + blame * (PRESSED_DAMAGE - CALM_DAMAGE)
        strict = age < 1 and (urgency < 1 or scarcity == 1)
        for outlook, stall, wait, step, chance in in_time:
            excused = _unproven(track, outlook, pressure, age)
            if has_room(track, outlook, wait, step, self._context.settings, strict=strict):
                allowed = inf if excused else LEAST_DAMAGE + (chance * most - LEAST_DAMAGE) * urgency**URGENCY
                victims = pressure.rate * blocked(track, outlook, outlooks, stall) if track.grows else 0.0
                rank = score(track, outlook, outlooks, self._context.random) + 1 - chance + victims
                options.append((rank, allowed - victims, stall, step, outlook))
        if in_time and not options:
            pressure.cramp()
        return options, hopeful

    def _keeps_place(self, track: Track, ahead: Request, now: float) -> bool:
        placement, since, slo = track.request.placement, ahead.placement.entered, self._engines.track(ahead).slo
        patience = PATIENCE * min(slo.ttft or slo.e2e or inf, ahead.placement.deadline - since)
        return placement.entered < now or bool(placement.tried) or now - since <= patience


def _give_up(track: Track, pressure: Pressure, why: Refusal) -> None:
    pressure.went_late(lost=why is not TOO_LONG)
    track.late, track.hold = True, Hold(why, late=True)
    track.wait_in(None)


def _unproven(track: Track, outlook: Outlook, pressure: Pressure, age: float) -> bool:
    """Whether damage that is only predicted, while the replica's requests end well, would cost it all.

    Waiting uses up an E2E limit and spares others little, and a request with no deadline is good whenever it is sent.
    """
    if not track.slo.e2e:
        return age >= 1 and not track.slo.ttft and outlook.missed <= MISSING
    return not (track.slo.ttft or track.slo.tpot or (outlook.missed > MISSING and pressure.strain > STRAINED))


def _has_time(track: Track, outlooks: list[Outlook], pressure: Pressure, now: float) -> bool:
    """Whether some replica could still serve it well, were nothing else in the way."""
    for outlook in outlooks:
        first = now + outlook.least_wait(track, track.uncached(outlook.replica))
        if _time_used(track, outlook, pressure, first, outlook.step_alone(track)) <= TTFT_AIM:
            return True
    return False


def _time_used(track: Track, outlook: Outlook, pressure: Pressure, first: float, step: float) -> float:
    """How much of its leeway is gone if its first token comes at `first` and the rest `step` apart; 1 is all."""
    used = (first - track.arrived) / track.first_limit
    if track.banks_ttft and track.slo.ttft:  # one that starts in debt can afford no stall, and shuts others out
        used = pressure.scarcity * (first - track.arrived) / track.slo.ttft
    weight = pressure.strain * (not _unproven(track, outlook, pressure, 0.0)) if track.slo.e2e else track.banks_ttft
    if used > TTFT_HOPE or not weight or not (risk := outlook.end_risk(track, first, step)):
        return used
    at_best = outlook.end_risk(track, track.arrived, outlook.step_alone(track))
    return max(used, weight * TTFT_AIM * (risk - at_best) / END_RISK)
