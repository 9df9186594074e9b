"""Fuzzing of what reads a client's bytes: each input is understood or rejected, and nothing else happens."""

import json
from contextlib import suppress
from itertools import pairwise
from math import inf
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.access.tenant import Tenant
from gateway.core.prefix import PrefixHasher
from gateway.core.settings import Settings
from gateway.policies.loading import new_dispatcher
from gateway.proxy.admission import prepare
from gateway.proxy.body import HEAVY_NODES, USUAL_DEPTH, Body, Heavy
from gateway.proxy.dialects.base import Reading
from gateway.proxy.form import read_form
from gateway.proxy.limits import Limits, Rejected
from gateway.proxy.reader import HttpRequest, RequestReader
from gateway.proxy.routes import find_route
from gateway.proxy.stored import StoredResponses
from tests.proxy.rig import CHAT, HELLO, STREAM, raw
from tests.proxy.strategies import PROPERTY, cuts_of, damaged, json_values

FIELDS = st.sampled_from(
    """messages prompt input system tools n max_tokens min_tokens stream_options cache_salt priority response_format
    previous_response_id store documents continue_final_message""".split()  # noqa: SIM905
)
CHUNKED = b"POST /x HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2;a=b\r\nab\r\n1\r\nc\r\n0\r\nx-api-key: k\r\n\r\n"
FORM = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n--b--\r\n'


@patch.multiple("gateway.proxy.body", HEAVY_BYTES=inf, HEAVY_NODES=inf, HEAVY_VALUES=inf)  # there is no helper here
def call_for(body, path=CHAT, dispatcher=None):
    proxy = SimpleNamespace(
        limits=Limits(resume_streams=True),
        dispatcher=dispatcher or new_dispatcher(Settings()),
        fleet=SimpleNamespace(knows=lambda model: True, providers={}),
        hasher=PrefixHasher(),
        stored=StoredResponses(),
    )
    request = HttpRequest(proxy, body=bytearray(body if isinstance(body, bytes) else json.dumps(body).encode()))
    return prepare(
        SimpleNamespace(
            proxy=proxy, http=request, route=find_route(path.encode()), tenant=Tenant(), arrived=0.0, adapter=None
        )
    )


def read_requests(pieces):
    gate = SimpleNamespace(limits=Limits(), held_bytes=0, screen=lambda r: setattr(r, "max_body_bytes", 1000))
    reader = RequestReader(gate)
    for piece in pieces:
        reader.feed(piece)
    found = [r.refusal.status if r.refusal else (r.method, r.target, r.headers, bytes(r.body)) for r in reader.ready]
    reader.close()
    assert gate.held_bytes == 0
    return found


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if isinstance(value, dict) else value), default=0)


@PROPERTY
@given(damaged(raw() + CHUNKED + raw(headers=b"connection: upgrade\r\nupgrade: h2c\r\n")), st.data())
def test_requests_do_not_depend_on_the_split_and_carry_no_line_breaks(stream, data):
    found = read_requests([stream])
    assert found == read_requests(stream[start:end] for start, end in pairwise(data.draw(cuts_of(len(stream)))))
    for _, target, headers, _ in (request for request in found if not isinstance(request, int)):
        assert not set(target + b"".join(map(b"".join, headers))) & set(b"\r\n")


def test_pipelining_is_bounded():
    found = read_requests([raw(headers=b"connection: upgrade\r\nupgrade: h2c\r\n") * 2000])
    assert (len(found), found[-1]) == (129, 429)


def test_trailers_are_not_headers():
    assert read_requests([CHUNKED]) == [(b"POST", b"/x", [(b"transfer-encoding", b"chunked")], b"abc")]


@PROPERTY
@given(json_values)
def test_depth_is_exact_whatever_the_strings_hold(value):
    data, depth = json.dumps({"a": value, "b": "[{"}).encode(), depth_of([value])
    assert Body(data, Limits(max_json_depth=depth)).get("a") == value
    with pytest.raises(Rejected, match="depth"):
        Body(data, Limits(max_json_depth=depth - 1))


