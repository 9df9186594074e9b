"""Requests that wait: by priority, then in turns between tenants by their shares, then in order of arrival."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from heapq import merge
from operator import itemgetter

from gateway.core.job import Job

LEAD = 4  # turns by which a tenant may overtake another's held request


@dataclass(slots=True)
class Lane:
    """One tenant's requests of one class for one model. They share a timeout, so the head expires first."""

    rank: tuple[int, bool]  # priority, and retries before first attempts
    turn: float  # requests served, over the tenant's share
    share: float
    jobs: OrderedDict[Job, None] = field(default_factory=OrderedDict)

    def in_turn(self) -> Iterator[tuple[tuple[tuple[int, bool], float, float], Job]]:
        for place, job in enumerate(self.jobs):
            yield (self.rank, self.turn + place / self.share, job.arrived), job


LaneKey = tuple[str | None, str | None, bool]


def _key(job: Job) -> LaneKey:
    return job.service_class, job.tenant, bool(job.tried)


class Queue:
    def __init__(self) -> None:
        self.bytes = 0
        self._lanes: dict[str, dict[LaneKey, Lane]] = {}  # by model; none is empty
        self._lane_of: dict[Job, Lane] = {}

    def __len__(self) -> int:
        return len(self._lane_of)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._lane_of)

    def __contains__(self, job: Job) -> bool:
        return job in self._lane_of

    def models(self) -> list[str]:
        return list(self._lanes)

    def depth(self, model: str) -> int:
        return sum(len(lane.jobs) for lane in self._lanes.get(model, {}).values())

    def push(self, job: Job) -> None:
        lanes = self._lanes.setdefault(job.model, {})
        lane = lanes.get(_key(job))
        if lane is None:
            # A tenant that was away has saved up no turns, and owes none.
            turn = min((other.turn for other in lanes.values() if other.rank[0] == job.priority), default=0.0)
            lane = lanes[_key(job)] = Lane((job.priority, not job.tried), turn, job.share)
        lane.jobs[job] = None
        self._lane_of[job] = lane
        self.bytes += job.body_bytes

    def remove(self, job: Job, served: bool = False) -> None:
        lane = self._lane_of.pop(job)
        del lane.jobs[job]
        self.bytes -= job.body_bytes
        if served:
            lane.turn += 1 / lane.share
        if not lane.jobs:
            del self._lanes[job.model][_key(job)]
            if not self._lanes[job.model]:
                del self._lanes[job.model]

    def in_order(self, model: str) -> Iterator[Job]:
        """Lazily, so that looking at the head of a deep queue is cheap. Do not change the queue meanwhile."""
        lanes = list(self._lanes.get(model, {}).values())
        if len(lanes) == 1:
            return iter(lanes[0].jobs)
        return map(itemgetter(1), merge(*(lane.in_turn() for lane in lanes), key=itemgetter(0)))

    def must_yield(self, job: Job, ahead: Job) -> bool:
        """Whether `job` may not overtake `ahead`, which is held: it has a lower priority, or has had its turns."""
        if job.priority != ahead.priority:
            return job.priority > ahead.priority
        return job.tenant != ahead.tenant and self._lane_of[job].turn - self._lane_of[ahead].turn > LEAD / job.share

    def expired(self, now: float) -> list[Job]:
        late = []
        for lanes in self._lanes.values():
            for lane in lanes.values():
                for job in lane.jobs:
                    if job.deadline > now:
                        break
                    late.append(job)
        return late

    def most_expendable(self) -> Job:
        """The newest request of the lowest priority, from the tenant that is furthest over its share."""
        lanes = (lane for lanes in self._lanes.values() for lane in lanes.values())
        fullest = max(lanes, key=lambda lane: (lane.rank, len(lane.jobs) / lane.share, _newest(lane).entered))
        return _newest(fullest)


def _newest(lane: Lane) -> Job:
    return next(reversed(lane.jobs))
