import os
import time
from functools import partial
from operator import call

import pytest

from loadtest.live import progress
from loadtest.parallel import Workers, worked


@pytest.mark.parametrize("size", [1, 2])
def test_results_come_in_order_and_errors_are_raised(size):
    told = []
    with Workers(size, told.append) as workers:
        assert (list(workers.map(worked, [2, 3])), sorted(told)) == ([None, None], [2, 3])
        assert list(workers.map(call, [partial(time.sleep, 0.05), int, str])) == [None, 0, ""]
        with pytest.raises(ValueError, match="invalid literal"):
            list(workers.map(int, ["1", "x"]))
        assert list(workers.map(abs, range(-3, 1))) == [3, 2, 1, 0]


def test_no_worker_outlives_its_context_and_one_that_dies_is_reported():
    with Workers(2) as workers:
        pids = set(workers.map(call, [os.getpid] * 2))
        assert next(workers.map(time.sleep, [0, 600])) is None
        with pytest.raises(OSError, match="ended unexpectedly"):
            list(workers.map(os._exit, [1]))
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_countdown_is_quiet_at_first_and_then_tells_the_time_left(monkeypatch, capsys):
    now = 0.0
    monkeypatch.setattr(progress, "monotonic", lambda: now)
    with progress.Countdown("Searching", 8) as countdown:
        countdown.advance()
        now, countdown.note = 10.0, "best 3/s"
        countdown.advance()
    assert capsys.readouterr().err == "Searching, 25%, about 30 s left: best 3/s\n"
