"""vLLM's routes beyond OpenAI's and Anthropic's: each is held to the rules of its kind."""

import pytest

from tests.proxy.rig import HELLO, STREAM
from tests.scripted import ANSWER, DONE, ScriptedReplica, status

TEXT = "a word or two " * 300
TALK = [{"role": "user", "content": TEXT}]
TENANTS = {"t": {"api_keys": ["k"], "models": ["m"], "cache_salt": "secret"}}
KEY = {"authorization": "Bearer k"}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/classify", {"input": [TEXT]}),
        ("/pooling", {"messages": TALK}),
        ("/v2/embed", {"texts": [TEXT]}),
        ("/generative_scoring", {"query": TEXT, "items": ["a"]}),
        ("/v1/decisions", {"input": TEXT, "questions": []}),
        ("/v1/systemone", {"state": {"a": TEXT}, "questions": {}}),
        ("/v1/chat/completions/batch", {"messages": [TALK]}),
        ("/invocations", {"messages": TALK}),
        ("/invocations", {"prompt": TEXT}),
        ("/invocations", {"input": TEXT}),
        ("/invocations", {"query": "q", "documents": [TEXT]}),
        ("/invocations", {"text_1": "q", "text_2": TEXT}),
    ],
)
def test_keys_model_lists_controls_and_sizes_apply(start, path, fields):
    rig = start(status(200, {}), replicas=[ScriptedReplica(["m", "private"])], tenants=TENANTS)
    body = {"model": "m", "priority": -9} | fields
    assert rig.http.post(path, json=body, headers=KEY).status_code == 200
    assert rig.http.post(path, json=body).status_code == 401
    assert rig.http.post(path, json=body | {"model": "private"}, headers=KEY).status_code == 403
    (sent,) = rig.received
    assert (sent.path, sent.json.keys()) == (path, {"model", "cache_salt", *fields})
    assert rig.record().route == path
    assert 700 < rig.record().input_tokens < 1500


def test_an_invoked_stream_is_measured(start):
    rig = start()
    assert rig.http.post("/invocations", json=STREAM).content == b"".join(ANSWER) + DONE
    assert (rig.record().output_tokens, rig.record().estimated) == (3, False)


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        ({"model": "m", "messages": 1, "prompt": TEXT}, {}),  # vLLM would go on to try it as a completion
        ({"model": "m", "input": 1, "query": "q", "documents": [TEXT]}, {}),
        ({"model": "m", "requestType": "NEW_SESSION"}, {}),
        (HELLO, {"X-Amzn-SageMaker-Adapter-Identifier": "private"}),  # vLLM would put it in `model`
        (HELLO, {"X-Amzn-SageMaker-Adapter-Alias": "private"}),
    ],
)
def test_an_invocation_must_say_plainly_what_it_is(start, body, headers):
    rig = start()
    response = rig.http.post("/invocations", json=body, headers=headers)
    assert (response.status_code, response.json()["error"]["reason"], rig.received) == (400, "bad_invocation", [])


def test_a_batch_counts_each_conversation(start):
    rig = start()
    rig.http.post("/v1/chat/completions/batch", json={"model": "m", "messages": [TALK] * 3})
    assert rig.record().choices == 3


def test_coheres_usage_is_read_and_its_images_are_no_text(start):
    rig = start(status(200, {"meta": {"billed_units": {"input_tokens": 9, "image_tokens": 600}}}), status(200, {}))
    for _ in range(2):
        rig.http.post("/v2/embed", json={"model": "m", "images": ["data:image/png;base64," + "Qk9Y" * 100_000]})
    assert (rig.record().input_tokens, rig.record().estimated) == (609, False)
    assert rig.record(2).input_tokens < 10_000


def test_version_and_detokenize_need_a_key_and_leave_no_record(start):
    private, own = ScriptedReplica(["private"]), ScriptedReplica()
    own.pages["/version"] = 200, {"version": "0.35.0"}
    rig = start(replicas=[private, own], tenants=TENANTS)
    assert rig.http.get("/version", headers=KEY).json() == {"version": "0.35.0"}
    assert rig.http.post("/detokenize", json={"model": "m", "tokens": [1]}, headers=KEY).status_code == 200
    assert (rig.http.get("/version").status_code, rig.http.post("/detokenize", json={}).status_code) == (401, 401)
    assert (rig.records, private.received, own.received[0].path) == ([], [], "/detokenize")


def test_an_allowed_adapter_reaches_a_replica_and_counts_as_its_base_model(start):
    tenants = TENANTS | {"all": {"api_keys": ["all"]}}
    rig = start(status(404, {"error": "no such model"}), models={"m": {"adapters": "sql-*"}}, tenants=tenants)

    def ask(name, key="all"):
        return rig.http.post("/invocations", json=HELLO | {"model": name}, headers={"x-api-key": key}).status_code

    assert [ask("sql-made-up"), ask("sql-1"), ask("other"), ask("sql-/../x"), ask("sql-1", "k")] == [
        404,
        200,
        404,
        404,
        403,
    ]
    assert [sent.json["model"] for sent in rig.received] == ["sql-made-up", "sql-1"]
    assert (rig.record(2).model, rig.record(2).requested_model) == ("m", "sql-1")
    assert "sql-" not in rig.http.get("/metrics").text


def test_sessions_show_in_metrics_and_status(start):
    rig = start()
    page, shown = rig.http.get("/metrics").text, rig.http.get("/admin/status").json()
    assert f'weir_resident_sessions{{replica="{rig.replicas[0].url}"}} 0' in page and "weir_waiting_sessions 0" in page
    assert (shown["waiting_sessions"], shown["replicas"][0]["resident_sessions"]) == (0, 0)
