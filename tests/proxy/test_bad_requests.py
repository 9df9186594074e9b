"""Bad requests that vLLM answers as if it had failed itself, and replicas that really have."""

import pytest

from tests.processes import wait_for
from tests.proxy.rig import CHAT, HELLO, STREAM
from tests.scripted import DONE, ROLE, ScriptedReplica, answer, close, error_event, event, status, stream, token

BAD = HELLO | {"user": "bad"}
INTERNAL = {"type": "error", "error": {"type": "internal_error", "message": "any words"}}
# The route, vLLM's answer, and how the request is recorded.
ANSWERS = {
    "Messages before 0.28": ("/v1/messages", status(500, INTERNAL), "invalid"),
    "Messages before 0.28, in the stream": ("/v1/messages", stream(event(INTERNAL, "error")), "invalid"),
    "an exception that it did not expect": (CHAT, status(500), "invalid"),
    "the same in the stream": (CHAT, stream(error_event(500, ""), DONE), "invalid"),
    "the same after output": (CHAT, stream(ROLE, token("a"), error_event(500), DONE), "failed"),
    "Responses drops the stream": ("/v1/responses", stream(then=close), "failed"),
    "more choices than its queue holds": (CHAT, status(503), "failed"),
}


def only_for_bad(script):
    return lambda turn: (script if b'"bad"' in turn.request_seen.body else answer)(turn)


def states(rig):
    return [row.state for row in rig.gateway.fleet.status()]


@pytest.mark.parametrize("case", ANSWERS)
def test_they_count_against_no_replica(start, caplog, case):
    path, script, outcome = ANSWERS[case]
    rig = start(replicas=2)
    for replica in rig.replicas:
        replica.default = only_for_bad(script)
    for number in range(1, 9):
        response = rig.http.post(path, json=BAD | {"stream": True})
        assert rig.record(number).outcome == outcome
        if outcome == "invalid":
            assert (response.status_code, response.headers["x-should-retry"]) == (500, "false")
    assert states(rig) == ["up", "up"] and "failing" not in caplog.text


def test_nor_does_one_that_a_replica_with_a_longer_context_serves(start, caplog):
    short, long = ScriptedReplica(), ScriptedReplica()
    for replica, limit in (short, 100), (long, 1000):
        replica.pages["/v1/models"] = (200, {"data": [{"id": "m", "max_model_len": limit}]})
    short.default = only_for_bad(status(500))
    rig = start(replicas=[short, long])
    assert {rig.http.post(CHAT, json=BAD).status_code for _ in range(8)} == {200}
    assert "failing" not in caplog.text


def test_replica_that_fails_everything_is_blamed_though_it_is_alone(start):
    rig = start()
    rig.replicas[0].default = status(500)
    response = rig.http.post(CHAT, json=HELLO)
    assert response.status_code == 500 and "x-should-retry" not in response.headers
    assert rig.record().outcome == "failed"
    wait_for(lambda: states(rig) == ["failing"])


def test_so_is_one_that_passes_its_trial_and_fails_what_its_twin_serves(start):
    rig = start(replicas=2)
    rig.replicas[0].default = only_for_bad(status(500))
    assert {rig.http.post(CHAT, json=BAD).status_code for _ in range(8)} == {200}
    assert states(rig) == ["failing", "up"]


def test_one_error_is_not_enough_to_blame_the_caller(start):
    rig = start(status(500), limits={"max_attempts": 1})
    assert rig.http.post(CHAT, json=STREAM).status_code == 500 and rig.record().outcome == "failed"
