"""Admission by working set: keep resident as many sessions as fit in a cache, and let the others wait.

With a few sessions too many, an engine evicts each one just before it returns, and every turn is computed anew.
"""

from collections import defaultdict

from gateway.core.policy import Context
from gateway.core.replica import Replica
from gateway.core.request import Hold, Refusal, Request
from gateway.policies.slack.residents import Residence, Residents, WorkingSet

FILL = 0.96  # of a cache, up to which sessions are let in: those that are in go on growing
OVERFULL = 1.0  # of a cache, past which one has to leave
CROWDED = 0.5  # of the pool's caches, from which a session stays on its replica: moving it would evict others
NOTICE = 0.2  # of the longest wait, in which room is made: long enough for the residents to come by
CONTINUED = 0.5  # of a new session's prompt. With more cached, it is an old one's, edited or branched

WAIT = Hold(Refusal("kv_full", "No replica had room for this session in its cache in time."), session=True)


class SessionAdmission:
    def __init__(self, context: Context, residents: Residents) -> None:
        self._context, self._residents = context, residents

    def admit(
        self, request: Request, replicas: list[Replica], ahead: Request | None, now: float
    ) -> Replica | Hold | None:
        """None where the caches are no concern."""
        placement, residents = request.placement, self._residents
        waits = placement.hold.session
        if not (waits or residents.returning(request)) or not self._context.settings.session_wait or placement.pinned:
            return None
        sets = [residents.working_set(replica, now) for replica in replicas]
        if not all(each.counts(request) for each in sets):
            return None
        known = residents.sessions.get(request.session or "")
        crowded = sum(each.tokens for each in sets) > CROWDED * sum(each.room for each in sets)
        home = next((each for each in sets if request.session in each.members), None)
        if known and known.resident and home:
            if now > placement.entered or not self._must_leave(known, home):
                return home.replica if crowded or waits else None
            known.resident = False
            home.tokens -= known.tokens
        if not (known or waits):
            warmest = max(sets, key=lambda each: each.replica.cached_tokens(request))
            if warmest.replica.cached_tokens(request) - warmest.shared(request) > CONTINUED * request.prompt_tokens:
                return warmest.replica if crowded else None
        return self._let_in(
            request, request.prompt_tokens - min(each.shared(request) for each in sets), sets, ahead, crowded, now
        )

    def _let_in(
        self, request: Request, tokens: int, sets: list[WorkingSet], ahead: Request | None, crowded: bool, now: float
    ) -> Replica | Hold | None:
        """In the order of the queue, but for those whose time is nearly up or who outrank a resident."""
        waits, waiting = request.placement.hold.session, self._residents.waiting[request.model]
        fitting = [each for each in sets if _free(each, request) >= tokens or not each.tokens]
        claimed = next((each for each in sets if request in each.claims), None)
        if fitting and (claimed or not (ahead if waits else waiting)):
            if len(fitting) == len(sets) and not (waits or crowded):
                return None
            return max(fitting, key=lambda each: (each.replica.cached_tokens(request), -each.tokens)).replica
        roomiest = claimed or max(sets, key=lambda each: _free(each, request))
        timeout = self._context.settings.session_timeout(request.service_class)
        if not timeout or (waits and now >= request.placement.deadline):
            return roomiest.replica
        if not claimed and (outranked := self._outranked(request, tokens, sets)):
            self._residents.claim(request, outranked, tokens)
        elif now - request.placement.entered > (1 - NOTICE) * timeout:
            self._residents.claim(request, roomiest, tokens)
        waiting.add(request)
        return WAIT

    def _must_leave(self, known: Residence, home: WorkingSet) -> bool:
        """The least important go first, and of those the smallest, whose tokens are the cheapest to compute again."""
        wanted = sum(home.claims.values())
        excess = home.tokens + wanted - (FILL if wanted else OVERFULL) * home.room
        if excess <= 0 or known.running:
            return False
        use = self._use(home)
        leaving = sorted(home.residents(), key=lambda each: (-each.priority, -use[each.tenant], each.tokens))
        for member in leaving if wanted else leaving[:-1]:
            if excess <= 0:
                break
            if member is known:
                return True
            excess -= member.tokens
        return False

    def _outranked(self, request: Request, tokens: int, sets: list[WorkingSet]) -> WorkingSet | None:
        """Where it may take the room of a lower class, or of a tenant that would still be further over its share."""
        settings, priority = self._context.settings, request.placement.priority
        if not settings.classes and not request.tenant:
            return None
        for each in sets:
            if each.claims:
                continue
            use = self._use(each)
            mine = use[request.tenant] + tokens / settings.shares.get(request.tenant, 1.0)
            for member in each.residents():
                theirs = use[member.tenant] - member.tokens / settings.shares.get(member.tenant, 1.0)
                if (member.priority, theirs) >= (priority, mine):
                    return each
        return None

    def _use(self, where: WorkingSet) -> defaultdict[str | None, float]:
        """Each tenant's resident tokens over its share."""
        use: defaultdict[str | None, float] = defaultdict(float)
        for member in where.residents():
            use[member.tenant] += member.tokens / self._context.settings.shares.get(member.tenant, 1.0)
        return use


def _free(where: WorkingSet, request: Request) -> float:
    """Room that it could take without evicting a resident, and that is promised to no earlier claim."""
    promised = 0
    for other, tokens in where.claims.items():
        if other is request:
            break
        promised += tokens
    return FILL * where.room - where.tokens - promised - where.in_the_way
