import pytest

from gateway.fleet.health import ERROR_LIMIT, FIRST_PAUSE, LONGEST_PAUSE, Health, Liveness, in_rotation


def failing(now=0.0):
    health = Health("up")
    for _ in range(ERROR_LIMIT):
        health.failed(now)
    return health


def test_only_errors_in_a_row_count():
    health = Health("up")
    for _ in range(10):
        health.failed(0)
        health.failed(0)
        health.succeeded()
    assert health.state == "up"
    assert failing().state == "failing"


def test_a_failing_replica_returns_on_trial_after_a_pause_that_grows():
    health, now, pauses = failing(), 0.0, []
    for _ in range(5):
        pauses.append(health.until - now)
        health.answered(health.until - 0.01)
        assert health.state == "failing"
        health.answered(now := health.until)
        assert health.state == "up"
        health.failed(now)
    assert pauses == sorted(pauses)
    assert (pauses[0], pauses[-1]) == (FIRST_PAUSE, LONGEST_PAUSE)


def test_a_restart_clears_the_record():
    health = failing()
    health.unreachable("refused")
    health.answered(0.1)
    health.failed(0.1)
    assert health.state == "up"


def test_probes_do_not_thaw_a_frozen_replica():
    health = Health("up")
    health.froze("no work")
    health.unreachable("no answer", inconclusive=True)
    health.answered(100)
    health.succeeded()
    assert health.state == "frozen"
    health.thawed()
    assert health.state == "up"


@pytest.mark.parametrize(
    ("replicas", "chosen"),
    [
        ({"a": ("up", "m"), "b": ("failing", "m"), "c": ("silent", "m")}, "a"),
        ({"a": ("down", "m"), "b": ("failing", "m")}, "b"),
        ({"a": ("failing", "m"), "b": ("failing", "m"), "c": ("silent", "m")}, "ab"),
        ({"a": ("frozen", "m"), "b": ("silent", "m")}, "b"),
        ({"a": ("up", "m"), "b": ("failing", "n")}, "ab"),
        ({"a": ("down", "m"), "b": ("frozen", "m"), "c": ("starting", "m")}, ""),
    ],
)
def test_suspects_serve_only_a_model_that_has_nothing_better(replicas, chosen):
    assert in_rotation(replicas) == set(chosen)


def test_a_draining_replica_is_no_substitute():
    assert "b" in in_rotation({"a": ("up", "m"), "b": ("failing", "m")}, draining={"a"})


def test_idle_time_is_no_stall():
    progress = Liveness(advanced=1)
    progress.hold(100)
    assert progress.stalled_since == 100
    progress.advance(101.5)
    assert progress.stalled_since == 101.5
    progress.hold(None)
    assert progress.stalled_since == float("inf")


def test_a_stall_outlasts_clients_that_give_up():
    progress = Liveness()
    for oldest in (10, 20, 30):
        progress.hold(oldest)
    assert progress.stalled_since == 10
