import msgspec
import pytest

from gateway.core.peers import Report
from gateway.core.request import Usage
from gateway.core.settings import ServiceClass
from gateway.core.slo import Slo
from tests.core.fleet import arrive, fleet, job, stream, timeline_of


def tell(speaker, listener, now):
    """Through the wire format, and to a clock that is an hour ahead."""
    if report := speaker.report(now):
        listener.peers.hear(msgspec.msgpack.decode(msgspec.msgpack.encode(report), type=Report), now + 3600)


def pair():
    one, other = fleet(seed=1), fleet(seed=2)
    tell(one, other, 0.0)
    return one, other


def test_load_and_prefixes_are_shared():
    one, other = pair()
    request = arrive(one, tokens=300, blocks=[1, 2, 3])
    seen = other.replicas[request.placement.replica]
    tell(one, other, 0.01)
    assert (seen.inflight, seen.pending, seen.prefixes.match([1, 2, 9])) == (1, 300, 2)
    stream(one, request, 0.1)
    tell(one, other, 0.11)
    assert (seen.inflight, seen.pending, seen.requests) == (1, 0, {})
    one.end(request, 0.2)
    tell(one, other, 0.21)
    assert seen.inflight == 0
    assert one.report(0.22) is None


def test_lost_reports_are_put_right_within_a_second():
    one, other = pair()
    ended = arrive(one, pinned="a")
    tell(one, other, 0.01)
    one.end(ended, 0.1)
    arrive(one, 0.1, pinned="b")
    assert one.report(0.2)
    tell(one, other, 1.0)
    assert [replica.inflight for replica in other.replicas.values()] == [0, 1]


def test_a_dead_gateways_load_expires():
    one, other = pair()
    arrive(one, pinned="a")
    tell(one, other, 0.01)
    other.tick(3602.0)
    assert (len(other.peers), other.replicas["a"].inflight) == (1, 1)
    other.tick(3604.0)
    assert (len(other.peers), other.replicas["a"].inflight) == (0, 0)


def test_a_followed_request_looks_the_same_on_the_other_clock():
    slo = Slo(1.0, 0.05, 9.0)
    one, other = fleet(1, seed=1, classes={"c": ServiceClass(slo, priority=2)}), fleet(1, seed=2)
    one.replicas["a"].prefixes.add([1], 100)
    request = job(0.5, tokens=300, blocks=[1, 2, 3], max_tokens=70, choices=2, service_class="c")
    one.arrive(request, 1.0)
    tell(one, other, 1.25)
    (seen,) = other.replicas["a"].carried
    assert (seen.arrived, seen.placement.sent, seen.placement.new_tokens) == (3600.5, 3601.0, 200)
    assert (seen.slo, seen.placement.priority, seen.max_tokens, seen.choices) == (slo, 2, 70, 2)
    assert other.predictor.decoding(seen) is None and other.report(3601.25).flights == []

    stream(one, request, 1.5)
    request.progress.events, request.progress.last_event = 2 * 11, 1.75
    timeline_of(one).advance(1.75)
    tell(one, other, 1.75)
    assert other.predictor.decoding(seen) == (3601.5, 11)
    assert other.predictor.track(seen).paced_from == 3601.5
    assert other.predictor.demand(other.settings, 3601.75) == {}


def test_blocks_are_told_once_and_everything_else_each_second():
    one = fleet(1)
    assert one.report(10.0).full
    arrive(one, 10.0, blocks=[1])
    reports = [one.report(now) for now in (10.25, 10.5, 11.0, 11.5)]
    told = [report and (report.full, [(f.id, f.blocks) for f in report.flights]) for report in reports]
    assert told == [(False, [(0, [1])]), None, (True, [(0, [])]), None]


@pytest.mark.parametrize(("usage", "cached"), [(Usage(100, 7), 1), (None, 0)])
def test_an_end_is_told_with_whether_it_was_whole(usage, cached):
    one, other = pair()
    request = arrive(one, pinned="a", blocks=[1])
    tell(one, other, 0.01)
    one.end(request, 0.02, usage)
    one.end(arrive(one, 0.02), 0.02)  # never told of
    tell(one, other, 0.03)
    assert (other.replicas["a"].prefixes.match([1]), timeline_of(other).requests) == (cached, 0)


@pytest.mark.parametrize(("heard", "new_tokens"), [(1.05, 100), (1.15, 0)])
def test_a_prefill_that_ended_long_before_it_was_heard_of_is_no_work_now(heard, new_tokens):
    one, other = pair()
    stream(one, arrive(one, pinned="a"), 1.0)
    tell(one, other, heard)
    assert [seen.placement.new_tokens for seen in other.replicas["a"].carried] == [new_tokens]


def test_its_own_reports_and_unknown_replicas_are_passed_over():
    one, other = fleet(2, seed=1), fleet(1, seed=2)
    arrive(one, pinned="b")
    tell(one, other, 0.0)
    tell(one, one, 1.0)
    assert (other.replicas["a"].inflight, one.replicas["b"].inflight, len(one.peers)) == (0, 1, 0)


def test_changes_do_not_pile_up_while_nobody_collects_them():
    one = fleet(1)
    told = arrive(one)
    one.report(5.0)
    one.end(told, 8.0)
    arrive(one, 8.0)
    assert not one.peers._changed and one.report(8.0).ended == []
