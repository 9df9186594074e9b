"""Hold a request until its prefill fits into the time that some replica's streams have banked.

Sending a request does *damage*: the expected number of other requests that it turns bad. One that can still be good
waits for a replica and a moment with little, and settles for more as its time runs out. One that cannot is *late*: it
waits behind the others, and is refused only if the late backlog will not clear. With no SLO it places as `lmetric`.
Before all that, a session's turn may have to wait for room in a cache, and is then served on that replica.
"""

from collections import defaultdict

from gateway.core.policy import Context, Decision
from gateway.core.replica import Replica
from gateway.core.request import Hold, Request
from gateway.policies.lmetric import Lmetric
from gateway.policies.slack.engines import Engines
from gateway.policies.slack.late import Late
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.sessions import SessionAdmission
from gateway.policies.slack.timely import NO_SLACK, Timely
from gateway.policies.slack.track import Track

REMATCH = 0.25  # seconds for which a held request's cache matches are reused
SHORTLIST = 4  # in a large fleet only this many likely replicas, and as many drawn at random, are looked at each time


class Slack:
    serves_late = True

    def __init__(self, context: Context) -> None:
        assert isinstance(context.predictor, Engines)
        self._context, self._engines = context, context.predictor
        self._lmetric = Lmetric(context)
        self._pressures: defaultdict[int, Pressure] = defaultdict(Pressure)  # by priority
        self._timely, self._late = Timely(context, self._engines), Late(context)
        self._sessions = SessionAdmission(context, self._engines.residents)

    def pick(self, request: Request, replicas: list[Replica], ahead: Request | None, now: float) -> Decision:
        settings, home = self._context.settings, self._sessions.admit(request, replicas, ahead, now)
        if isinstance(home, Hold):
            track = self._engines.track(request)
            track.late = True
            track.wait_in(None)
            return home
        if not (request.slo or settings.slo_for(request.model, None) or any(c.slo for c in settings.classes.values())):
            return home or self._lmetric.choose(request, replicas)
        track = self._engines.track(request)
        pressure = self._pressures[track.priority]
        pressure.advance(now, len(replicas))
        if now - track.matched > REMATCH:
            track.rematch(now)
        if home:
            replicas = [home]
        elif len(replicas) > 2 * SHORTLIST:
            replicas = self._shortlist(track, replicas)
        outlooks = [self._engines.outlook(replica) for replica in replicas]
        for outlook in outlooks:
            outlook.look(now)
        if not track.work:
            track.work, track.least_prefill = min(
                [outlook.work(track, track.uncached(outlook.replica)) for outlook in outlooks]
            )
            pressure.offered(0.0 if request.retries else track.work, track.slo.e2e or 0.0)
            if request.retries and track.slo and pressure.scarcity == 1:
                track.late, track.hold = True, Hold(NO_SLACK, late=True)  # its caller has waited already
        if not track.late and (decision := self._timely.pick(track, outlooks, pressure, ahead, now)):
            return decision
        return home or self._late.pick(track, outlooks, pressure, now)

    def _shortlist(self, track: Track, replicas: list[Replica]) -> list[Replica]:
        ranked = sorted(replicas, key=lambda r: (r.pending + track.uncached(r)) * (len(r.carried) + 1))
        return ranked[:SHORTLIST] + self._context.random.sample(ranked[SHORTLIST:], SHORTLIST)
