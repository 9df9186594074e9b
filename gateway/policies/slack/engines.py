"""The model of all engines, kept up to date from the dispatcher's events."""

from collections import defaultdict

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.core.settings import Settings
from gateway.policies.slack.cost import Cost
from gateway.policies.slack.demand import Demand
from gateway.policies.slack.fit import KV_AIM, kv_fits
from gateway.policies.slack.lengths import Lengths
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.residents import Residents
from gateway.policies.slack.track import Track

# With another pool to go to, a request need take no chance here.
SURE_TTFT = 0.8  # of the limit
HARMLESS = 0.1  # requests that it may be expected to turn bad


class Engines:
    def __init__(self) -> None:
        self._lengths: defaultdict[str, Lengths] = defaultdict(Lengths)  # by model
        self.residents = Residents()
        self._demand: defaultdict[tuple[str, str], Demand] = defaultdict(Demand)  # by pool and model
        self._outlooks: dict[Replica, Outlook] = {}
        self._common: defaultdict[tuple[str, str], Cost] = defaultdict(Cost)  # by pool and model
        self._tracks: dict[Request, Track] = {}
        self._sent_to: dict[Request, Outlook] = {}

    def outlook(self, replica: Replica) -> Outlook:
        if replica not in self._outlooks:
            self._outlooks[replica] = Outlook(replica, self._common[replica.pool, min(replica.models, default="")])
        return self._outlooks[replica]

    def track(self, request: Request) -> Track:
        if request not in self._tracks:
            self._tracks[request] = Track(request, self._lengths[request.model])
        return self._tracks[request]

    def arrived(self, request: Request, now: float) -> None:
        self.residents.arrived(request, now)
        if not request.retries:
            self._demand[request.placement.pool, request.model].arrived(request, now)

    def sent(self, request: Request, replica: Replica, now: float) -> float:
        track = self.track(request)
        track.wait_in(None)
        track.sent, track.new_tokens = request.placement.sent, request.placement.new_tokens
        outlook = self._sent_to[request] = self.outlook(replica)
        timeline = outlook.timeline
        timeline.send(track, now)
        if request.remote:
            self.residents.arrived(request, now)
        self.residents.sent(request, replica)
        if not request.remote:
            self._demand[request.placement.pool, request.model].placed(request, timeline.cost)
        return track.expected - request.arrived + timeline.delays.usual

    def first_token(self, request: Request, now: float, told: tuple[float, float] | None = None) -> None:
        track, timeline = self._tracks[request], self._sent_to[request].timeline
        if told is None:
            timeline.first_token(track, now)
        elif track.first is None:
            track.progress.events = round(told[1] * track.choices / timeline.tokens_per_chunk)
            timeline.first_token(track, now)
            track.first = told[0]
            if track.stream:
                track.paced_from = track.first

    def ended(self, request: Request, now: float, output_tokens: int | None) -> None:
        track, outlook = self._tracks.pop(request, None), self._sent_to.pop(request, None)
        self.residents.ended(request, outlook.timeline.cost if outlook else None, output_tokens, now)
        if track:
            track.wait_in(None)
        if track and outlook:
            outlook.timeline.end(track, now, output_tokens)
            if output_tokens is not None and request.generates and not request.remote:
                track.lengths.add(output_tokens // request.choices)
                if outlook.timeline.timed(track, now):
                    outlook.judge(track, output_tokens / request.choices, now)

    def scraped(self, replica: Replica, now: float) -> None:
        if replica.gauges.load:
            self.outlook(replica).room.read(replica.gauges.load, now)

    def stalled(self, began: float, ended: float) -> None:
        for outlook in self._outlooks.values():
            outlook.timeline.blind_from, outlook.timeline.blind_until = began, ended

    def removed(self, replica: Replica) -> None:
        self._outlooks.pop(replica, None)
        self.residents.removed(replica)

    def resident_sessions(self, replica: Replica, now: float) -> int:
        return self.residents.count(replica, now)

    def decoding(self, request: Request) -> tuple[float, float] | None:
        track = self._tracks[request]
        return None if track.first is None else (track.first, self._sent_to[request].timeline.made(track))

    def in_time(self, request: Request, replica: Replica, now: float) -> bool:
        track, outlook = self.track(request), self.outlook(replica)
        outlook.look(now)
        stall, wait, step = outlook.forecast(track, new := replica.uncached(request), 0)
        doubt = 1 / outlook.timeline.sure_prefill - 1  # a forecast leaves out what is not yet sure
        wait += doubt * (outlook.backlog + stall)
        if now + wait - track.arrived > SURE_TTFT * track.first_limit or step > track.pace:
            return False
        return (
            kv_fits(track, outlook, KV_AIM)
            and outlook.damage(track, new, stall, step, HARMLESS, Pressure()) <= HARMLESS
        )

    def backlog(self, replica: Replica, now: float) -> float:
        return self.outlook(replica).timeline.backlog(now)

    def kv_used(self, replica: Replica, now: float) -> float:
        outlook = self.outlook(replica)
        outlook.timeline.advance(now)
        return outlook.room.kv_used

    def demand(self, settings: Settings, now: float, pool: str | None = None) -> dict[str, float]:
        total: defaultdict[str, float] = defaultdict(float)
        for (name, model), demand in self._demand.items():
            if pool in (None, name):
                total[model] += demand.replicas(now, self._lengths[model].mean, settings.slo_for(model, None).tpot)
        return dict(total)
