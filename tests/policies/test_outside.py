"""Other people's policies: how they are found, what they are shown, and that their faults cost no request."""

import sys

import pytest

from gateway.core.errors import InputError
from gateway.core.gauges import Load
from gateway.core.policy import Policy
from gateway.core.slo import Slo
from gateway.policies.loading import known_policy, load_policy
from tests.core.fleet import arrive, fleet

SEEN = []


class Watching(Policy):
    def choose(self, request, replicas):
        asked = request.model, request.prompt_tokens, request.tenant, request.session, request.slo, request.waited_s
        SEEN.append((asked, [(r.url, r.inflight, r.waiting, r.kv_usage, r.cached_tokens(request)) for r in replicas]))
        return replicas[0]


class OneEach(Policy):
    def choose(self, request, replicas):
        return next((replica for replica in replicas if not replica.inflight), None)


class Raising(Policy):
    def choose(self, request, replicas):
        replicas.clear()
        raise KeyError("oops")


class Exiting(Policy):
    def choose(self, request, replicas):
        sys.exit(1)


class Naming(Policy):
    def choose(self, request, replicas):
        return replicas[0].url


class Zero(Policy):
    def choose(self, request, replicas):
        return 0


class Needy(Policy):
    def __init__(self, weight):
        self.weight = weight

    choose = OneEach.choose


def named(kind):
    return f"{__name__}:{kind.__name__}"


def test_it_is_shown_the_request_and_the_replicas():
    dispatcher = fleet(policy=named(Watching), slo=Slo(ttft=1.0))
    arrive(dispatcher, tokens=200, blocks=[1, 2])
    dispatcher.scraped(dispatcher.replicas["b"], Load(running=0, waiting=3, kv_usage=0.25), 0.0)
    arrive(dispatcher, 1.0, tokens=300, blocks=[1, 2, 3], tenant="t")
    assert SEEN[-1] == (("m", 300, "t", None, Slo(ttft=1.0), 0.0), [("a", 1, 0, 0.0, 200), ("b", 0, 3, 0.25, 0)])


def test_none_holds_a_request_and_the_oldest_gets_the_room():
    dispatcher = fleet(1, policy=named(OneEach))
    running, held = arrive(dispatcher), arrive(dispatcher)
    assert dispatcher.tick(0.5) == []
    assert held.waited_s == 0.5
    dispatcher.end(running, 0.501)
    newer = arrive(dispatcher, 0.502)
    assert dispatcher.tick(0.52) == [held]
    assert dispatcher.tick(31.0) == [newer]
    assert newer.placement.refusal.reason == "queue_timeout"


@pytest.mark.parametrize("kind", [Raising, Exiting, Naming, Zero])
def test_a_fault_falls_back_to_least_inflight_and_is_logged_once_and_counted(kind, caplog):
    dispatcher = fleet(policy=named(kind))
    assert sorted(arrive(dispatcher).placement.replica for _ in range(6)) == list("aaabbb")
    assert dispatcher.policy_errors == {named(kind): 6}
    assert [named(kind) in record.getMessage() for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("slak", "did you mean slack"),
        ("no_such_module:Mine", "No module named"),
        (f"{__name__}:Missing", "has no attribute"),
        (f"{__name__}:named", "subclass of weir.Policy"),
        (f"{__name__}:Policy", "defines `choose`"),
        (named(Needy), "weight"),
    ],
)
def test_a_name_that_leads_to_no_policy_is_refused_with_the_cause(name, cause):
    with pytest.raises(InputError, match=cause):
        load_policy(name)


def test_only_the_operator_can_have_a_module_imported(tmp_path, monkeypatch):
    (tmp_path / "here.py").write_text(f"from {__name__} import OneEach as Mine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(InputError, match="list it under `policies`"):
        known_policy("here:Mine")
    assert "here" not in sys.modules
    assert load_policy("here:Mine") == known_policy("here:Mine") == "here:Mine"


def test_an_installed_policy_goes_by_its_entry_point(tmp_path, monkeypatch):
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[weir.policies]\none-each = {named(OneEach)}\n")
    monkeypatch.syspath_prepend(tmp_path)
    dispatcher = fleet(1, policy=known_policy("one-each"))
    assert [arrive(dispatcher).placement.replica for _ in range(2)] == ["a", None]
