import socket
import ssl
from pathlib import Path

import pytest
import trustme

from tests.fleet.traffic import (
    ADMIN,
    SLOW_ANSWER,
    TAKE_TURNS,
    Traffic,
    Unanswered,
    chat,
    load_page,
    reaches,
    replicas,
    served_by,
)
from tests.processes import free_port, gateway
from tests.scripted import ScriptedReplica


def test_models_adapters_and_late_replicas_are_found(a):
    a.pages["/metrics"] = (200, (Path(__file__).parent / "pages/vllm-0.26.txt").read_bytes())
    port = free_port()
    with gateway(backends=[a.url + "/v1/", f"127.0.0.1:{port}"]) as weir:
        assert weir.wait_for(lambda: replicas(weir)[a.url]["kv_tokens"]) == 462944
        assert chat(weir, "other").status_code == 503  # the replica that is down may have it
        with ScriptedReplica(["other"], port) as late:
            reaches(weir, late, "up")
            assert served_by(weir, model="other") == {late.url}
            assert chat(weir, "adapter").status_code == 404
            a.models.append("adapter")
            assert served_by(weir, model="adapter") == {a.url}
            assert {card["id"] for card in weir.http.get("/v1/models").json()["data"]} == {"m", "other", "adapter"}
        reaches(weir, late, "down")
        assert {card["id"] for card in weir.http.get("/v1/models").json()["data"]} == {"m", "adapter"}


def test_scraped_load_steers_and_a_hanging_page_stops_nothing(a, b):
    a.pages["/metrics"] = (200, load_page(running=9, waiting=50))
    b.pages["/metrics"] = hanging = Unanswered()
    with gateway("--policy", "queue-depth", backends=[a.url, b.url]) as weir:
        weir.wait_for(lambda: replicas(weir)[a.url]["waiting"] == 50)
        reaches(weir, b, "up")
        assert served_by(weir) == {b.url}
    hanging.set()


def test_each_rank_can_be_a_replica_with_its_own_load(a):
    a.pages["/metrics"] = (200, load_page(waiting=50, engine=0) + load_page(engine=1))
    with gateway("--ranks", "auto", "--policy", "queue-depth", "--admin-key", "admin-secret", backends=[a.url]) as weir:
        weir.wait_for(lambda: {row["waiting"] for row in replicas(weir).values()} == {50, 0})
        assert served_by(weir) == {f"{a.url}#1"}
        weir.http.post("/admin/replicas/drain", json={"url": f"{a.url}#1"}, headers=ADMIN).raise_for_status()
        assert served_by(weir, 1) == {f"{a.url}#0"}
    assert [request.headers["x-data-parallel-rank"] for request in a.received] == ["1"] * 6 + ["0"]


def test_an_https_replica_must_have_a_trusted_certificate(tmp_path):
    trusted, stranger = trustme.CA(), trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    good, bad = (ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) for _ in range(2))
    trusted.issue_cert("127.0.0.1").configure_cert(good)
    stranger.issue_cert("127.0.0.1").configure_cert(bad)
    with (
        ScriptedReplica(tls=good, base_path="/llm") as a,
        ScriptedReplica(tls=bad) as b,
        gateway("--backend-ca-file", tmp_path / "ca.pem", *TAKE_TURNS, backends=[a.url + "/v1", b.url]) as weir,
    ):
        assert served_by(weir) == {a.url}
        assert "certificate" in weir.wait_for(lambda: replicas(weir)[b.url]["reason"])


# Stands in for the system's resolver in the gateway's process: every name has the addresses in a file.
RESOLVER = """
import pathlib, socket

def getaddrinfo(host, *args, real=socket.getaddrinfo, **options):
    addresses = pathlib.Path(__file__).with_name("addresses").read_text().split()
    if not addresses:
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
    return [record for address in addresses for record in real(address, *args, **options)]

socket.getaddrinfo = getaddrinfo
"""


def test_replicas_come_and_go_in_dns_under_load(tmp_path):
    try:
        socket.create_server(("127.0.0.2", 0)).close()
    except OSError:
        pytest.skip("this system has only one loopback address")

    def publish(*addresses):
        (tmp_path / "next").write_text(" ".join(addresses))
        (tmp_path / "next").replace(tmp_path / "addresses")

    (tmp_path / "sitecustomize.py").write_text(RESOLVER)
    publish("127.0.0.1")
    with (
        ScriptedReplica() as a,
        ScriptedReplica(port=a.port, host="127.0.0.2") as b,
        ScriptedReplica(port=a.port, host="127.0.0.3") as c,
        gateway(*TAKE_TURNS, backends=[f"dns+http://vllm.test:{a.port}"], env={"PYTHONPATH": str(tmp_path)}) as weir,
    ):
        a.default = b.default = c.default = SLOW_ANSWER
        with Traffic(weir) as traffic:
            assert traffic.go_on() == {a.url}

            publish("127.0.0.1", "127.0.0.2")
            weir.wait_for(lambda: b.url in traffic.go_on())

            publish()
            weir.wait_for(lambda: "cannot look up vllm.test" in weir.output())
            weir.wait_for(lambda: traffic.go_on() == {a.url, b.url})
            assert set(replicas(weir)) == {a.url, b.url}

            publish("127.0.0.3")  # all at once, with no overlap
            weir.wait_for(lambda: set(replicas(weir)) == {c.url})
            a.kill()
            weir.wait_for(lambda: traffic.go_on() == {c.url})
        assert a.url not in weir.http.get("/metrics").text
        assert c.received[0].headers["host"] == f"vllm.test:{a.port}"
