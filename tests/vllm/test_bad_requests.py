"""Whatever status this release gives a bad request, it is the caller's error."""

from tests.vllm.servers import CONTEXT, REAL_VLLM
from tests.vllm.streams import CHAT, chat

pytestmark = REAL_VLLM
TOO_LONG = chat("word " * 2 * CONTEXT)
BAD = [
    ("/v1/messages", TOO_LONG),
    ("/v1/messages", chat(temperature=-1)),
    (CHAT, TOO_LONG),
    (CHAT, chat(logit_bias={"99999999": 1})),
    (CHAT, chat(structured_outputs={"regex": "("})),
]


def test_bad_requests_count_against_no_replica(pair, serve):
    weir = serve(pair)
    sent = [(path, body | {"stream": stream}) for path, body in BAD for stream in (False, True)] * 2
    for path, body in sent:
        weir.http.post(path, json=body)
    assert [record["outcome"] for record in weir.records(len(sent))] == ["invalid"] * len(sent)
    assert "failing" not in weir.output() and weir.metric("weir_replica_up") == 2
