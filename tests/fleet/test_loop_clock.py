import pytest
from pytest import approx

from gateway import loop_clock
from gateway.loop_clock import BEAT, STALL, LoopClock


@pytest.fixture
async def clock(monkeypatch):
    """Its `beat` lets that many seconds pass before the next beat."""
    clock = LoopClock()
    clock.time, clock.told = 0.0, []
    monkeypatch.setattr(loop_clock, "monotonic", lambda: clock.time)
    clock.on_stall.append(lambda *span: clock.told.append(span))

    def beat(*gaps):
        for gap in gaps:
            clock.time += gap
            clock._timer.cancel()
            clock._beat()

    clock.beat = beat
    clock.start()
    yield clock
    clock.stop()


async def test_stalls_are_left_out_even_before_the_next_beat(clock):
    clock.beat(*[BEAT] * 20, 12, *[BEAT] * 20)
    clock.time += 5
    assert [clock.since(then) for then in (0, 0.5, 7, 13.5, 19)] == approx([2, 1.5, 1, 0.5, 0])
    assert clock.told == [approx((1, 13)), approx((14, 19))] and clock.waking


async def test_limits_still_run_out_on_a_loop_that_is_always_late(clock):
    clock.beat(*[0.5] * 11)
    assert clock.since(0) == approx(10 * STALL) and not clock.waking


async def test_lag_is_the_worst_of_the_last_minute(clock):
    clock.beat(BEAT + 2, *[BEAT] * 600, BEAT + 0.02)
    assert clock.lag == approx(2)
    clock.beat(*[BEAT] * 700)
    assert clock.lag == approx(0.02)
