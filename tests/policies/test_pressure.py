"""Shares of a pool's time are averaged over 4 s, so a second's work just sent is a quarter of one replica."""

from math import e, exp

import pytest
from pytest import approx

from gateway.policies.slack.pressure import Backlog, Pressure, Proportion


def at(now=100.0, replicas=1):
    pressure = Pressure()
    pressure.advance(now, replicas)
    return pressure


def contended(replicas=1):
    """Requests have been held without a break for a minute."""
    pressure = at(40.0, replicas)
    for tenth in range(401, 1001):
        pressure.contend()
        pressure.advance(tenth / 10, replicas)
    return pressure


def test_a_backlog_that_empties_leaves_no_rounding_behind():
    backlog = Backlog()
    for sign, work in ((1, 0.1), (1, 0.2), (-1, 0.1)):
        backlog.add(sign, work, None)
    assert (backlog.requests, backlog.work) == (1, approx(0.2))
    backlog.add(-1, 0.2, None)
    assert (backlog.requests, backlog.work, backlog._tenants) == (0, 0, {})


@pytest.mark.parametrize(
    ("tenant", "work", "waits", "before"),
    [
        ("flood", 1, False, 11),
        ("flood", 1, True, 10),
        ("new", 2, False, 4),
        ("quiet", 1, True, 1),
        ("quiet", 1, False, 3),
    ],
)
def test_each_other_tenant_has_as_much_served_before_a_request_as_its_own(tenant, work, waits, before):
    backlog = Backlog()
    for name in ["flood"] * 10 + ["quiet"]:
        backlog.add(1, 1.0, name)
    assert backlog.before(work, tenant, waits=waits) == before


def test_a_proportion_fades_with_requests_and_with_time():
    proportion = Proportion(seconds=10.0, requests=4, calm=2)
    proportion.add(True)
    proportion.add(False)
    assert proportion.value == approx(0.75 / (1.75 + 2))
    proportion.age(10.0)
    assert proportion.value == approx(0.75 / (1.75 + 2 * e))


def test_scarcity_is_the_share_lost_over_a_twentieth():
    pressure = at()
    pressure.went_late(lost=False)
    assert pressure.scarcity == 0
    pressure.went_late(lost=True)
    assert pressure.scarcity == 1  # 1 of 1 + 10
    pressure.advance(110.0, 1)
    assert pressure.scarcity == approx(20 / (1 + 10 * e))


def test_the_rate_is_of_requests_sent_in_time():
    pressure = at()
    for _ in range(8):
        pressure.sent(0.1)
    pressure.advance(104.0, 1)
    assert pressure.rate == approx(2 / e)


def test_a_held_request_marks_the_next_100_ms_and_a_run_ends_after_4_s_without_one():
    pressure = at()
    pressure.contend()
    pressure.advance(104.0, 1)
    assert pressure.contended == approx(exp(-3.9 / 4) - 1 / e)
    for now, since in ((104.0, 100.0), (108.2, 108.2)):
        pressure.advance(now, 1)
        pressure.contend()
        assert pressure.since == since


@pytest.mark.parametrize(("work", "e2e", "strain"), [(8, 0, 0), (9, 0, 0.5), (11, 0, 1), (27, 10, 0.5)])
def test_strain_rises_from_80_to_100_percent_of_load(work, e2e, strain):
    """At first the work is spread over half of 10 s, or of three E2E limits."""
    pressure = at(replicas=2)
    pressure.offered(work, e2e)
    assert pressure.strain == approx(strain)


def test_an_idle_pool_clears_all_its_time_and_a_busy_one_what_timely_requests_leave():
    pressure = at(replicas=2)
    assert pressure.clears(30) == 60
    pressure.offered(9.0, 0.0)
    pressure.sent(6.0)
    assert pressure.clears(30) == approx(60 * 0.25)
    pressure.served_late(1.0)
    assert pressure.clears(30) == approx(60 * 0.375)


def test_a_contended_pool_clears_its_unused_capacity_unless_the_cache_is_what_holds_it_back():
    pressure = contended()
    pressure.offered(1.75, 0.0)
    assert pressure.clears(30) == approx(30 * (0.85 - 0.35))
    pressure.cramp()
    assert (pressure.clears(30), pressure.clears(2)) == approx((4, 2))  # the grace
    for _ in range(5):
        pressure.went_late(lost=False)
    assert pressure.clears(30) == approx(0.3)  # 5 of 5 + 50 are late


def test_late_work_displaces_four_requests_for_each_of_its_size_while_others_wait():
    pressure = contended(2)
    pressure.sent(0.5)
    assert pressure.displaced(1.0) == 0
    pressure.went_late(lost=True)
    assert pressure.displaced(1.0) == 0  # nothing waits, and the pool is under its capacity
    pressure.held.add(1, 0.1, None)
    assert pressure.displaced(1.0) == approx(8)
