import pytest

from gateway.policies.slack.budget import Budget


def learned(prefills, follows=False):
    budget = Budget()
    for tokens, steps in prefills:
        budget.observe(tokens, steps, follows)
    budget.interrupt()
    return budget.tokens


# A run's last step is half full on average, so 4,608 tokens in 4 steps are 1,024 a step.
@pytest.mark.parametrize(
    ("prefills", "tokens"),
    [
        ([(4608, 4)] * 2, 8192),  # too few
        ([(4608, 4)] * 3, 1024),
        ([(4608, 2.9)] * 9, 8192),  # that may be the pipeline alone
        ([(512, 9)] * 9, 8192),  # too short to be chunked
        ([(4608, 4), (4608, 4), (10_500, 3)], 1024),  # one may have been cached
        ([(4608, 4), (10_500, 3), (10_500, 3)], 3000),
        ([(4608, 4), (4608, 4), (4608, 8), (4608, 16)], 1024),  # others shared their steps
        ([(1000, 50)] * 3, 512),
        ([(24_000, 1)] * 3, 16_000),
        ([(9000, 2)] * 3, 8192),  # only prefills in chunks lower it
        ([(4608, 4)] * 3 + [(5000, 2)] * 2, 2000),
        ([(10_500, 3)] * 2 + [(4608, 4)] * 30, 3000),
        ([(10_500, 3)] * 2 + [(4608, 4)] * 31, 1024),  # the last 32 count
    ],
)
def test_it_is_the_second_most_tokens_a_step_that_recent_prefills_showed(prefills, tokens):
    assert learned(prefills) == tokens


def test_short_prompts_that_wait_for_each_other_show_it_together():
    prompts = [(850, 1)] * 24
    assert (learned(prompts), learned(prompts, follows=True)) == (8192, 800)
