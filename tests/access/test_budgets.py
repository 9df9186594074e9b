"""Tenants' limits and keys, without sockets."""

from datetime import datetime
from hashlib import sha256
from itertools import permutations

import pytest
from click.testing import CliRunner

from gateway.access.access import Access
from gateway.access.budgets import Budgets
from gateway.access.keeper import BudgetKeeper
from gateway.access.state_file import read_state
from gateway.access.tenant import Tenant
from gateway.background import Background
from gateway.config.schema import Config
from gateway.core.errors import InputError
from weir.__main__ import main

ACME = Tenant("acme", tokens_per_day=100, tokens_per_month=250)
HASH = sha256(b"k").hexdigest()


def test_a_day_renews_at_midnight_utc_and_a_month_on_the_first():
    now = datetime.fromisoformat("2027-12-29T23:59:00Z").timestamp()
    budgets = Budgets(lambda: now)
    budgets.spend(ACME, 99)
    assert budgets.refusal(ACME) is None
    budgets.spend(ACME, 1)
    refusal = budgets.refusal(ACME)
    assert (refusal.status, refusal.retry_after, refusal.should_retry) == (429, 60, False)
    assert refusal.message == "the budget of 100 tokens a day is spent; it renews at 2027-12-30T00:00:00Z"
    now += 60
    assert budgets.refusal(ACME) is None
    budgets.spend(ACME, 150)
    assert "a month is spent; it renews at 2028-01-01T00:00:00Z" in budgets.refusal(ACME).message
    now += 2 * 86400 - 1
    assert budgets.refusal(ACME).retry_after == 1
    now += 1
    assert budgets.refusal(ACME) is None and not budgets.counts


def test_copies_of_counts_add_up_once_in_any_order():
    first, second = Budgets(lambda: 0), Budgets(lambda: 0)
    copies = []
    for budgets, tokens in (first, 40), (first, 30), (second, 29):
        budgets.spend(ACME, tokens)
        copies.append(list(budgets.counts.items()))
    for order in permutations([*copies, copies[1]]):
        third = Budgets(lambda: 0)
        for copy in order:
            third.merge(copy)
        assert third.refusal(ACME) is None
        third.spend(ACME, 1)
        assert third.refusal(ACME)


def test_max_inflight_counts_other_gateways_until_they_fall_silent():
    access = Access([acme := Tenant("acme", max_inflight=2)])
    access.inflight.hear("other", {"acme": 1}, 0)
    assert access.admit(acme, "m", 1, 0) is None
    assert access.admit(acme, "m", 1, 2).reason == "tenant_inflight"
    assert access.admit(acme, "m", 1, 4) is None
    assert access.admit(acme, "m", 1, 4).status == 429
    access.settle(acme, 1, 5, 4)
    assert access.admit(acme, "m", 1, 4) is None


def test_a_hashed_key_lets_in_the_key_and_not_the_hash():
    access = Access([Tenant("acme", keys=(f"sha256:{HASH.upper()}", "other"))])
    assert [access.identify(text.encode()).status for text in (HASH, f"sha256:{HASH.upper()}")] == [401, 401]
    name = access.identify(b"k").key_id
    assert name not in HASH and name != access.identify(b"other").key_id
    access.configure([Tenant("acme", keys=("k",))])
    assert access.identify(b"k").key_id == name
    access.configure([Tenant("acme", keys=("k",))], "secret")
    assert access.identify(b"k").key_id != name


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ({"api_keys": f"sha256:{HASH[1:]}"}, "api_keys: a hashed key is sha256: and 64 hex digits"),
        ({"api_keys": "k", "admin_key": f"sha256:{HASH}"}, "admin_key: the same key is in api_keys"),
    ],
)
def test_bad_hashes_are_refused(keys, error):
    with pytest.raises(ValueError, match=error):
        Config.model_validate(keys)


def test_a_new_key_works_with_its_line_and_is_listed(tmp_path):
    key, line = CliRunner().invoke(main, ["keys", "new"]).stdout.splitlines()
    (config := tmp_path / "weir.yaml").write_text(f"tenants:\n  acme:\n    {line}\n")
    caller = Access([Tenant("acme", keys=(line.split('"')[1],))]).identify(key.encode())
    assert key not in line
    assert (
        CliRunner().invoke(main, ["keys", "list", str(config)]).stdout == f"{caller.key_id}  tenants.acme.api_keys[0]\n"
    )


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", "damaged"),
        (b'{"v":1,"spe', "damaged"),
        (b'{"v":1}', "damaged"),
        (b"\xff", "damaged"),
        (b'{"v":2}', "upgrade"),
    ],
)
def test_a_state_file_that_cannot_be_read_is_left_alone(tmp_path, content, error):
    (path := tmp_path / "state.json").write_bytes(content)
    with pytest.raises(InputError, match=error):
        BudgetKeeper(Budgets(), path, None, Background()).open()
    assert path.read_bytes() == content


def test_a_state_file_that_cannot_be_written_says_so(tmp_path):
    with pytest.raises(InputError, match="state_file: cannot write"):
        BudgetKeeper(Budgets(), tmp_path / "no" / "state.json", None, Background()).open()


async def test_damage_while_serving_is_reported_and_loses_nothing(tmp_path):
    path, budgets, background = tmp_path / "state.json", Budgets(), Background()
    keeper = BudgetKeeper(budgets, path, None, background)
    keeper.open()
    await keeper.save()
    path.write_text("notes")
    budgets.spend(ACME, 7)
    await keeper.save()
    assert path.read_text() == "notes" and "damaged" in background.failures["budgets"].error
    path.unlink()
    await keeper.save()
    assert list(read_state(path).values()) == [7, 7]
