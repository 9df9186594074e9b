"""The queues, admission and routing as one state machine. Sockets drive it in production, virtual time in the twin.

A request is in exactly one place: a pool's queue, one replica or provider, or gone. Each event returns the requests
it decided: those placed on a `replica` are to be sent there, and those with a `refusal` are gone.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import nsmallest
from itertools import chain, islice
from math import inf
from operator import attrgetter
from random import Random

from gateway.core.gauges import Load
from gateway.core.peers import Peers, Report
from gateway.core.policy import Context, Decision, Picker, Predictor
from gateway.core.pool import Pool, competing
from gateway.core.providers import TRIES, Provider
from gateway.core.queue import Queue
from gateway.core.replica import Replica
from gateway.core.request import Hold, Refusal, Request, Usage
from gateway.core.sessions import Sessions
from gateway.core.settings import Settings
from gateway.core.sizes import Sizes
from gateway.core.steering import Steering

TICK, SLOW_TICK = 0.02, 0.2  # the second while only sessions wait
SWEEP = 0.25  # seconds between looks for stale news
CATCH_UP = 1.0  # the longest that reading what came during a stall may take
QUEUE_TIMEOUT = 30.0  # for a late request, and one with no limit of its own
LONGEST_WAIT = 600.0  # when nothing is to be shed; the official SDKs give up then
PASS_GAP = 0.015  # while a policy holds requests, its queue is gone through at most this often
PASS_REACH = 256  # pairs of held request and replica within a pass's reach, so a deep queue costs no more
PASS_WORK = 64  # and those that it offers to the policy, which keeps a pass far shorter than the gap
BACK_OFF = 0.03  # of its wait so far, for which a request behind the first is not looked at again
LEAST_REACH = 8  # held requests that it reaches and offers in the largest pool, and late ones in any
LEAST_DEPTH = 64  # timely ones that it reaches in any pool, since a burst at a large one is large too
LOOK_AHEAD = 32  # requests at the head of the queue that an arrival may have to yield to

NO_REPLICA = Refusal("no_replica", "No healthy replica serves this model.")
QUEUE_FULL = Refusal("queue_full", "Every replica is busy and the gateway's queue is full.")
QUEUE_BYTES = Refusal("queue_bytes", "The requests waiting at the gateway are at their limit of total size.", 1, 429)

Ahead = dict[str, Request]  # under each name, the first request that is held before the one in question
_CONSIDERED = attrgetter("placement.considered")


class Dispatcher:
    def __init__(
        self, settings: Settings, predictor: Predictor, make_picker: Callable[[str, Context], Picker], seed: int | None
    ) -> None:
        self.settings, self.predictor = settings, predictor
        self.replicas: dict[str, Replica] = {}
        self.waiting: dict[Request, Queue] = {}
        self.sizes = Sizes()
        self.policy_errors: Counter[str] = Counter()
        self._make_picker, self._random = make_picker, Random(seed)
        self.sessions = Sessions(gateway := self._random.getrandbits(53), settings.session_table)
        self.peers = Peers(gateway, self.replicas, predictor, self.sessions)
        self._context = Context(settings, self._random, predictor, self.policy_errors)
        self._placed: dict[Request, Replica] = {}
        self._nowhere = Pool(self._context)  # for names that no replica has
        self.pools = [self._nowhere]
        self._pool_of: dict[tuple[str, str], Pool] = {}  # by its name and a model
        self.steering = Steering(self._context, lambda pool, model: self._pool_of.get((pool, model)))
        self._outside = self.steering.providers.serving
        self._last_sweep = -inf

    @property
    def queued(self) -> int:
        return len(self.waiting)

    @property
    def tick_s(self) -> float:
        """How soon `tick` is due, while any request waits."""
        return TICK if any(pool.queue or pool.late for pool in self.pools) else SLOW_TICK

    @property
    def waiting_sessions(self) -> int:
        return sum(len(pool.sessions) for pool in self.pools)

    def configure(self, settings: Settings) -> None:
        """What has been learned stays; requests already here keep their SLO and deadline."""
        self.settings = self._context.settings = settings
        self.steering.configure()
        self.sessions.resize(settings.session_table)
        for pool in self.pools:
            for queue in pool.queues:
                queue.set_shares(settings.shares)

    def add_replica(
        self, name: str, models: Iterable[str], kv_tokens: int | None = None, max_model_len: int | None = None
    ) -> Replica:
        replica = self.replicas[name] = Replica(name, self._regroup)
        replica.update(models, kv_tokens, max_model_len)
        return replica

    def remove_replica(self, name: str) -> None:
        """Its requests in flight still end through `end` or `retry`."""
        self.predictor.removed(self.replicas.pop(name))
        self._regroup()

    def arrive(self, request: Request, now: float, pinned: str | None = None) -> list[Request]:
        self._sweep(now)
        placement, settings = request.placement, self.settings
        placement.slo, placement.pinned = settings.slo_for(request.model, request.service_class), pinned
        placement.priority = settings.class_of(request.service_class).priority
        if settings.pools:
            holder = self.replicas.get(pinned or "")
            self.steering.start(request, now, holder.pool if holder else None)
        if not request.weightless and not (settings.pools and self.steering.is_external(placement.pool)):
            self.predictor.arrived(request, now)
        return self._enter(request, now)

    def first_token(self, request: Request, now: float) -> list[Request]:
        if self.settings.pools and request.placement.replica:
            self.steering.answered(request, now, whole=False)
        if request not in self._placed or request.weightless:
            return []
        request.placement.first = now
        self.predictor.first_token(request, now)
        self._placed[request].prefilled(request)
        self.peers.changed(request, now)
        return self._dispatch(self._home(request), now) if self.waiting else []

    def end(self, request: Request, now: float, usage: Usage | None = None) -> list[Request]:
        """The request is over, at whatever phase. Give `usage` only for a whole response."""
        if request in self.waiting:
            self._leave_queue(request, now)
            self.predictor.ended(request, now, None)
        if self.settings.pools and usage and not request.weightless:
            self.steering.answered(request, now, whole=True)
        if not self._release(request, now, usage.output_tokens if usage else None):
            if request in self._outside:
                self.steering.providers.release(request, whole=usage is not None)
            return []
        if usage and usage.input_tokens and request.parts:
            self.sizes.learn(request.model, request.parts, usage.input_tokens)
        return self._dispatch(self._home(request), now) if self.waiting else []

    def retry(self, request: Request, now: float, pinned: str | None = None, *, resumes: bool = False) -> list[Request]:
        """Its replica failed it: free the slot and place it again, on an untried replica if there is one."""
        placement = request.placement
        if placement.replica is None or not self._release(request, now, None):
            return []
        placement.tried += (placement.replica,)
        placement.replica = placement.first = placement.predicted_ttft = None
        placement.hold, placement.pinned = Hold(), pinned or placement.pinned
        if resumes:
            placement.stays, placement.overflow = True, ()
        if holder := self.replicas.get(placement.pinned or ""):
            placement.pool = placement.home = holder.pool
        if self.settings.pools and all(r.name in placement.tried for r in self._home(request).able(request)):
            placement.entered = now
            if self._divert(request, now, down=True):
                return self._decided(request)
        return self._enter(request, now)

    def bounce(self, request: Request, now: float, *, for_good: bool = False) -> list[Request]:
        """Its provider did not serve it, so it goes home. `for_good` if that pool would only reject it again."""
        placement = request.placement
        if placement.replica is None or request not in self._outside:
            return []
        self.steering.providers.release(request, whole=False)
        if for_good:
            placement.overflow = tuple(pool for pool in placement.overflow if pool != placement.pool)
        placement.bounced += (placement.replica,) * (TRIES if for_good else 1)
        placement.replica, placement.pool, placement.hold = None, placement.home, Hold()
        return self._enter(request, now)

    def tick(self, now: float) -> list[Request]:
        self._sweep(now)
        decided = []
        for pool in self.pools:
            decided += self._dispatch(pool, now)
            for request in pool.sessions.expired(now):
                if self._decide(pool, request, {}, now):
                    decided.append(request)
                else:  # every replica is at its cap
                    request.placement.hold = Hold()
                    self._join_queue(self._home(request), request, now)
            for request in chain(pool.queue.expired(now), pool.late.expired(now)):
                message = f"No replica had room for this request in {now - request.placement.entered:.1f} s."
                refusal = request.placement.hold.why or Refusal("queue_timeout", message)
                decided += self._turn_away(request, refusal, now)
        for request in self.steering.due(now) if self.steering.leaving else ():
            if self._divert(request, now):
                decided += self._decided(request)
        return decided

    def scraped(self, replica: Replica, load: Load, now: float) -> None:
        self._sweep(now)
        replica.gauges.read(load, replica.sequences, now)
        self.predictor.scraped(replica, now)

    def stalled(self, began: float, now: float) -> None:
        """The driver heard nothing in that time, and is about to hear all of it at once."""
        caught_up = now + min(now - began, CATCH_UP)
        self.predictor.stalled(began, caught_up)
        self.steering.blind_until = caught_up
        self.peers.excuse(now - began)
        for pool in self.pools:
            pool.queue.postpone(now - began)
            pool.late.postpone(now - began)

    def report(self, now: float) -> Report | None:
        self._sweep(now)
        return self.peers.report(now)

    def _enter(self, request: Request, now: float) -> list[Request]:
        request.placement.entered = now
        pool = self._home(request)
        decided = self._dispatch(pool, now)  # those that waited go first
        ahead: Ahead = {}
        if self.waiting and pool.queue and not request.weightless:
            self._join_queue(pool, request, now)
            for other in islice(pool.queue.in_order(), LOOK_AHEAD):
                if other is request or len(ahead) == len(pool.queue.models):
                    break
                _note(ahead, other)
        if self._decide(pool, request, ahead, now):
            decided.append(request)
        elif request not in self.waiting:
            self._join_queue(pool, request, now)
        while self.waiting and (refusal := self._excess()):
            decided += self._turn_away(self._most_expendable(), refusal, now)
        return decided

    def _excess(self) -> Refusal | None:
        if self.queued > self.settings.max_queue:
            return QUEUE_FULL
        held = sum(queue.bytes for pool in self.pools for queue in pool.queues)
        return QUEUE_BYTES if held > self.settings.max_queued_bytes else None

    def _most_expendable(self) -> Request:
        """Of the lowest priority, a late one sooner than one that can still be good."""
        last = [queue.most_expendable() for pool in self.pools for queue in pool.queues if queue]
        return max(last, key=lambda pair: (pair[1].placement.priority, pair[1].placement.hold.late, pair[0]))[1]

    def _dispatch(self, pool: Pool, now: float) -> list[Request]:
        decided: list[Request] = []
        if self.waiting and not (pool.holding and now - pool.passed < PASS_GAP):
            pool.passed, pool.holding = now, False
            ahead: Ahead = {}
            reach = max(_requests(PASS_REACH, pool), LEAST_DEPTH)
            self._pass(pool, pool.queue, reach, ahead, decided, now)
            self._pass(pool, pool.late, LEAST_REACH, ahead, decided, now)
            self._pass(pool, pool.sessions, reach, {}, decided, now)
        return decided

    def _pass(self, pool: Pool, queue: Queue, reach: int, ahead: Ahead, decided: list[Request], now: float) -> None:
        """Serve the head of a queue until one has to stay, and then see who may overtake it."""
        while first := next(pool.head(queue, 1), None) if queue else None:
            if self._decide(pool, first, ahead, now):
                decided.append(first)
            elif first in queue:
                reached = list(pool.head(queue, reach))
                due = [request for request in reached if request is not first and _due(request, now)]
                most = _requests(PASS_WORK, pool) if queue is pool.queue else reach
                before = len(decided)
                offered = set(nsmallest(most, due, key=_CONSIDERED))
                for request in reached:
                    if request in offered and self._decide(pool, request, ahead, now):
                        decided.append(request)
                    elif request in queue:
                        _note(ahead, request)
                if 2 * (len(decided) - before) < most:  # else there is room for more
                    return
                ahead.clear()

    def _decide(self, pool: Pool, request: Request, ahead: Ahead, now: float) -> bool:
        """Place or refuse it, unless it has to wait."""
        decision: Decision
        if not (able := pool.able(request)):
            if self.settings.pools and self._divert(request, now, down=True):
                return request not in self.waiting
            decision = self.steering.refusal(request, now) or NO_REPLICA
        elif request.weightless:
            decision = min(able, key=lambda replica: len(replica.requests))
        else:
            rival = None
            for model, other in ahead.items():
                if self.waiting[request].must_yield(request, other):
                    able = [replica for replica in able if model not in replica.models]
                elif not rival and any(model in replica.models for replica in able):
                    rival = other
            if not (candidates := pool.with_room(able, now)):
                return bool(request.placement.overflow) and self._divert(request, now) and request not in self.waiting
            request.placement.considered = now
            decision = self._picker(pool).pick(request, candidates, rival, now)
            if request.placement.overflow and self._fails(request, decision, now) and self._divert(request, now):
                return request not in self.waiting
        if isinstance(decision, Hold):
            request.placement.hold, pool.holding = decision, True
            if request in self.waiting:
                self._file(pool, request)
            return False
        if isinstance(decision, Refusal):
            self._refuse(request, decision, now)
        else:
            self._send(request, decision, now)
        return True

    def _fails(self, request: Request, decision: Decision, now: float) -> bool:
        """An idle replica always gets its chance, or costs that were learned too high would never be corrected."""
        if isinstance(decision, Replica):
            return bool(request.slo and decision.carried) and not self.predictor.in_time(request, decision, now)
        return isinstance(decision, Refusal) or decision.late or decision.session

    def _divert(self, request: Request, now: float, *, down: bool = False) -> bool:
        """Whether it has left for another pool, where it may be waiting again."""
        if not (way := self.steering.way_out(request, now, down=down)):
            return False
        if request in self.waiting:
            self._leave_queue(request, now)
        self.predictor.ended(request, now, None)
        placement = request.placement
        placement.hold, placement.entered, placement.considered = Hold(), now, 0.0
        if isinstance(way, Provider):
            placement.pool, placement.replica, placement.sent = way.pool, way.name, now
            placement.policy, placement.attempts = self.settings.policy, placement.attempts + 1
            self.steering.providers.take(request, way)
            return True
        placement.pool = way.replicas[0].pool
        placement.overflow = tuple(pool for pool in placement.overflow if pool != placement.pool)
        if way.queue or not (self._decide(way, request, {}, now) or request in self.waiting):
            self._join_queue(way, request, now)
        return True

    def _decided(self, request: Request) -> list[Request]:
        return [] if request in self.waiting else [request]

    def _turn_away(self, request: Request, refusal: Refusal, now: float) -> list[Request]:
        if not (request.placement.overflow and self._divert(request, now)):
            self._refuse(request, refusal, now)
        return self._decided(request)

    def _picker(self, pool: Pool) -> Picker:
        name = self.settings.policy
        return pool.pickers.get(name) or pool.pickers.setdefault(name, self._make_picker(name, self._context))

    def _send(self, request: Request, replica: Replica, now: float) -> None:
        if request in self.waiting:
            self._leave_queue(request, now, served=True)
        placement = request.placement
        placement.replica, placement.policy, placement.sent = replica.name, self.settings.policy, now
        placement.attempts += 1
        replica.requests[request], self._placed[request] = None, replica
        if request.weightless:
            return
        placement.new_tokens = replica.uncached(request)
        replica.take(request)
        ttft = self.predictor.sent(request, replica, now)
        placement.predicted_ttft = ttft if request.stream else None
        self.peers.changed(request, now)

    def _release(self, request: Request, now: float, output_tokens: int | None) -> bool:
        if not (replica := self._placed.pop(request, None)):
            return False
        del replica.requests[request]
        if not request.weightless:
            self.predictor.ended(request, now, output_tokens)
            replica.release(request, whole=output_tokens is not None)
            self.peers.ended(request, now, output_tokens)
        return True

    def _refuse(self, request: Request, refusal: Refusal, now: float) -> None:
        if request in self.waiting:
            self._leave_queue(request, now)
        request.placement.refusal, request.placement.policy = refusal, self.settings.policy
        self.predictor.ended(request, now, None)

    def _join_queue(self, pool: Pool, request: Request, now: float) -> None:
        timeout = self.settings.timeout_for(request.service_class)
        if timeout is None:
            slo = request.slo.at(request.prompt_tokens)
            timeout = slo.ttft or slo.e2e or QUEUE_TIMEOUT
            if self.settings.shedding == "none":
                timeout = max(timeout, LONGEST_WAIT)
            elif self._picker(pool).serves_late:
                timeout = max(timeout, QUEUE_TIMEOUT)
        request.placement.deadline = now + timeout
        if request.placement.overflow:
            self.steering.watch(request)
        self._file(pool, request)

    def _file(self, pool: Pool, request: Request) -> None:
        placement, before = request.placement, self.waiting.get(request)
        queue = pool.sessions if placement.hold.session else pool.late if placement.hold.late else pool.queue
        if queue is not before:
            if before:
                before.remove(request)
            if placement.hold.session:  # it is sent then, not refused
                placement.deadline = (
                    placement.entered + self.settings.session_timeout(request.service_class) - SLOW_TICK
                )
            queue.push(request)
            self.waiting[request] = queue

    def _leave_queue(self, request: Request, now: float, served: bool = False) -> None:
        self.waiting.pop(request).remove(request, served)
        self.steering.leaving.pop(request, None)
        request.placement.queued += now - request.placement.entered

    def _home(self, request: Request) -> Pool:
        holder = self.replicas.get(request.placement.pinned or "")
        key = (holder.pool, min(holder.models, default="")) if holder else (request.placement.pool, request.model)
        return self._pool_of.get(key, self._nowhere)

    def _regroup(self) -> None:
        """A pool lives on, with its queue and its policies' state, as long as one of its names does."""
        before, self._pool_of, self.pools = self._pool_of, {}, [self._nowhere]
        for replicas in competing(self.replicas.values()):
            keys = sorted({(replica.pool, model) for replica in replicas for model in replica.models})
            kept = (before[key] for key in keys if key in before and before[key] not in self.pools)
            pool = next(kept, None) or Pool(self._context)
            pool.replicas = replicas
            self.pools.append(pool)
            self._pool_of |= dict.fromkeys(keys, pool)
        for request in self.waiting:
            self._file(self._home(request), request)

    def _sweep(self, now: float) -> None:
        """Drop what others told us too long ago."""
        if now - self._last_sweep > SWEEP:
            self._last_sweep = now
            self.peers.expire(now)
            for replica in self.replicas.values():
                if now > replica.gauges.expires:
                    replica.gauges.drop(len(replica.carried))


def _requests(pairs: int, pool: Pool) -> int:
    return max(pairs // (len(pool.replicas) or 1), LEAST_REACH)


def _due(held: Request, now: float) -> bool:
    return now - held.placement.considered >= BACK_OFF * (now - held.placement.entered)


def _note(ahead: Ahead, held: Request) -> None:
    if not held.placement.pinned:
        ahead.setdefault(held.model, held)
