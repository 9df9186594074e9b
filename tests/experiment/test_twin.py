from dataclasses import replace

import pytest

from benchmarks.experiments import SwitchbackTrial, alone, ever_names_a_winner, switchback
from loadtest.workload.spec import WorkloadSpec

TRIAL = SwitchbackTrial("round-robin,slack", "qwen-27b-h100:1", WorkloadSpec(name="1024x32", rate=4.5), 20.0, 24)


def test_it_names_the_better_policy_and_the_gain_of_separate_runs():
    looks, _ = switchback(TRIAL, seed=1)
    assert {look.winner for look in looks} == {None, 1}
    gain = alone(TRIAL, "slack", seed=1) - alone(TRIAL, "round-robin", seed=1)
    assert looks[-1].attainment.estimate == pytest.approx(gain, rel=0.2)


def test_a_policy_seldom_beats_itself():
    same = replace(TRIAL, arms="slack,slack", slice_s=4.0)
    assert sum(ever_names_a_winner(same, seed)[0] for seed in range(10)) <= 2
