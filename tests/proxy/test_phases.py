"""The table of a request's phases, and a client that leaves in each of them."""

import asyncio
from threading import Event

import pytest

from gateway.proxy.attempt import MOST_BUFFERED
from gateway.proxy.exchange import HEAD_SENT, TRANSITIONS, Phase, Trigger
from tests.processes import wait_for
from tests.proxy.rig import CHAT, HELLO, STREAM, raw
from tests.scripted import ROLE, error_event, hang, stream, token


def test_every_phase_is_reached_and_can_end_and_no_head_is_taken_back():
    assert set(TRANSITIONS) == {Phase.RECEIVED, *(after for row in TRANSITIONS.values() for after in row.values())}
    assert set(TRANSITIONS) == set(Phase) and TRANSITIONS[Phase.ENDED] == {}
    for phase in set(Phase) - {Phase.ENDED}:
        assert [trigger for trigger, after in TRANSITIONS[phase].items() if after is Phase.ENDED] == [Trigger.END]
        for trigger, after in TRANSITIONS[phase].items():
            sent = phase in HEAD_SENT or trigger in (Trigger.SEND_HEAD, Trigger.SPILL)
            assert after is Phase.ENDED or (after in HEAD_SENT) == sent


def test_cases_below_cover_every_phase():
    apart = {Phase.RECEIVED, Phase.READING, Phase.LOOKING_UP, Phase.QUEUED, Phase.REQUEUED, Phase.RESUMING, Phase.ENDED}
    assert {case[0] for case in AT_A_REPLICA} | apart == set(Phase)


def reach(rig, phase):
    def found():
        return [client.exchange for client in list(rig.server.clients) if client.exchange]

    return wait_for(lambda: [exchange for exchange in found() if exchange.phase is phase], 20, what=phase)[0]


def unfinished(status, size):
    def script(turn):
        turn.wfile.write(b"HTTP/1.1 %d X\r\ncontent-length: %d\r\n\r\n%b" % (status, size + 1, b" " * size))
        hang(turn)

    return script


AT_A_REPLICA = [
    (Phase.HELD, hang, HELLO, {}, "cancelled"),
    (Phase.HELD, hang, STREAM, {}, "cancelled"),
    (Phase.HELD, stream(ROLE, then=hang), STREAM, {}, "cancelled"),
    (Phase.OPEN, stream(ROLE, then=hang), STREAM, {"hold_timeout": 0.01}, "cancelled"),
    (Phase.STREAMING, stream(ROLE, token("a"), then=hang), STREAM, {}, "cancelled"),
    (Phase.RELAYING, unfinished(200, MOST_BUFFERED + 1), HELLO, {}, "cancelled"),
    (Phase.FAILING, unfinished(500, 1), HELLO, {"max_attempts": 1}, "cancelled"),
    (Phase.FAULTED, stream(token("a"), error_event(500), then=hang), STREAM, {}, "failed"),
]


@pytest.mark.parametrize(("phase", "script", "body", "limits", "outcome"), AT_A_REPLICA)
def test_leaving_at_a_replica_aborts_the_work_and_frees_the_slot(start, phase, script, body, limits, outcome):
    rig = start(script, max_inflight=1, limits=limits)
    with rig.connect(raw(body)):
        wait_for(lambda: rig.received)
        exchange = reach(rig, phase)
    wait_for(lambda: rig.received[0].aborted)
    assert rig.http.post(CHAT, json=HELLO).status_code == 200
    assert [rig.record(n).outcome for n in (1, 2)] == [outcome, "ok"] and len(rig.records) == 2
    assert exchange.phase is Phase.ENDED


def test_leaving_before_it_is_received_leaves_nothing(start):
    rig = start()
    with rig.connect(raw()[:-5]):
        wait_for(lambda: rig.proxy.held_bytes)
    wait_for(lambda: not rig.server.clients)
    assert (rig.proxy.held_bytes, rig.records, rig.received) == (0, [], [])


def test_leaving_during_the_look_up_is_not_admitted_when_the_model_appears(start):
    rig, rounds = start(), []
    rig.gateway.fleet.missed = lambda: rounds.append(asyncio.Future()) or rounds[0]
    with rig.connect(raw(HELLO | {"model": "adapter"})):
        reach(rig, Phase.LOOKING_UP)
    assert rig.record().outcome == "cancelled"
    rig.gateway.fleet.knows = lambda model: True
    rig.call(lambda: rounds[0].set_result(None))
    assert rig.http.post(CHAT, json=HELLO).status_code == 200
    assert rig.record(2).outcome == "ok" and len(rig.received) == 1


def test_leaving_the_queue_is_never_forwarded(start):
    rig = start(hang, max_inflight=1)
    with rig.connect(raw()):
        wait_for(lambda: rig.received)
        with rig.connect(raw()):
            reach(rig, Phase.QUEUED)
        assert (rig.record().outcome, rig.record().attempts) == ("cancelled", 0)
    assert rig.record(2).outcome == "cancelled" and len(rig.received) == 1


@pytest.mark.parametrize(
    ("before", "phase", "event"),
    [(Phase.OPEN, Phase.REQUEUED, ROLE), (Phase.STREAMING, Phase.RESUMING, token("a"))],
    ids=["requeued", "resuming"],
)
def test_leaving_between_attempts_is_not_tried_again(start, before, phase, event):
    cut = Event()
    rig = start(stream(event, cut.wait), hang, max_inflight=1, resume_streams=True, limits={"hold_timeout": 0.01})
    with rig.connect(raw(STREAM)) as leaver:
        reach(rig, before)
        with rig.connect(raw()):  # waits, and takes the slot when the stream is cut
            reach(rig, Phase.QUEUED)
            cut.set()
            reach(rig, phase)
            leaver.close()
            assert (rig.record().outcome, rig.record().attempts) == ("cancelled", 1)
            wait_for(lambda: len(rig.received) == 2)
    assert rig.record(2).outcome == "cancelled" and len(rig.received) == 2


def test_leaving_after_the_end_changes_nothing(start):
    rig = start()
    assert rig.exchange(raw())[0] == 200
    wait_for(lambda: not rig.server.clients)
    assert [record.outcome for record in rig.records] == ["ok"]
