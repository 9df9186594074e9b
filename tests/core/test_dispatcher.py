"""What the dispatcher offers a policy, when, and what it writes down."""

from collections import Counter
from dataclasses import replace

import pytest

from gateway.core.dispatcher import Dispatcher
from gateway.core.pool import competing
from gateway.core.request import Hold, Refusal, Usage
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo
from gateway.policies.slack.engines import Engines
from tests.core.fleet import arrive, fleet, job, stream
from tests.core.test_admission import one_slot, served_in_turn

WHY = Refusal("why", "It was held.")


class Scripted:
    """Holds the requests of more than `most` tokens, and notes each request with the one that was ahead of it."""

    serves_late = True

    def __init__(self, replicas=1, **settings):
        self.most, self.hold, self.asked = 0, Hold(WHY), []
        self.dispatcher = Dispatcher(Settings(**settings), Engines(), lambda name, context: self, 0)
        for number in range(replicas):
            self.dispatcher.add_replica(str(number), ["m"])

    def pick(self, request, replicas, ahead, now):
        self.asked.append((request, ahead))
        return self.hold if request.prompt_tokens > self.most else replicas[0]

    def tick(self, now):
        self.asked = []
        return self.dispatcher.tick(now)


def test_a_placement_tells_where_when_and_by_whom():
    dispatcher, running = one_slot(slo=Slo(ttft=9.0))
    request = arrive(dispatcher, 1.0)
    dispatcher.end(running, 3.0)
    stream(dispatcher, request, 3.5)
    placed = request.placement
    assert (placed.replica, placed.policy, placed.attempts, request.slo) == ("a", "least-inflight", 1, Slo(ttft=9.0))
    assert (placed.sent, placed.first, placed.queued, request.waited_s) == (3.0, 3.5, 2.0, 2.0)
    assert placed.predicted_ttft == pytest.approx(2.003, abs=1e-3)

    other = arrive(dispatcher, 3.5)
    assert dispatcher.retry(request, 4.0) == [other]
    assert (placed.replica, placed.first, placed.predicted_ttft, placed.tried) == (None, None, None, ("a",))
    dispatcher.end(other, 4.5)
    assert (placed.replica, placed.attempts, placed.queued) == ("a", 2, 2.5)


def test_events_for_a_request_that_is_gone_change_nothing():
    dispatcher, running = one_slot()
    dispatcher.end(running, 0.0)
    assert dispatcher.end(running, 0.0) == dispatcher.retry(running, 0.0) == dispatcher.first_token(running, 0.0) == []
    assert dispatcher.replicas["a"].inflight == 0


def test_nothing_is_kept_of_requests_and_replicas_that_are_gone():
    dispatcher = fleet(1, max_inflight=1, max_queue=1, slo=Slo(ttft=1.0), kv_tokens=150)
    requests = [arrive(dispatcher)]
    dispatcher.configure(replace(dispatcher.settings, max_inflight=9))
    requests += [arrive(dispatcher), arrive(dispatcher)]  # held, and refused
    assert (requests[2].placement.refusal.reason, requests[2].placement.policy) == ("queue_full", "slack")
    for request in requests[1::-1]:
        dispatcher.end(request, 0.0)
    dispatcher.remove_replica("a")
    engines = dispatcher.predictor
    assert not (engines._tracks or engines._sent_to or engines._outlooks or dispatcher.waiting)


def test_a_retry_stays_pinned_or_takes_a_new_pin():
    dispatcher = fleet(policy="round-robin")
    request = arrive(dispatcher, pinned="b", model="unlisted")
    for pinned, expected in ((None, "b"), ("a", "a")):
        dispatcher.retry(request, 0.0, pinned)
        assert request.placement.replica == expected
    dispatcher.replicas["a"].usable = False
    dispatcher.retry(request, 0.0)
    assert request.placement.refusal.reason == "no_replica"


def test_weightless_requests_spread_and_weigh_nothing():
    dispatcher = fleet()
    requests = [arrive(dispatcher, weightless=True) for _ in range(4)]
    assert [request.placement.replica for request in requests] == list("abab")
    assert stream(dispatcher, requests[0], 0.0) == dispatcher.end(requests[0], 0.0, Usage(1, 1)) == []
    assert (dispatcher.replicas["a"].inflight, dispatcher.predictor.demand(dispatcher.settings, 0.0)) == (0, {})


