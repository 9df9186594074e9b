"""The dispatcher's counts hold under any order of events, under every policy, with a peer listening."""

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gateway.core.gauges import Load
from gateway.core.request import Usage
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo
from gateway.policies.loading import BUILT_IN
from tests.core.fleet import fleet, job, stream, timeline_of

CAP, QUEUE = 3, 4
SETTINGS = st.builds(
    Settings,
    policy=st.just("slack") | st.sampled_from(list(BUILT_IN)),
    slo=st.sampled_from([Slo(), Slo(1.0, 0.05), Slo(e2e=3.0), Slo(tpot=0.001), Slo(0.01, 0.02, 1.0)]),
    shedding=st.sampled_from(["goodput", "size-blind", "none"]),
    classes=st.sampled_from([{}, {"batch": ServiceClass(Slo(), priority=1)}]),
    max_inflight=st.just(CAP),
    max_queue=st.just(QUEUE),
)
NAMES = st.sampled_from("ab")
JOBS = st.fixed_dictionaries(
    {
        "tokens": st.sampled_from([1, 300, 5000, 200_000]),
        "blocks": st.sampled_from([(), (1,), (1, 2), (1, 2, 3), (4,)]),
        "stream": st.booleans(),
        "generates": st.sampled_from([True, True, False]),
        "weightless": st.sampled_from([False] * 5 + [True]),
        "choices": st.integers(1, 3),
        "max_tokens": st.sampled_from([None, 1, 100]),
        "body_bytes": st.integers(0, 99),
        "retries": st.sampled_from([0, 0, 1]),
        "tenant": st.sampled_from([None, "t"]),
        "service_class": st.sampled_from([None, "batch"]),
        "pinned": st.sampled_from([None] * 5 + ["a"]),
    }
)
PICK = st.integers(0, 1000)


class AnyOrder(RuleBasedStateMachine):
    @initialize(chosen=SETTINGS)
    def start(self, chosen):
        self.dispatcher, self.peer = fleet(), fleet(seed=1)
        self.dispatcher.configure(chosen)
        self.views = list(self.dispatcher.replicas.values())
        self.now, self.jobs, self.waiting, self.sent = 0.0, [], set(), set()

    def answer(self, decided):
        for request in decided:
            self.waiting.remove(request)  # so it is decided once, and never after it has ended
            assert bool(request.placement.replica) != bool(request.placement.refusal)
            if request.placement.replica:
                assert self.dispatcher.replicas[request.placement.replica].usable
                self.sent.add(request)

    @rule(fields=JOBS)
    def arrive(self, fields):
        pinned = fields.pop("pinned")
        request = job(self.now, **fields)
        self.jobs.append(request)
        self.waiting.add(request)
        self.answer(self.dispatcher.arrive(request, self.now, pinned))

    @precondition(lambda self: self.jobs)
    @rule(
        pick=PICK, event=st.sampled_from(["output", "output", "finish", "cancel", "retry"]), tokens=st.integers(0, 50)
    )
    def happen(self, pick, event, tokens):
        request = self.jobs[-1 - pick % len(self.jobs)]
        if event == "output":
            if request in self.sent and request.stream:
                self.answer(stream(self.dispatcher, request, self.now))
        elif event == "retry":
            self.waiting |= self.sent & {request}
            self.sent.discard(request)
            request.progress.events = 0
            self.answer(self.dispatcher.retry(request, self.now))
        else:
            self.end(request, Usage(10, tokens) if event == "finish" else None)

    def end(self, request, usage=None):
        self.waiting.discard(request)
        self.sent.discard(request)
        self.answer(self.dispatcher.end(request, self.now, usage))

    @rule(seconds=st.sampled_from([0.0005, 0.02, 0.4, 4.0]), tick=st.booleans())
    def wait(self, seconds, tick):
        self.now += seconds
        if tick:
            self.answer(self.dispatcher.tick(self.now))

    @rule(name=NAMES, usable=st.booleans(), draining=st.booleans())
    def health(self, name, usable, draining):
        replica = self.dispatcher.replicas[name]
        replica.usable, replica.draining, replica.eased = usable, draining and not usable, self.now
        replica.forget()

    @rule(name=NAMES)
    def replace(self, name):
        self.dispatcher.remove_replica(name)
        self.views.append(self.dispatcher.add_replica(name, ["m"]))

    @rule(name=NAMES, load=st.builds(Load, st.integers(0, 9), st.integers(0, 9), st.none() | st.floats(0, 1)))
    def scrape(self, name, load):
        self.dispatcher.scraped(self.dispatcher.replicas[name], load, self.now)

    @rule(chosen=SETTINGS)
    def configure(self, chosen):
        self.dispatcher.configure(chosen)

    @rule(lost=st.booleans())
    def report(self, lost):
        if (report := self.dispatcher.report(self.now)) and not lost:
            self.peer.peers.hear(report, self.now)

    @invariant()
    def counts_hold(self):
        queues = [queue for pool in self.dispatcher.pools for queue in pool.queues]
        assert {request for queue in queues for request in queue.in_order()} == self.waiting
        assert self.dispatcher.queued == sum(queue.models["m"] for queue in queues) == len(self.waiting) <= QUEUE
        assert sum(queue.bytes for queue in queues) == sum(request.body_bytes for request in self.waiting)
        assert {request for replica in self.views for request in replica.requests} == self.sent
        for name, replica in self.dispatcher.replicas.items():
            timeline, working = timeline_of(self.dispatcher, name), {r for r in replica.requests if not r.weightless}
            assert {track.request for track in (*timeline.starting, *timeline.decoding)} == working
            assert timeline.requests == len(replica.carried) == len(working) <= CAP
            assert replica.pending == sum(track.new_tokens for track in timeline.starting)
            assert 0 < timeline.step < float("inf")

    def teardown(self):
        for request in getattr(self, "jobs", ()):
            self.end(request)
        if hasattr(self, "peer"):
            self.peer.peers.hear(self.dispatcher.report(self.now + 1.5), self.now + 1.5)
            for replica in (*self.views, *self.peer.replicas.values()):
                assert (replica.requests, replica.carried) == ({}, {})
                assert replica.sequences == replica.pending == replica.shared_tokens == 0
            for pool in self.dispatcher.pools:
                for pressure in getattr(pool.pickers.get("slack"), "_pressures", {}).values():
                    assert (pressure.held.requests, pressure.late.requests) == (0, 0)
            assert self.dispatcher.predictor._tracks == self.peer.predictor._tracks == {}


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=150, stateful_step_count=60, deadline=None)
