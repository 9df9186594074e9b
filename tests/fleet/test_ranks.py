"""Requests that a data-parallel server places by itself, whatever rank is asked for."""

import time

import pytest

from tests.fleet.traffic import load_page
from tests.proxy.conftest import start as start
from tests.proxy.rig import CHAT, HELLO
from tests.scripted import ScriptedReplica, answer


def server(version):
    replica = ScriptedReplica()
    replica.pages["/version"] = (200, {"version": version})
    return replica


@pytest.mark.parametrize(
    ("version", "path", "ranked"),
    [
        ("0.26.0", CHAT, True),
        ("0.36.0", "/v1/embeddings", False),
        ("0.32.0", "/v1/responses", False),
        ("0.33.0rc1.dev5+g12ab", "/v1/responses", True),
        ("dev", "/v1/responses", False),
    ],
)
def test_a_rank_is_used_or_not_claimed(start, version, path, ranked):
    rig = start(replicas=[server(version)], ranks=2)
    response = rig.http.post(path, json=HELLO | {"input": "a"})
    rank, url = rig.received[0].headers["x-data-parallel-rank"], rig.replicas[0].url
    assert (rank is not None) == ranked
    assert response.headers["x-weir-replica"] == rig.record().replica == (f"{url}#{rank}" if ranked else url)


def test_a_rank_is_not_frozen_for_work_that_another_is_doing(start, caplog):
    replica = server("0.26.0")
    replica.pages["/metrics"] = (200, load_page(engine=0) + load_page(running=1, engine=1))
    rig = start(lambda turn: (time.sleep(2), answer(turn)), replicas=[replica], ranks=2, stall_timeout=0.2)
    rig.call(lambda: rig.gateway.roster.drain(f"{replica.url}#1"))
    assert rig.http.post("/v1/embeddings", json={"model": "m", "input": "a"}).status_code == 200
    assert rig.record().attempts == 1 and "frozen" not in caplog.text
