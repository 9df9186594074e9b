import msgspec

from gateway.core.peers import Report
from tests.core.fleet import arrive, fleet, stream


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
