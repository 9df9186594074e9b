"""What `slack` learns from traffic: costs, answers' lengths and demand."""

from math import e
from random import Random

import pytest
from pytest import approx

from gateway.core.request import Placement, Usage
from gateway.core.slo import Slo
from gateway.policies.slack.cost import PRIOR, SETTLED, Cost
from gateway.policies.slack.delays import Delays
from gateway.policies.slack.demand import Demand
from gateway.policies.slack.lengths import Lengths
from tests.core.fleet import job
from tests.policies.engines import decoding, price, priced

STEPS = [100, 0, 0, 0, 0, 0]  # 0.8 s by the prior
TRUTH = [0.012, 1e-7, 5e-5, 2e-5, 2e-9, 0.02]


def teach(cost, truth, windows, seed=0):
    draw = Random(seed)
    for _ in range(windows):
        steps, sequences, new = draw.uniform(5, 40), draw.uniform(1, 200), draw.choice([0, draw.uniform(100, 9000)])
        context = steps * sequences * draw.uniform(100, 2000)
        work = [steps, context, steps * sequences, new, new * new / 2, draw.randint(1, 9) if new else 0]
        cost.learn(work, sum(weight * amount for weight, amount in zip(truth, work, strict=True)))
    return cost


def test_prices_of_work():
    cost = price(Cost(), context=1e-6, decoded=1e-3, pairs=1e-8)
    assert cost.prefill(3000, 1000) == approx(0.1 + 1000 * 2500 * 1e-8)
    assert cost.step(5000, 3) == approx(0.018)


@pytest.mark.parametrize("scale", [0.2, 1, 5])
def test_every_cost_is_found_whatever_the_models_size(scale):
    truth = [scale * weight for weight in TRUTH]
    cost = teach(Cost(), truth, 150)
    assert (cost.weights[:3], cost.launch, cost.observations) == (approx(truth[:3], 0.05), approx(truth[5], 0.05), 150)
    # The two costs of a prompt rise together, so only their sum is well known.
    assert [cost.prefill(new, new) for new in (4000, 8000)] == approx([0.096 * scale, 0.224 * scale], rel=0.1)


def test_the_first_observation_moves_all_costs_by_their_doubt():
    """As shares of a weight squared, the doubt is 4 in common and 0.64 of its own; the noise is 10 ms + 5%."""
    cost, variance = Cost(), 4.64 * 0.8**2 + 0.09**2
    cost.learn(STEPS, 1.6)
    gains = [4.64, 4, 4, 4, 4, 0]
    assert cost.weights == approx([w * (1 + g * 0.8**2 / variance) for w, g in zip(PRIOR, gains, strict=True)], 1e-5, 0)
    assert cost.launch == 0


def test_a_surprise_counts_for_three_deviations_at_most():
    cost, variance = Cost(), 4.64 * 0.8**2 + 0.51**2
    cost.learn(STEPS, 10.0)
    assert cost.predict(STEPS) == approx(0.8 + 4.64 * 0.8**2 / variance * 3 * variance**0.5, rel=1e-4)


@pytest.mark.parametrize("factor", [0.4, 2.5])
def test_one_wild_window_moves_little_and_a_run_of_them_relearns(factor):
    cost = teach(Cost(), TRUTH, 150)
    cost.learn(STEPS, 1.2 * factor)
    assert cost.predict(STEPS) == approx(1.2, rel=0.15)
    teach(cost, [factor * weight for weight in TRUTH], 8, seed=1)
    assert (cost.step(1e5, 100), cost.prefill(4000, 4000)) == approx((0.027 * factor, 0.096 * factor), rel=0.15)


def test_no_work_is_free():
    cost = teach(Cost(), [0.012, 0, 0, 2e-5, 0, -0.001], 60)
    assert all(weight >= 0.01 * prior for weight, prior in zip(cost.weights[:5], PRIOR, strict=False))
    assert cost.weights[1] < 0.1 * PRIOR[1] and cost.launch == 0


def test_lengths_are_the_last_thousand_and_a_guess():
    lengths = Lengths()
    assert (lengths.longer(0), lengths.longer(64), lengths.mean) == (310, 305, 128)
    for tokens in [500] * 10 + [64] * 400 + [192] * 600:
        lengths.add(tokens)
    assert [lengths.longer(tokens) for tokens in (0, 64, 192)] == [1010, 605, 2.5]
    assert lengths.mean == approx((400 * 64 + 600 * 192 + 128) / 1001)


def test_answers_are_taken_to_be_long_until_sixty_have_ended():
    lengths = Lengths()
    for unseen in (75, 0):
        for _ in range(30):
            lengths.add(10)
        assert lengths.longer(64) == unseen + 5


def test_the_usual_delay_moves_by_a_millisecond_and_a_twentieth():
    delays, seen = Delays(), []
    for delay in (9, 9, 0, 0):
        delays.add_delay(delay)
        seen.append(delays.usual)
    assert seen == approx([0.001, 0.00205, 0.0009475, 0])


def offered(*costs, new=1000):
    """30 requests of 1,000 tokens, which over the horizon of 15 s is two a second."""
    demand = Demand()
    for _ in range(30):
        demand.arrived(job(tokens=1000), 100.0)
    for cost in costs:
        demand.placed(job(tokens=1000, placement=Placement(new_tokens=new)), cost)
    return demand


@pytest.mark.parametrize(
    ("costs", "new", "tpot", "seconds"),
    [
        ({}, 1000, None, 0.1),
        ({"pairs": 1e-7}, 400, None, 0.04 + 400 * 800 * 1e-7),
        ({"decoded": 1e-3, "context": 1e-6}, 1000, None, 0.1 + 200 * (1e-3 + 1100e-6)),
        ({"launch": 0.02}, 1000, None, 0.12),
        ({"launch": 0.02}, 100, None, 0.02),
        ({}, 1000, 0.05, 0.1 / 0.8),
        ({}, 1000, 0.01, 0.1 / 0.1),
    ],
)
def test_demand_is_the_rate_times_a_requests_work_over_the_time_that_steps_leave(costs, new, tpot, seconds):
    demand, cost = offered(*[price(Cost(), **costs)] * 2, new=new), price(Cost(), **costs)
    assert demand.replicas(100.0, 200, tpot) == approx(2 * seconds)
    assert demand.replicas(115.0, 200, tpot) == approx(2 * seconds / e)
    demand.placed(job(tokens=1000, placement=Placement(new_tokens=new)), cost)
    assert demand.replicas(115.0, 200, tpot) == approx(2 * seconds / e)
    assert demand.replicas(300.0, 200, tpot) == 0


def test_demand_is_priced_by_the_median_settled_replica_or_else_the_best_known():
    costs = [price(Cost(), token=token) for token in (1e-4, 2e-4, 9e-4, 8e-4)]
    costs[3].observations = SETTLED - 1
    assert offered(*costs).replicas(100.0, 0, None) == approx(0.4)
    for cost in costs[:3]:
        cost.observations = 1
    assert offered(*costs).replicas(100.0, 0, None) == approx(1.6)
    assert offered().replicas(100.0, 0, None) == approx(2 * Cost().prefill(1000, 1000))


def test_a_models_demand_goes_by_its_own_slo_and_answers():
    dispatcher = priced(costs={"decoded": 1e-3}, model_slos={"m": Slo(tpot=0.02)})
    dispatcher.end(decoding(dispatcher, tokens=1000), 0.0, Usage(1000, 72))  # with the guess, 100 on average
    assert dispatcher.predictor.demand(dispatcher.settings, 0.0) == {"m": approx((0.1 + 0.1) / 0.5 / 15)}