@pytest.mark.parametrize(("own", "timeout", "deadline"), [(1, 2, 1), (0, 2, 0), (None, None, 4)])
def test_a_classes_timeout_comes_first_and_the_e2e_limit_last(own, timeout, deadline):
    dispatcher, _ = one_slot(slo=Slo(e2e=4), queue_timeout=timeout, classes={"c": ServiceClass(queue_timeout=own)})
    request = arrive(dispatcher, 10.0, service_class="c")
    assert (dispatcher.tick(9.9 + deadline), dispatcher.tick(10.0 + deadline)) == ([], [request])
    assert f"in {deadline}.0 s" in request.placement.refusal.message


def test_queued_bytes_may_reach_their_limit():
    dispatcher, _ = one_slot(max_queued_bytes=1000)
    refusals = [arrive(dispatcher, body_bytes=size).placement.refusal for size in (1000, 1)]
    assert (refusals[0], refusals[1].reason, refusals[1].status) == (None, "queue_bytes", 429)


def test_a_full_queue_sheds_the_lowest_priority_of_any_pool():
    dispatcher, _ = one_slot(max_queue=1, classes={"batch": ServiceClass(priority=1)})
    dispatcher.add_replica("x", ["other"])
    _, batch = (arrive(dispatcher, model="other", service_class="batch") for _ in range(2))
    assert dispatcher.arrive(job(), 0.0) == [batch]


def test_a_held_request_is_offered_again_every_15_ms_and_refused_for_the_policys_reason():
    policy = Scripted(queue_timeout=2.0)
    request = arrive(policy.dispatcher, 1.0)
    for now, asked in ((1.02, True), (1.03, False), (1.04, True)):
        assert (policy.tick(now), bool(policy.asked)) == ([], asked)
    assert (policy.tick(3.0), request.placement.refusal) == ([request], WHY)


def test_a_first_token_and_an_arrival_both_let_held_requests_go():
    policy = Scripted()
    dispatcher, policy.most = policy.dispatcher, 100
    running, first, second = (arrive(dispatcher, tokens=tokens) for tokens in (100, 200, 300))
    policy.most = 200
    assert stream(dispatcher, running, 1.0) == [first]
    policy.most, new = 300, job(2.0)
    assert dispatcher.arrive(new, 2.0) == [second, new]


def test_a_policy_is_told_the_first_request_held_before_this_one():
    policy = Scripted(2)
    dispatcher = policy.dispatcher
    pinned, first, second, third = (arrive(dispatcher, pinned=pin) for pin in ("1", None, None, None))
    assert policy.asked[-1] == (third, first)
    policy.tick(1.0)
    assert policy.asked == [(pinned, None), (first, None), (second, first), (third, first)]


def test_a_late_request_waits_behind_those_that_can_still_be_good_and_is_shed_first():
    policy = Scripted(max_queue=2)
    policy.hold = Hold(WHY, late=True)
    late = arrive(policy.dispatcher)
    policy.pick = lambda request, replicas, ahead, now: (
        policy.asked.append((request, ahead)) or Hold(WHY, request is late)
    )
    timely = arrive(policy.dispatcher, 1.0)
    policy.tick(2.0)
    assert policy.asked == [(timely, None), (late, timely)]
    assert policy.dispatcher.arrive(job(2.0), 2.0) == [late]


def test_a_held_request_bars_a_lower_class_only_from_replicas_that_could_serve_it():
    policy = Scripted(2, classes={"batch": ServiceClass(priority=1)})
    dispatcher, policy.most = policy.dispatcher, 50
    dispatcher.replicas["0"].update(["m", "lora"], None, None)
    dispatcher.replicas["1"].update(["m", "other"], None, None)
    held = arrive(dispatcher, model="lora")
    assert arrive(dispatcher, tokens=1, service_class="batch").placement.replica == "1"
    for model, ahead in (("m", held), ("other", None)):
        assert (arrive(dispatcher, tokens=1, model=model), ahead) == policy.asked[-1]


