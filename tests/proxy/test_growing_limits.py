"""A limit that grows with the prompt, from the configuration to the verdict."""

from tests.proxy.rig import CHAT, HELLO
from tests.scripted import WHOLE, status


def test_it_is_judged_by_the_servers_count_and_shown(start):
    sized = [status(200, WHOLE | {"usage": {"prompt_tokens": size, "completion_tokens": 1}}) for size in (1, 100_000)]
    rig = start(*sized, slo="ttft=1s+60ms/1k", models={"m": {"slo": {"e2e": "0.001ms+10ms/1k"}}})
    for _ in sized:
        rig.http.post(CHAT, json=HELLO)
    assert rig.record(2).slo == "e2e=0.001ms+10ms/1k"
    assert [verdict for *_, verdict in rig.gateway.telemetry.metrics.verdicts] == ["e2e", "good"]
    assert 'weir_slo_seconds{model="m",limit="e2e_per_1k"} 0.01\n' in rig.http.get("/metrics").text
    slo = rig.gateway.status()["slo"]
    assert (slo["ttft"], slo["ttft_per_1k"]) == (1, 0.06)
