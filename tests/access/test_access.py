import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.access.access import ANYONE, Access, presented_key
from gateway.access.tenant import Tenant, hex_salt


def tenant(name="acme", **limits):
    return Tenant(name, keys=(f"{name}-key",), **limits)


@pytest.mark.parametrize(
    ("authorization", "x_api_key", "key"),
    [
        (b"Bearer k", None, b"k"),
        (b"bearer   k ", None, b"k"),
        (None, b"k", b"k"),
        (b"Basic dXNlcg==", b"k", b"k"),
        (b"Bearer ", b"k", b"k"),
        (b"k", None, None),
        (None, b"", None),
    ],
)
def test_a_key_comes_from_either_header(authorization, x_api_key, key):
    assert presented_key(authorization, x_api_key) == key


def test_without_keys_everyone_is_let_in():
    assert Access([Tenant()]).identify(b"anything") is ANYONE


def test_with_keys_only_their_holders_are():
    access = Access([acme := tenant()])
    assert access.identify(b"acme-key") == acme
    assert [access.identify(key).status for key in (None, b"", b"acme-ke", b"\xff")] == [401] * 4


def test_a_model_that_is_not_allowed_is_forbidden():
    access = Access([acme := tenant(models=frozenset({"small"}))])
    assert access.admit(acme, "small", 1, 0) is None
    assert access.admit(acme, "large", 1, 0).status == 403


def test_retry_after_is_when_the_next_request_fits():
    access = Access([acme := tenant(requests_per_minute=6)])
    assert [access.admit(acme, "m", 1, 0) for _ in range(6)] == [None] * 6
    refusal = access.admit(acme, "m", 1, 1.5)
    assert (refusal.status, refusal.reason, refusal.retry_after) == (429, "request_rate_limit", pytest.approx(8.5))
    assert access.admit(acme, "m", 1, 9.9)
    assert access.admit(acme, "m", 1, 10.01) is None


def test_output_tokens_are_owed_afterwards():
    access = Access([acme := tenant(tokens_per_minute=600)])
    assert access.admit(acme, "m", 100, 0) is None
    access.settle(acme, 100, 1100, 0)
    refusal = access.admit(acme, "m", 100, 0)
    assert (refusal.reason, refusal.retry_after) == ("token_rate_limit", 60)


def test_a_request_that_never_ran_is_refunded():
    access = Access([acme := tenant(tokens_per_minute=600)])
    access.admit(acme, "m", 600, 0)
    access.settle(acme, 600, 0, 0)
    assert access.admit(acme, "m", 600, 0) is None


def test_a_refusal_by_one_limit_takes_nothing_from_the_other():
    access = Access([acme := tenant(requests_per_minute=2, tokens_per_minute=100)])
    assert access.admit(acme, "m", 90, 0) is None
    assert access.admit(acme, "m", 90, 0).reason == "token_rate_limit"
    assert access.admit(acme, "m", 10, 0) is None


def test_a_prompt_over_the_whole_allowance_says_so():
    access = Access([acme := tenant(tokens_per_minute=100)])
    assert "the prompt alone" in access.admit(acme, "m", 101, 0).message


def test_a_reload_does_not_refill_the_bucket():
    access = Access([acme := tenant(requests_per_minute=1)])
    access.admit(acme, "m", 1, 0)
    access.configure([raised := tenant(requests_per_minute=2)])
    assert access.admit(raised, "m", 1, 0) is None
    assert access.admit(raised, "m", 1, 0).status == 429


def test_what_another_gateway_let_in_counts_here_and_is_not_told_back():
    acme = tenant(requests_per_minute=2)
    here, there = Access([acme]), Access([acme])
    there.admit(acme, "m", 1, 0)
    there.admit(acme, "m", 1, 0)
    here.hear(there.report(), 0)
    assert here.admit(acme, "m", 1, 0).status == 429
    assert here.report() is None
    assert there.report() is None


@given(st.lists(st.floats(0, 30), max_size=200), st.integers(1, 50))
def test_no_order_of_arrivals_beats_the_rate(gaps, limit):
    access = Access([acme := tenant(requests_per_minute=limit)])
    now = admitted = 0
    for gap in gaps:
        now += gap
        admitted += access.admit(acme, "m", 1, now) is None
    assert admitted <= limit + now * limit / 60 + 1e-6


def test_a_clients_salt_stays_inside_its_tenants():
    acme, other = tenant(cache_salt=hex_salt("a")), tenant("other", cache_salt=hex_salt("b"))
    salts = {acme.salt(None), acme.salt("x"), other.salt(None), other.salt("x"), other.salt(acme.cache_salt)}
    assert len(salts) == 5
    assert ANYONE.salt("x") == "x"
