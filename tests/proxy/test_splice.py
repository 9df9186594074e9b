"""Through the HTTP parser or past it, the client gets the same stream and the record the same count."""

from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import httptools
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.request import Request
from gateway.fleet.backend import parse_backend
from gateway.proxy.attempt import send_or_refuse
from gateway.proxy.client import Client
from gateway.proxy.exchange import Call, Exchange, Trigger
from gateway.proxy.reader import HttpRequest
from gateway.proxy.routes import CHAT
from gateway.proxy.upstream import ConnectionPool
from tests.proxy.strategies import PROPERTY, cuts_of
from tests.proxy.test_meter import texts
from tests.scripted import DONE, FINISH, ROLE, token

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def framed(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def relay(reads):
    """What the client's socket was given, the body that makes, and the outputs counted."""
    written, body, backend = [], [], parse_backend("127.0.0.1:1")
    upstream = ConnectionPool().take(backend, fresh=True)
    upstream.transport = Mock()
    proxy = MagicMock(draining=False, held_bytes=0, **{"telemetry.tracer": None, "telemetry.started": 0.0})
    proxy.fleet.backend.return_value, proxy.pool.take.return_value = backend, upstream
    client = Client(proxy, set())
    client.transport = Mock(write=written.append, is_closing=lambda: False)
    client.request = HttpRequest(proxy, keep_alive=True)
    exchange = Exchange(proxy, client, client.request, CHAT)
    exchange.request = Request(arrived=0.0, model="m", prompt_tokens=1)
    exchange.request.placement.replica, exchange.call = "a", Call(exchange.request, b"")
    exchange.advance(Trigger.ADMIT)
    send_or_refuse(exchange)
    for read in (HEAD, *reads, framed(b"")):
        upstream.data_received(read)
    httptools.HttpResponseParser(SimpleNamespace(on_body=body.append)).feed_data(b"".join(written))
    [record] = [call.args[0] for call in proxy.telemetry.finish.call_args_list]
    assert record.outcome == "ok"
    return written, b"".join(body), record.output_tokens


def test_a_token_is_passed_as_the_chunk_it_came_in():
    reads = [framed(event) for event in (ROLE, token("a"), token("b"), token("c"), FINISH, DONE)]
    written, _, outputs = relay(reads)
    assert [read for read in reads if any(read is data for data in written)] == reads[2:4]
    assert outputs == 3


@PROPERTY
@given(st.lists(texts, max_size=8), st.data())
def test_any_chunks_in_any_reads(pieces, data):
    events = [ROLE, *map(token, pieces), FINISH, DONE]

    def cut_some(parts):
        cuts = [data.draw(st.just([0, len(part)]) | cuts_of(len(part))) for part in parts]
        return [part[start:end] for part, at in zip(parts, cuts, strict=True) for start, end in pairwise(at)]

    reads = cut_some([framed(chunk) for chunk in cut_some(events)])
    for at in sorted(data.draw(st.sets(st.integers(1, len(reads) - 1), max_size=3)), reverse=True):
        reads[at - 1 : at + 1] = [reads[at - 1] + reads[at]]
    assert relay(reads)[1:] == (b"".join(events), sum(map(bool, pieces)))
