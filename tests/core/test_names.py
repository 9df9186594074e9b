from collections import Counter

import pytest

from gateway.core.names import Aliases, ModelSpec, ranked

KEYS = [str(number) for number in range(5000)]
ALIASES = Aliases({"big": ModelSpec(("claude-*", "gpt-4o", "old")), "small": ModelSpec(("claude-*haiku*", "a*a"))})


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("gpt-4o", "big"),
        ("gpt-4o-mini", "gpt-4o-mini"),
        ("claude-opus", "big"),
        ("claude-3-haiku-1", "small"),
        ("claude-served", "claude-served"),
        ("old", "big"),
        ("a", "a"),
        ("aa", "small"),
    ],
)
def test_the_most_exact_name_wins(name, model):
    assert ALIASES.resolve(name, {"claude-served", "old"}.__contains__) == model


def test_a_new_weight_moves_sessions_only_to_its_pool():
    before, after = ([ranked({"a": 60, "b": 30, "c": c}, key)[0] for key in KEYS] for c in (10, 30))
    assert {new for old, new in zip(before, after, strict=True) if old != new} == {"c"}
    assert Counter(after)["c"] / len(KEYS) == pytest.approx(0.25, abs=0.02)


def test_a_pools_share_is_divided_by_weight_and_one_without_weight_gets_none():
    orders = [ranked({"a": 60, "b": 30, "c": 10, "d": 0}, key) for key in KEYS]
    seconds = Counter(order[1] for order in orders if order[0] == "a")
    assert seconds["b"] / seconds.total() == pytest.approx(0.75, abs=0.03)
    assert all("d" not in order for order in orders)
