import pytest

from gateway.policies.slack.budget import Budget


@pytest.mark.parametrize(
    ("prefills", "tokens"),
    [
        ([(4096, 4)] * 2, 8192),  # too few
        ([(4096, 4)] * 3, 1024),
        ([(4096, 2.9)] * 9, 8192),  # that may be the pipeline alone
        ([(512, 9)] * 9, 8192),  # too short to be chunked
        ([(4096, 4), (4096, 4), (9000, 3)], 1024),  # one may have been cached
        ([(4096, 4), (9000, 3), (9000, 3)], 3000),
        ([(4096, 4), (4096, 4), (4096, 8), (4096, 16)], 1024),  # others shared their steps
        ([(1000, 50)] * 3, 512),
        ([(16_000, 1)] * 3, 16_000),
        ([(16_000, 0.5)] * 3, 16_000),
        ([(9000, 2)] * 3, 8192),  # only prefills in chunks lower it
        ([(4096, 4)] * 3 + [(4000, 2)] * 2, 2000),
        ([(9000, 3)] * 2 + [(4096, 4)] * 30, 3000),
        ([(9000, 3)] * 2 + [(4096, 4)] * 31, 1024),  # the last 32 count
    ],
)
def test_it_is_the_second_most_tokens_a_step_that_recent_prefills_showed(prefills, tokens):
    budget = Budget()
    for prefill in prefills:
        budget.observe(*prefill)
    assert budget.tokens == tokens
