"""Requests that wait: by priority, then in turns between tenants by their shares, then in order of arrival.

Lanes are kept sorted, so nothing but a change of shares looks at every tenant.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import chain, count

from gateway.core.request import Request

LEAD = 4  # turns by which a tenant may overtake another's held request

Rank = tuple[int, bool]  # priority, and retries before first attempts
Place = tuple[Rank, float, float, int]  # the last is the lane's number, so no two are equal


@dataclass(slots=True, eq=False)
class Lane:
    """One tenant's requests of one rank."""

    rank: Rank
    tenant: str | None
    number: int
    share: float
    turn: float  # requests served, over the tenant's share
    requests: OrderedDict[Request, None] = field(default_factory=OrderedDict)

    def in_turn(self) -> Iterator[tuple[Place, Request]]:
        for place, request in enumerate(self.requests):
            yield (self.rank, self.turn + place / self.share, request.arrived, self.number), request

    def places(self) -> tuple[Place, Place]:
        """Its first request's place in the order of service, and its last one's in the order of shedding."""
        first, last = next(iter(self.requests)), next(reversed(self.requests))
        excess = (self.rank, len(self.requests) / self.share, last.placement.entered, self.number)
        return (self.rank, self.turn, first.arrived, self.number), excess


class Queue:
    def __init__(self, shares: Mapping[str | None, float]) -> None:
        self.bytes = 0
        self.models: Counter[str] = Counter()  # how many wait under each name
        self._shares = shares
        self._numbers = count()
        self._lanes: dict[tuple[Rank, str | None], Lane] = {}  # none is empty
        self._lane_of: dict[Request, Lane] = {}
        self._by_turn: list[tuple[Place, Lane]] = []
        self._by_excess: list[tuple[Place, Lane]] = []
        self._left_at: defaultdict[Rank, dict[str | None, float]] = defaultdict(dict)  # the turns of emptied lanes
        self._deadlines: list[tuple[float, int, Request]] = []  # a heap, with some that have left

    def __len__(self) -> int:
        return len(self._lane_of)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._lane_of)

    def __contains__(self, request: Request) -> bool:
        return request in self._lane_of

    def set_shares(self, shares: Mapping[str | None, float]) -> None:
        self._shares = shares
        for lane in self._lanes.values():
            self._unfile(lane)
            lane.share = shares.get(lane.tenant, 1.0)
            self._file(lane)

    def push(self, request: Request) -> None:
        rank, tenant = (request.placement.priority, not request.placement.tried), request.tenant
        if lane := self._lanes.get((rank, tenant)):
            self._unfile(lane)
        else:
            # A tenant that was away has saved up no turns, and one that was just served keeps its place in the round.
            turn = max(self._least_turn(rank) or 0.0, self._left_at[rank].pop(tenant, 0.0))
            lane = Lane(rank, tenant, next(self._numbers), self._shares.get(tenant, 1.0), turn)
            self._lanes[rank, tenant] = lane
        lane.requests[request] = None
        self._file(lane)
        self._lane_of[request] = lane
        self.bytes += request.body_bytes
        self.models[request.model] += 1
        heappush(self._deadlines, (request.placement.deadline, next(self._numbers), request))

    def remove(self, request: Request, served: bool = False) -> None:
        lane = self._lane_of.pop(request)
        self._unfile(lane)
        del lane.requests[request]
        lane.turn += served / lane.share
        if lane.requests:
            self._file(lane)
        else:
            del self._lanes[lane.rank, lane.tenant]
            self._left_at[lane.rank][lane.tenant] = lane.turn
            if self._least_turn(lane.rank) is None:
                del self._left_at[lane.rank]
        self.bytes -= request.body_bytes
        self.models[request.model] -= 1
        if not self.models[request.model]:
            del self.models[request.model]
        if len(self._deadlines) > 2 * len(self):
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2] in self)

    def in_order(self) -> Iterator[Request]:
        """Lazily, so that looking at the head of a deep queue is cheap. Do not change the queue meanwhile."""
        return iter(self._by_turn[0][1].requests) if len(self._lanes) == 1 else self._merged()

    def must_yield(self, request: Request, ahead: Request) -> bool:
        """Whether `request` may not overtake `ahead`, which is held: it has a lower priority, or has had its turns."""
        lane, other = self._lane_of[request], self._lane_of.get(ahead)
        if not other or lane.rank != other.rank:
            return request.placement.priority > ahead.placement.priority
        return lane.turn - other.turn > LEAD / lane.share

    def postpone(self, seconds: float) -> None:
        for request in self.in_order():
            request.placement.deadline += seconds
        self._deadlines = [(deadline + seconds, number, request) for deadline, number, request in self._deadlines]

    def expired(self, now: float) -> Iterator[Request]:
        """Remove each before taking the next."""
        while self._deadlines and self._deadlines[0][0] <= now:
            deadline, _, request = heappop(self._deadlines)
            if request in self and request.placement.deadline == deadline:
                yield request

    def most_expendable(self) -> tuple[Place, Request]:
        """The newest request of the lowest priority, from the tenant that is furthest over its share."""
        excess, lane = self._by_excess[-1]
        return excess, next(reversed(lane.requests))

    def _merged(self) -> Iterator[Request]:
        """A lane joins the merge only once its head is due."""
        heap: list[tuple[Place, Request, Iterator[tuple[Place, Request]]]] = []
        for entry in chain(self._by_turn, [None]):
            while heap and (entry is None or heap[0][0] < entry[0]):
                _, request, rest = heappop(heap)
                yield request
                if following := next(rest, None):
                    heappush(heap, (*following, rest))
            if entry:
                rest = entry[1].in_turn()
                heappush(heap, (*next(rest), rest))

    def _least_turn(self, rank: Rank) -> float | None:
        at = bisect_left(self._by_turn, rank, key=lambda entry: entry[0][0])
        return next((lane.turn for _, lane in self._by_turn[at : at + 1] if lane.rank == rank), None)

    def _file(self, lane: Lane) -> None:
        turn, excess = lane.places()
        insort(self._by_turn, (turn, lane))
        insort(self._by_excess, (excess, lane))

    def _unfile(self, lane: Lane) -> None:
        turn, excess = lane.places()
        del self._by_turn[bisect_left(self._by_turn, (turn,))]
        del self._by_excess[bisect_left(self._by_excess, (excess,))]
