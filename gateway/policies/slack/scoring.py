"""Which of the replicas that could take a request should: the one where it costs least, with the damage it does."""

from math import inf
from operator import itemgetter
from random import Random

from gateway.policies.slack.cost import ALIKE, SETTLED
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.pressure import Pressure
from gateway.policies.slack.track import Track

LOOSE_TTFT, LOOSE_TPOT = 10.0, 0.1  # seconds that scale a score where there is no tighter limit
CROWDING, FEW = 0.15, 16  # the weight of its share of requests, once they are more than a few: costs miss some effects
TIE = 1e-6  # the most that chance adds to a score
COMPARED = 3  # qualifying replicas whose damage is compared
AS_LONG = 0.9  # a stall this near to one that did too much damage is not tried

Option = tuple[float, float, float, float, Outlook]  # score before damage, damage allowed, stall, step with it, where
_SCORE = itemgetter(0)


def score(track: Track, outlook: Outlook, outlooks: list[Outlook], random: Random) -> float:
    """What sending it there takes from the replica.

    All are priced by the costs that the pool has in common, so that errors of learning unbalance nothing. One counts as
    slower or faster only if it plainly is, and never while it is idle, since only work shows whether it still is.
    """
    timeline, own, cost = outlook.timeline, outlook.timeline.own, outlooks[0].timeline.common
    inflight = sum([each.replica.inflight for each in outlooks])
    pace = own.pace_against(cost) if timeline.cost is own and own.observations >= SETTLED and timeline.requests else 1.0
    size = track.prompt_tokens
    ahead = timeline.backlog_at(cost, outlook.now)
    prefill = cost.prefill(size, track.uncached(outlook.replica)) + ahead
    step = cost.step(timeline.context + size, timeline.sequences + track.choices)
    total = prefill / min(track.slo.ttft or track.first_limit, LOOSE_TTFT) + step / min(track.pace, LOOSE_TPOT)
    total *= timeline.stretch * (1.0 if 1 / ALIKE < pace < ALIKE else pace)
    total += CROWDING * outlook.replica.inflight / (inflight / len(outlooks) + FEW)
    return total + TIE * random.random()


def best(track: Track, options: list[Option], pressure: Pressure) -> Outlook | None:
    """The lowest score with damage, of those where it is allowed. Damage is dear, so the likeliest are tried first."""
    options.sort(key=_SCORE)
    chosen, lowest, compared = None, inf, 0
    for rank, allowed, stall, step, outlook in options:
        if rank >= lowest or compared == COMPARED:
            break
        too_long, too_much = outlook.too_long.get(track.priority) or (inf, inf)
        if allowed < 0 or (stall > AS_LONG * too_long and allowed < too_much):
            continue
        enough = min(allowed, lowest - rank)
        damage = outlook.damage(track, track.uncached(outlook.replica), stall, step, enough, pressure)
        if damage <= enough:
            chosen, lowest = outlook, rank + damage
        elif damage > allowed and stall < too_long:
            outlook.too_long[track.priority] = stall, damage
        compared += chosen is not None
    return chosen


def blocked(track: Track, chosen: Outlook, outlooks: list[Outlook], stall: float) -> float:
    """Seconds more in which no replica could start another request in time, less what an idle pool would have."""
    limit = track.request.slo.ttft or track.first_limit
    elsewhere = min([outlook.backlog for outlook in outlooks if outlook is not chosen], default=inf)
    more = min(elsewhere, chosen.backlog + stall) - max(min(elsewhere, chosen.backlog), limit)
    return max(more - (max(stall - limit, 0.0) if len(outlooks) == 1 else 0.0), 0.0)


def busy(outlooks: list[Outlook]) -> bool:
    return any(outlook.timeline.requests for outlook in outlooks)
