"""Replicas that answer as a test tells them to, over real sockets.

    with ScriptedReplica() as replica:
        replica.next(status(500), stream(ROLE, token("a"), then=reset))  # one script for each coming request
        ...
        assert replica.received[0].json["model"] == "m"

A script is a function of the Turn. A request with no script waiting gets `replica.default`.
"""

import json
import select
import socket
import struct
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
DONE = b"data: [DONE]\n\n"


def event(payload, name=None):
    data = b"data: %b\n\n" % json.dumps(payload, separators=(",", ":"), ensure_ascii=False).encode()
    return b"event: %b\n%b" % (name.encode(), data) if name else data


def chunk(delta, finish=None, id="chatcmpl-1", **more):
    return event({"id": id, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}], **more})


def token(text, **more):
    return chunk({"content": text}, **more)


def usage_chunk(usage=USAGE, id="chatcmpl-1"):
    return event({"id": id, "choices": [], "usage": usage})


def error_event(code, message="no"):
    return event({"error": {"message": message, "type": "Error", "param": None, "code": code}})


ROLE = chunk({"role": "assistant", "content": ""})
FINISH = chunk({}, "stop")
ANSWER = [ROLE, token("one"), token(" two"), token(" three"), FINISH]
WHOLE = {"id": "chatcmpl-1", "choices": [{"index": 0, "message": {"content": "one two three"}}], "usage": USAGE}


class Turn(BaseHTTPRequestHandler):
    """One connection. The replica's `received` holds a snapshot of each request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        replica = self.server.replica
        path = self.path.partition("?")[0].removeprefix(replica.base_path)
        if path in replica.pages:
            self.reply(*replica.pages[path])
        elif path == "/v1/models":
            self.reply(200, {"object": "list", "data": [{"id": name, "object": "model"} for name in replica.models]})
        elif path.startswith(("/health", "/metrics", "/version")):
            self.reply(404, b"")
        else:
            self.do_POST()

    def do_POST(self):
        replica = self.server.replica
        self.request_seen = Received(self, self.rfile.read(int(self.headers.get("content-length", 0))))
        replica.received.append(self.request_seen)
        script = replica.scripts.popleft() if replica.scripts else replica.default
        script(self)

    def handle(self):
        with suppress(OSError):
            super().handle()

    def log_message(self, *_):
        pass

    def reply(self, code, body, content_type="application/json", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.begin(code, content_type, **headers, content_length=len(body))
        self.wfile.write(body)

    def begin(self, code=200, content_type="text/event-stream; charset=utf-8", **headers):
        self.send_response(code)
        for name, value in {"content_type": content_type, **(headers or {"transfer_encoding": "chunked"})}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def send(self, *pieces):
        for piece in pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))


class Received:
    def __init__(self, turn, body):
        self.method, self.path, self.headers, self.body = turn.command, turn.path, turn.headers, body
        self.connection = turn.client_address
        self.aborted = False  # set by `hang`

    @property
    def json(self):
        return json.loads(self.body)


def end(turn):
    turn.send(b"")


def close(turn):
    turn.close_connection = True


def reset(turn):
    turn.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    turn.rfile.close()
    turn.connection.close()
    close(turn)


def hang(turn):
    """Say nothing until the gateway hangs up."""
    select.select([turn.connection], [], [])
    turn.request_seen.aborted = True
    close(turn)


def status(code, body=None, **headers):
    body = {"error": {"message": f"scripted {code}", "code": code}} if body is None else body
    return lambda turn: turn.reply(code, body, **headers)


def stream(*steps, then=end):
    """A step is an event to send, or a function to call, such as a `threading.Event`'s `wait`."""

    def script(turn):
        turn.begin()
        for step in steps:
            turn.send(step) if isinstance(step, bytes) else step()
        then(turn)

    return script


def answer(turn):
    """A healthy chat reply, streamed if asked."""
    request = turn.request_seen.json if turn.request_seen.body.startswith(b"{") else {}
    if not request.get("stream"):
        return turn.reply(200, WHOLE)
    usage = [usage_chunk()] if (request.get("stream_options") or {}).get("include_usage") else []
    return stream(*ANSWER, *usage, DONE)(turn)


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def process_request(self, request, client_address):
        self.connections.append(request)
        super().process_request(request, client_address)


class ScriptedReplica:
    def __init__(self, models=("m",), port=0, tls=None, base_path="", host="127.0.0.1"):
        self.models, self.base_path = list(models), base_path
        self.pages = {"/health": (200, b"")}  # also /metrics, /health_generate and /v1/models
        self.default, self.scripts, self.received = answer, deque(), []
        self._server = Server((host, port), Turn)
        self._server.replica, self._server.connections = self, []
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}{base_path}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def next(self, *scripts):
        self.scripts.extend(scripts)

    def kill(self):
        """Stop listening and cut every connection."""
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
