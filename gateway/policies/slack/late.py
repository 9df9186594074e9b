"""A request that cannot be good: served where and when it harms least, or refused if the backlog will not clear."""

from math import inf

from gateway.core.dispatcher import QUEUE_TIMEOUT
from gateway.core.policy import Context, Decision
from gateway.core.request import Hold, Refusal
from gateway.policies.lmetric import Lmetric
from gateway.policies.slack.fit import has_room
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.scoring import best, blocked, busy, score
from gateway.policies.slack.timely import LEAST_DAMAGE, NO_SLACK
from gateway.policies.slack.track import Track

FED = 0.1  # of a TTFT limit. A replica with more prefill than that queued takes no late request yet
UNSHED_WAIT = 300.0  # stands for the timeout of what would have been shed: half the true one, so that none starves
FORCED_WORK = 1.0  # seconds of late prefill on a replica, past which it gets no more, unless the pool is roomy
LATE_DAMAGE = 1.0  # what a late request settles for halfway to being forced
DOOMED = 2.0  # times the backlog that can clear, at which those that wait are refused too
HARMLESS_AGE = 0.5  # a late request served before this found time that was truly spare
UNWANTED = 1.0  # seconds of idleness after which a replica takes a late request however scarce time is


class Late:
    def __init__(self, context: Context) -> None:
        self._context, self._lmetric = context, Lmetric(context)

    def pick(self, track: Track, outlooks: list[Outlook], pressure: Pressure, now: float) -> Decision:
        placement, settings = track.request.placement, self._context.settings
        if placement.tried or not busy(outlooks):
            pressure.served_late(track.work)
            return self._lmetric.choose(track.request, [each.replica for each in outlooks])
        waits, age, sheds = placement.hold.late, track.age(settings, now), settings.shedding != "none"
        before = pressure.late.before(track.work, track.request.tenant, waits=waits)
        doomed = before > (DOOMED if waits else 1.0) * pressure.clears(track.longest_wait(settings))
        if doomed and not sheds and settings.timeout_for(track.request.service_class) is None:
            age *= QUEUE_TIMEOUT / UNSHED_WAIT
        if not (doomed and waits and sheds):
            allowed = LEAST_DAMAGE + LATE_DAMAGE * age / (1 - age) if age < 1 else inf
            if chosen := self._least_harm(track, outlooks, pressure, allowed - pressure.displaced(track.work), now):
                pressure.served_late(track.work if age < HARMLESS_AGE else 0.0)
                return chosen.replica
        if doomed and sheds:
            # An overload is likely to go on for as long again as it has lasted.
            return _refusal(track, max(now - pressure.since, before / pressure.replicas))
        if not waits:
            track.hold = Hold(_refusal(track, track.longest_wait(settings)), late=True)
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
            stall, wait, step = outlook.forecast(track, track.uncached(outlook.replica), 0)
            if allowed == inf:
                forced = sum([other.prefill for other in outlook.timeline.starting if other.late])
                if forced > FORCED_WORK and not pressure.roomy:
                    continue
            elif outlook.fed(FED * (track.request.slo.ttft or inf)) or not has_room(
                track, outlook, wait, step, self._context.settings, strict=True
            ):
                continue
            victims = pressure.rate * blocked(track, outlook, outlooks, stall)
            rank = score(track, outlook, outlooks, self._context.random) + victims
            options.append((rank, max(allowed, 0.0) - victims, stall, step, outlook))
        return best(track, options, pressure)


def _refusal(track: Track, room_in: float) -> Refusal:
    """With its jitter, the wait stays within what every SDK obeys."""
    return (track.hold.why or NO_SLACK)._replace(retry_after=min(max(room_in, 1.0), QUEUE_TIMEOUT))
