import pytest

from gateway.policies.slack.delays import MEMORY, SAMPLE, Delays


def test_a_burst_of_late_tokens_does_not_carry_the_usual_delay_past_theirs():
    delays = Delays()
    for _ in range(500):
        delays.add_delay(0.2)
    assert delays.usual == pytest.approx(0.2, rel=0.1)


def test_intake_follows_a_spell_but_not_one_outlier_and_is_forgotten():
    delays = Delays()
    for intake in [0.01] * SAMPLE + [9.0]:
        delays.add_intake(intake, now=0.0)
    assert delays.intake == 0.01
    for _ in range(SAMPLE // 10):
        delays.add_intake(0.4, now=1.0)
    assert delays.intake == 0.4
    delays.expire(1.1 + MEMORY)
    assert delays.intake == 0
