"""Everything that gateways keep in Redis, on real Sentinel groups and Clusters, through a failover."""

import json
import signal

import pytest

from gateway.fleet.link import RedisLink
from gateway.fleet.redis_locator import RedisLocator
from tests.fleet.traffic import ADMIN, chat, status
from tests.processes import gateway, wait_for
from tests.redis_groups import NAME, SENTINEL_PASSWORD, cluster_group, sentinel_group
from tests.scripted import status as answer

COST = 100


def experiments(weir):
    return [each["state"] for each in weir.http.get("/admin/experiments", headers=ADMIN).json()]


def rejoined(weir):
    return weir.output().count("sharing state through Redis") > 1 and status(weir)["peers"] == 1


@pytest.mark.services
@pytest.mark.parametrize(
    ("group", "tls", "fault"),
    [
        (sentinel_group, True, signal.SIGKILL),
        (sentinel_group, False, None),
        (cluster_group, True, signal.SIGKILL),
        (cluster_group, False, signal.SIGSTOP),
    ],
)
def test_load_budgets_and_experiments_are_shared_through_a_failover(a, tmp_path, group, tls, fault):
    a.default = answer(200, {"choices": [], "usage": {"prompt_tokens": COST - 1, "completion_tokens": 1}})

    def serve(url, state):
        tenants = {"t": {"api_keys": "k", "tokens_per_month": 5 * COST}}
        settings = {"redis": url, "admin_key": "admin-secret", "tenants": tenants, "state_file": str(tmp_path / state)}
        (config := tmp_path / f"{state}.yaml").write_text(json.dumps(settings))
        return gateway("--config", config, backends=[a.url])

    with group(tls) as redis:
        with serve(redis.url, "first") as first, serve(redis.url, "second") as second:
            wait_for(lambda: status(first)["peers"] == status(second)["peers"] == 1)
            first.http.post("/admin/experiments", json={"arms": "lmetric,kv-cost"}, headers=ADMIN).raise_for_status()
            wait_for(lambda: experiments(second) == ["running"])
            assert chat(first, key="k").status_code == 200
            assert not (tmp_path / "first").exists()

            redis.fail_over(fault)
            assert chat(second, key="k").status_code == 200
            wait_for(lambda: rejoined(first) and rejoined(second))
            assert chat(first, key="k").status_code == 200
            second.http.post("/admin/experiments/latest/stop", headers=ADMIN).raise_for_status()
            wait_for(lambda: experiments(first) == ["stopped"])
            assert first.stop() == second.stop() == 0
            assert not any(word in weir.output() for weir in (first, second) for word in ("-secret", "Traceback"))

        if group is sentinel_group:
            redis.sentinels[0].kill()
        with serve(redis.url if group is sentinel_group else redis.url_of(redis.nodes[::-1]), "third") as third:
            assert experiments(third) == ["stopped"]
            assert [chat(third, key="k").status_code for _ in range(3)] == [200, 200, 429]


@pytest.mark.services
async def test_a_wrong_name_password_or_certificate_is_named():
    with sentinel_group(tls=True) as group:
        for url, cause in (
            (group.url.replace(f"/{NAME}/", "/other/"), f"NAME from .'{NAME}'"),
            (group.url.replace(SENTINEL_PASSWORD, "wrong"), "invalid username-password"),
            (group.url.replace("ssl_ca_certs", "client_name"), "certificate verify failed"),
        ):
            locator = RedisLocator(url)
            with pytest.raises(RedisLink.ERRORS, match=cause):
                await locator.locate()
            await locator.close()
        locator = RedisLocator(group.url_of([group.master()]))
        assert await (await locator.locate()).keys.ping()
        await locator.close()


@pytest.mark.parametrize(
    ("url", "db"),
    [
        ("redis://a:1,b:2", 0),
        ("unix:///run/redis.sock?db=3", 3),
        ("redis://user:p@ss@a/4", 4),
        ("rediss+sentinel://:p%2Fw@a,[::1]:2/name/2?sentinel_password=x&ssl_check_hostname=false", 2),
    ],
)
def test_urls(url, db):
    assert RedisLocator(url).db == db


@pytest.mark.parametrize("url", ["a:1", "redis://a:1,b:x", "redis+sentinel:///name", "redis+sentinel://a/name/x"])
def test_bad_urls(url):
    with pytest.raises(ValueError):
        RedisLocator(url)