@pytest.mark.parametrize("depth", [USUAL_DEPTH, USUAL_DEPTH + 1])
@pytest.mark.parametrize("after", [b"", b',"a":1'])
def test_depth_is_exact_at_that_of_the_usual_body_even_in_a_field_that_is_replaced(depth, after):
    data = b'{"a":' * (depth - 1) + b"[1]" + b"}" * (depth - 2) + after + b"}"
    assert Body(data, Limits(max_json_depth=depth)).fields == json.loads(data)
    with pytest.raises(Rejected, match="depth"):
        Body(data, Limits(max_json_depth=depth - 1))


def test_a_short_body_of_many_objects_is_heavy():
    def body(objects):
        return Body(b'{"messages":[%b{}]}' % (b'{"a":1},' * objects), Limits(), only_light=True)

    assert len(body(HEAVY_NODES // 2 - 10).get("messages")) == HEAVY_NODES // 2 - 9
    with pytest.raises(Heavy):
        body(HEAVY_NODES // 2)


@PROPERTY
@given(
    st.sampled_from([CHAT, "/v1/completions", "/v1/responses", "/v1/messages"]), st.dictionaries(FIELDS, json_values)
)
def test_any_fields_make_a_sane_job_and_reach_the_replica(path, fields):
    body = STREAM | {"prompt": "a"} | fields
    with suppress(Rejected):
        call = call_for(body, path)
        sent = json.loads(call.body)
        assert "priority" not in sent and call.request.prompt_tokens >= 1 and call.request.choices >= 1
        assert all(sent[name] == body[name] for name in body.keys() - {"priority", "stream_options"})
        if call.transcript:
            call.transcript.note(b"", Reading(output=True, text="a"))
            assert json.loads(call.transcript.continuation() or call.body)["model"] == "m"


@PROPERTY
@given(damaged(json.dumps(STREAM | {"priority": 1, "n": 2, "tools": [{"a": "\\é"}]}).encode()))
def test_damaged_body_is_rejected_or_read_as_the_engine_would(data):
    with suppress(Rejected):
        call = call_for(data)
        sent = json.loads(call.body.decode(errors="replace"))
        assert "priority" not in sent and sent["model"] == call.request.model


@PROPERTY
@given(damaged(b"multipart/form-data; boundary=b"), damaged(FORM))
def test_damaged_form_is_rejected_or_read(content_type, body):
    with suppress(Rejected):
        assert len(read_form(content_type, body)) <= 1


def test_prefix_follows_the_decoded_prompt():
    system = {"role": "system", "content": "Sé bref. " * 200}
    first = HELLO | {"messages": [system, {"role": "user", "content": "a" * 600}]}
    blocks = call_for(first).request.blocks
    as_parts = {"content": [{"type": "text", "text": system["content"], "cache_control": {}}], "role": "system"}
    respelled = {"seed": 1, "messages": [as_parts, first["messages"][1]], "model": "m"}
    assert call_for(json.dumps(respelled, ensure_ascii=False, indent=2).encode()).request.blocks == blocks
    next_turn = first | {"messages": [*first["messages"], {"role": "assistant", "content": "b" * 600}]}
    assert call_for(next_turn).request.blocks[: len(blocks) - 1] == blocks[:-1]
    for change in ({"model": "other"}, {"cache_salt": "s"}, {"tools": [{"name": "f"}]}):
        assert not set(call_for(first | change).request.blocks) & set(blocks)


def test_token_ids_are_counted_exactly_and_media_apart():
    job = call_for({"model": "m", "prompt": [list(range(300))] * 2, "n": 3}, "/v1/completions").request
    assert (job.prompt_tokens, job.choices, len(job.blocks), job.block_tokens) == (600, 6, 5, 128)

    def with_image(data):
        image = {"type": "image_url", "image_url": {"url": data}}
        return call_for(HELLO | {"messages": [{"role": "user", "content": [image]}]}).request

    one, other = with_image("A" * 100_000), with_image("A" * 99_999 + "B")
    assert one.prompt_tokens < 1000 and one.blocks != other.blocks


@pytest.mark.parametrize("more", [b"", b',"priority":1', b',"stream_options":{}', b',"x":1e999'])
def test_an_edit_leaves_other_values_their_bytes(more):
    kept = b'"seed":1.50e1,"messages":[{"role":"user","content":"\\u00e9}"}]'
    sent = call_for(b'{"model":"m","stream":true,%b%b} \n' % (kept, more)).body
    assert kept in sent and json.loads(sent)["stream_options"]["include_usage"] and b"priority" not in sent
