"""The working set of each replica's cache: the sessions that have a turn on it, or are likely to be back soon."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from math import inf

from gateway.core.replica import Replica
from gateway.core.request import Request
from gateway.policies.slack.cost import Cost
from gateway.policies.slack.returns import Returns

SIZEABLE = 0.005  # of a cache. A smaller prompt neither crowds others out nor costs much to compute again
REMEMBERED = 4096  # sessions
LINGER = 1.1  # times the longest absence that is worth waiting for, since absences vary

Kind = tuple[str, bool, int]  # model, whether the client names it, and a first turn's size band
Head = tuple[int, int, int]  # a prefix that sessions share, such as a system prompt: tokens, blocks, the last block


class Residence:
    def __init__(self, request: Request, replica: Replica) -> None:
        self.tenant, self.priority, self.replica = request.tenant, request.placement.priority, replica
        self.kind = _kind(request)
        self.blocks: Sequence[int] = ()  # of its latest prompt, while it is in a working set
        self.head: Head = (0, 0, 0)
        self.size = 0  # tokens
        self.running = 0
        self.idle_since = inf
        self.resident = True  # once not, its tokens stay in the cache until they are the oldest

    @property
    def tokens(self) -> int:
        """Those that are its own."""
        return self.size - self.head[0]


class WorkingSet:
    """One replica's, as of the last `Residents.working_set`."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.members: dict[str, Residence] = {}
        self.claims: dict[Request, int] = {}  # waiting turns for which room is being made, and their tokens
        self.heads: set[Head] = set()
        self.tokens = 0  # of the residents
        self.in_the_way = 0  # of former residents, which the engine would keep longer than some idle resident

    @property
    def room(self) -> int:
        """The host's tier holds a copy of what the GPU's does, so the larger counts."""
        return max(self.replica.kv_tokens or 0, self.replica.host_tokens) if self.replica.prefixes.capacity else 0

    def counts(self, request: Request) -> bool:
        return 0 < SIZEABLE * self.room <= request.prompt_tokens

    def residents(self) -> list[Residence]:
        return [member for member in self.members.values() if member.resident]

    def shared(self, request: Request) -> int:
        """The tokens at its head that residents share already."""
        return max([head[0] for head in self.heads if _begins(request.blocks, head)], default=0)

    def drop(self, session: str) -> None:
        if member := self.members.pop(session, None):
            member.blocks = ()


class Residents:
    def __init__(self) -> None:
        self.sessions: OrderedDict[str, Residence] = OrderedDict()
        self.waiting: defaultdict[str, set[Request]] = defaultdict(set)  # by model
        self._sets: dict[Replica, WorkingSet] = {}
        self._returns: defaultdict[Kind, Returns] = defaultdict(Returns)
        self._running: dict[Request, Residence] = {}
        self._claimed: dict[Request, WorkingSet] = {}

    def returning(self, request: Request) -> bool:
        """Whether it is a turn of a session that will soon want its prefix again."""
        return bool(self._returns and request.session and self._ttl(_kind(request)))

    def working_set(self, replica: Replica, now: float) -> WorkingSet:
        found = self._set_of(replica)
        oldest, found.tokens, found.heads, found.in_the_way = inf, 0, set(), 0
        for member in found.members.values():
            ttl = self._ttl(member.kind)
            if now - member.idle_since > LINGER * ttl:
                member.resident = False
            elif member.resident and ttl:
                oldest = min(oldest, member.idle_since)
                found.tokens += member.tokens
                found.heads.add(member.head)
        replica.prefixes.kept = found.tokens = found.tokens + sum([head[0] for head in found.heads])
        for session, member in list(found.members.items()):
            if not member.resident and member.idle_since > oldest:
                found.in_the_way += member.tokens
            elif not member.resident:
                found.drop(session)
        return found

    def count(self, replica: Replica, now: float) -> int:
        return sum([bool(self._ttl(member.kind)) for member in self.working_set(replica, now).residents()])

    def claim(self, request: Request, where: WorkingSet, tokens: int) -> None:
        self._claimed.setdefault(request, where).claims[request] = tokens

    def arrived(self, request: Request, now: float) -> None:
        if request.turn and request.session and (known := self.sessions.get(request.session)):
            self._returns[known.kind].back(request.session, now)
            self._returns[_kind(request)].begin_from(self._returns[known.kind])

    def sent(self, request: Request, replica: Replica) -> None:
        self._unclaim(request)
        session, where = request.session, self._set_of(replica)
        if not session or not request.generates or not where.counts(request):
            return
        known = self.sessions.pop(session, None) or Residence(request, replica)
        if known.replica is not replica and known.replica in self._sets:
            self._sets[known.replica].drop(session)
        if not request.turn and (matched := replica.carried[request]):
            known.head = head = (int(matched * request.block_tokens), matched, request.blocks[matched - 1])
            for other in where.members.values():
                if other.head[1] == matched and other.head[2] == head[2]:
                    known.head = other.head  # each estimates its size a little differently
                elif not other.head[0] and _begins(other.blocks, head):
                    other.head = known.head
        elif not _begins(request.blocks, known.head):
            known.head = (0, 0, 0)
        known.replica, known.kind, known.blocks, known.size = (
            replica,
            _kind(request),
            request.blocks,
            request.prompt_tokens,
        )
        known.resident, known.idle_since, known.running = True, inf, known.running + 1
        self.sessions[session] = where.members[session] = self._running[request] = known
        if len(self.sessions) > REMEMBERED:
            self.sessions.popitem(last=False)

    def ended(self, request: Request, cost: Cost | None, output_tokens: int | None, now: float) -> None:
        self._unclaim(request)
        known = self._running.pop(request, None)
        if not (known and cost and request.session):
            return
        known.running -= 1
        known.size += output_tokens or 0
        if not known.running and (where := self._sets.get(known.replica)):
            known.idle_since, tokens = now, max(known.tokens, 1)
            refill = cost.prefill(known.size, tokens) / tokens * where.room
            self._returns[known.kind].left(request.session, refill, cost.sure_prefill == 1, now)
            if self._ttl(known.kind):
                self.working_set(known.replica, now)  # drops those that have gone, whichever policy is in force
            else:
                where.drop(request.session)

    def removed(self, replica: Replica) -> None:
        self._sets.pop(replica, None)

    def _set_of(self, replica: Replica) -> WorkingSet:
        return self._sets.get(replica) or self._sets.setdefault(replica, WorkingSet(replica))

    def _unclaim(self, request: Request) -> None:
        if waiting := self.waiting.get(request.model):
            waiting.discard(request)
            if where := self._claimed.pop(request, None):
                del where.claims[request]

    def _ttl(self, kind: Kind) -> float:
        returns = self._returns.get(kind)
        return returns.ttl if returns else 0.0


def _begins(blocks: Sequence[int], head: Head) -> bool:
    return 0 < head[1] <= len(blocks) and blocks[head[1] - 1] == head[2]


def _kind(request: Request) -> Kind:
    """First turns are told apart by size, in steps of four, since one-off requests look like them."""
    return request.model, request.named, 0 if request.turn else (request.prompt_tokens.bit_length() + 1) // 2