@pytest.mark.parametrize(("replicas", "reach", "offers"), [(1, 256, 64), (16, 64, 8), (128, 64, 8)])
def test_a_pass_offers_the_head_and_64_pairs_of_the_256_in_reach_in_turn(replicas, reach, offers):
    policy, seen = Scripted(replicas), set()
    held = [arrive(policy.dispatcher) for _ in range(300)]
    for now in range(1, 9):
        policy.tick(now)
        assert policy.asked[0] == (held[0], None) and len(policy.asked) == 1 + offers
        seen |= {request for request, _ in policy.asked}
    assert seen == set(held[:reach])


def test_a_policy_keeps_its_state_through_another_arm_and_a_change_of_replicas():
    dispatcher = fleet(3, policy="round-robin")
    settings = dispatcher.settings
    assert arrive(dispatcher).placement.replica == "a"
    dispatcher.configure(replace(settings, policy="lmetric"))
    assert arrive(dispatcher).placement.policy == "lmetric"
    dispatcher.configure(settings)
    dispatcher.add_replica("d", ["m", "lora"])
    assert [arrive(dispatcher).placement.replica for _ in range(4)] == list("bcda")


def test_replicas_compete_if_a_chain_of_names_joins_them():
    dispatcher = fleet(0)
    for models in ("a", "c", "x", "", "ab", "bc"):
        dispatcher.add_replica(models, models)
    groups = [[replica.name for replica in group] for group in competing(dispatcher.replicas.values())]
    assert sorted(groups) == [["a", "c", "ab", "bc"], ["x"]]


@pytest.mark.parametrize(("tokens", "expected"), [(999, "ab"), (1000, "b"), (2000, "ab")])
def test_a_prompt_that_seems_to_fit_nowhere_is_left_for_a_replica_to_judge(tokens, expected):
    dispatcher = fleet(0, policy="round-robin")
    for name, context in (("a", 1000), ("b", 2000)):
        dispatcher.add_replica(name, ["m"], None, context)
    assert {arrive(dispatcher, tokens=tokens).placement.replica for _ in range(2)} == set(expected)


@pytest.mark.parametrize(("back_for", "share"), [(0.0, 0.2), (2.5, 0.6), (5.0, 1.0)])
def test_a_replica_that_came_back_regains_its_share_over_five_seconds(back_for, share):
    dispatcher = fleet()
    dispatcher.replicas["a"].eased, pool = 100.0, dispatcher.pools[-1]
    offered = Counter(r.name for _ in range(1000) for r in pool.with_room(pool.replicas, 100.0 + back_for))
    assert offered == {"a": pytest.approx(1000 * share, abs=45), "b": 1000}


def test_a_seed_repeats_a_run():
    def placements(seed):
        dispatcher = fleet(8, seed=seed, policy="least-inflight")
        return [arrive(dispatcher).placement.replica for _ in range(16)]

    assert placements(1) == placements(1) != placements(2)


def test_a_request_that_is_cancelled_or_refused_costs_its_tenant_no_turn():
    dispatcher, running = one_slot(max_queue=3)
    cancelled, first, other, shed = (arrive(dispatcher, now, tenant=tenant) for now, tenant in enumerate("aaba"))
    dispatcher.end(cancelled, 4.0)
    assert shed.placement.refusal and served_in_turn(dispatcher, running) == [first, other]


def test_a_pass_skips_the_names_whose_replicas_are_all_at_their_cap():
    dispatcher = fleet(2, policy="least-inflight", max_inflight=1)
    dispatcher.replicas["a"].update(["m", "lora"], None, None)
    _, running, _, waiting = (arrive(dispatcher, model=model) for model in ("lora", "m", "lora", "m"))
    pool = dispatcher.pools[-1]
    assert list(pool.head(pool.queue, 8)) == []
    dispatcher.add_replica("c", ["m"])
    assert running.placement.replica == "b" and list(pool.head(pool.queue, 8)) == [waiting]


def test_a_request_is_held_to_its_models_slo():
    assert arrive(fleet(slo=Slo(ttft=1.0), model_slos={"m": Slo(ttft=3.0)})).slo == Slo(ttft=3.0)


def test_only_text_with_a_count_of_its_tokens_teaches_sizes():
    dispatcher = fleet()
    for usage in (None, Usage(0, 5)) * 3:
        dispatcher.end(arrive(dispatcher, parts=[("prose", 2250)]), 0.0, usage)
    assert dispatcher.sizes.estimate("m", [("prose", 1000)]) == 1000
