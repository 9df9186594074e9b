"""The queue, admission and routing as one state machine. Sockets drive it in production, virtual time in the twin.

A job is in exactly one place: the queue, one replica's `jobs`, or gone. Each event returns the jobs it decided: those
with a `replica` are to be sent there, and those with a `refusal` are gone.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from math import inf
from random import Random

from gateway.core import eligible
from gateway.core.aims import set_aims
from gateway.core.demand import Demand
from gateway.core.gauges import Load
from gateway.core.job import Job, Refusal, Usage
from gateway.core.lengths import Lengths
from gateway.core.peers import Peers, Report
from gateway.core.policies import POLICIES, check_policy
from gateway.core.policies.base import Context
from gateway.core.queue import Queue
from gateway.core.replica import Replica
from gateway.core.settings import ServiceClass, Settings
from gateway.core.sizes import Sizes

TICK = 0.02
QUEUE_TIMEOUT = 30.0  # for a request with no limit of its own
PASS_GAP = 0.015  # under a policy that holds requests, the queue is gone through at most this often
PASS_WORK = 512  # pairs of held request and replica that one pass looks at, so a deep queue costs no more

NO_REPLICA = Refusal("no_replica", "No healthy replica serves this model.")
QUEUE_FULL = Refusal("queue_full", "Every replica is busy and the gateway's queue is full.")
QUEUE_BYTES = Refusal("queue_bytes", "The requests waiting at the gateway are at their limit of total size.", 1, 429)
_DEFAULT_CLASS = ServiceClass()


class Dispatcher:
    def __init__(self, settings: Settings, seed: int | None = None) -> None:
        self.replicas: dict[str, Replica] = {}
        self.queue = Queue()
        self.sizes = Sizes()
        self.lengths: defaultdict[str, Lengths] = defaultdict(Lengths)
        self._random = Random(seed)
        self.peers = Peers(self._random.getrandbits(53), self.replicas)
        self._demand: defaultdict[str, Demand] = defaultdict(Demand)
        self._last_pass = self._last_sweep = -inf
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """What has been learned stays; requests already here keep their SLO and deadline."""
        check_policy(settings.policy)
        self.settings = settings
        self._policy = POLICIES[settings.policy](Context(settings, self._random, self.lengths, self.queue))

    def add_replica(
        self, name: str, models: Iterable[str], kv_tokens: int | None = None, max_model_len: int | None = None
    ) -> Replica:
        replica = self.replicas[name] = Replica(name)
        replica.update(models, kv_tokens, max_model_len)
        return replica

    def remove_replica(self, name: str) -> None:
        """Its requests in flight still end through `end` or `retry`."""
        del self.replicas[name]

    def scraped(self, replica: Replica, load: Load, now: float) -> None:
        self._sweep(now)
        replica.scraped(load, now)

    def arrive(self, job: Job, now: float) -> list[Job]:
        self._sweep(now)
        set_aims(job, self.settings.slo_for(job.model, job.service_class))
        if job.service_class:
            job.priority = self._class_of(job).priority
        if not job.weightless:
            self._demand[job.model].arrived(job, now)
        return self._enter(job, now)

    def first_token(self, job: Job, now: float) -> list[Job]:
        if job.replica is None or job not in job.replica.jobs or job.weightless:
            return []
        job.replica.timeline.first_token(job, now)
        self.peers.changed(job, now)
        return self._dispatch(now) if self._policy.holds else []

    def end(self, job: Job, now: float, usage: Usage | None = None) -> list[Job]:
        """The request is over, at whatever phase. Give `usage` only for a whole response."""
        if job in self.queue:
            self._leave_queue(job, now)
            return []
        if not self._release(job, now, usage.output_tokens if usage else None):
            return []
        if usage and not job.weightless:
            if job.text_bytes and usage.input_tokens:
                self.sizes.learn(job.model, job.text_bytes, usage.input_tokens)
            if job.generates:
                self.lengths[job.model].add(usage.output_tokens // job.choices)
        return self._dispatch(now)

    def retry(self, job: Job, now: float) -> list[Job]:
        """Its replica failed it: free the slot and place it again, on an untried replica if there is one."""
        if job.replica is None or not self._release(job, now, None):
            return []
        job.tried += (job.replica.name,)
        job.replica = job.first = job.predicted_ttft = None
        job.events, job.late = 0, False
        return self._enter(job, now)

    def tick(self, now: float) -> list[Job]:
        self._sweep(now)
        decided = self._dispatch(now)
        for job in self.queue.expired(now):
            waited = now - job.entered
            message = f"No replica had room for this request in {waited:.1f} s."
            decided.append(self._refuse(job, self._policy.why_held(job) or Refusal("queue_timeout", message), now))
        return decided

    def report(self, now: float) -> Report | None:
        self._sweep(now)
        return self.peers.report(now)

    def hear(self, report: Report, now: float) -> None:
        self.peers.hear(report, now)

    def demand(self, now: float) -> dict[str, float]:
        """For each model that has been asked for, how many replicas its offered load would keep busy."""
        replicas_needed = {}
        for model, demand in self._demand.items():
            costs = [r.timeline.cost for r in self.replicas.values() if model in r.models]
            if costs:
                cost = max(costs, key=lambda cost: cost.observations)
                tpot = self.settings.slo_for(model, None).tpot
                replicas_needed[model] = demand.replicas(now, cost, self.lengths[model].mean, tpot)
        return replicas_needed

    def _enter(self, job: Job, now: float) -> list[Job]:
        job.entered = now
        decided = self._dispatch(now)  # those that waited go first
        if job.weightless or not self.queue:
            if self._decide(job, None, now):
                return [*decided, job]
            self._join_queue(job, now)
        else:
            self._join_queue(job, now)
            if self._decide(job, self._first_ahead(job), now):
                decided.append(job)
        while len(self.queue) > self.settings.max_queue:
            decided.append(self._refuse(self.queue.most_expendable(), QUEUE_FULL, now))
        while self.queue.bytes > self.settings.max_queued_bytes:
            decided.append(self._refuse(self.queue.most_expendable(), QUEUE_BYTES, now))
        return decided

    def _dispatch(self, now: float) -> list[Job]:
        """Go through the head of each model's queue, until enough of it has been found that must stay."""
        if not self.queue or (self._policy.holds and now - self._last_pass < PASS_GAP):
            return []
        self._last_pass = now
        decided: list[Job] = []
        reach = max(PASS_WORK // (len(self.replicas) or 1), 8)
        for model in self.queue.models():
            while self._pass(model, reach, decided, now):
                pass
        return decided

    def _pass(self, model: str, reach: int, decided: list[Job], now: float) -> bool:
        """Whether to go round again, since none of those looked at had to stay."""
        serving = eligible.serving(self.replicas, model)
        if serving and all(replica.timeline.requests >= self.settings.max_inflight for replica in serving):
            return False
        head = list(islice(self.queue.in_order(model), reach))
        ahead = None
        before = len(decided)
        for job in head:
            if self._decide(job, ahead, now):
                decided.append(job)
            elif ahead is None and not job.late and not job.pinned:
                ahead = job
        return len(decided) - before == reach

    def _first_ahead(self, job: Job) -> Job | None:
        for other in islice(self.queue.in_order(job.model), 32):
            if other is job:
                break
            if not other.late and not other.pinned:
                return other
        return None

    def _decide(self, job: Job, ahead: Job | None, now: float) -> bool:
        """Place or refuse it, unless it has to wait. `ahead` is the first request held before it."""
        verdict: Replica | Refusal | None
        if ahead and self.queue.must_yield(job, ahead):
            return False
        if not (able := eligible.able(self.replicas, job)):
            verdict = NO_REPLICA
        elif job.weightless:
            verdict = min(able, key=lambda replica: len(replica.jobs))
        else:
            candidates = eligible.with_room(able, self.settings.max_inflight, now, self._random)
            verdict = self._policy.place(job, candidates, ahead, now) if candidates else None
        if verdict is None:
            return False
        if isinstance(verdict, Refusal):
            self._refuse(job, verdict, now)
        else:
            self._send(job, verdict, now)
        return True

    def _send(self, job: Job, replica: Replica, now: float) -> None:
        if job in self.queue:
            self._leave_queue(job, now, served=True)
        job.replica, job.policy, job.sent, job.memo = replica, self.settings.policy, now, None
        job.attempts += 1
        replica.jobs[job] = None
        if job.weightless:
            return
        replica.take(job, now)
        if job.stream:
            job.predicted_ttft = job.expected - job.arrived + replica.timeline.delays.usual
        self._demand[job.model].placed(job)
        self.peers.changed(job, now)

    def _release(self, job: Job, now: float, output_tokens: int | None) -> bool:
        replica = job.replica
        if replica is None or job not in replica.jobs:
            return False
        del replica.jobs[job]
        if not job.weightless:
            replica.release(job, now, output_tokens)
            self.peers.ended(job, now, output_tokens)
        return True

    def _refuse(self, job: Job, refusal: Refusal, now: float) -> Job:
        if job in self.queue:
            self._leave_queue(job, now)
        job.refusal, job.policy, job.memo = refusal, self.settings.policy, None
        return job

    def _join_queue(self, job: Job, now: float) -> None:
        timeouts = (self._class_of(job).queue_timeout, self.settings.queue_timeout, job.slo.ttft, job.slo.e2e)
        job.deadline = now + next((timeout for timeout in timeouts if timeout is not None), QUEUE_TIMEOUT)
        self.queue.push(job)

    def _leave_queue(self, job: Job, now: float, served: bool = False) -> None:
        self.queue.remove(job, served)
        job.queued += now - job.entered

    def _class_of(self, job: Job) -> ServiceClass:
        return self.settings.classes.get(job.service_class or "", _DEFAULT_CLASS)

    def _sweep(self, now: float) -> None:
        """Drop what others told us too long ago."""
        if now - self._last_sweep > 0.25:
            self._last_sweep = now
            self.peers.expire(now)
            for replica in self.replicas.values():
                replica.gauges.expire(now)
