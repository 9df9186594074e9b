"""An OpenAI-compatible server that is not vLLM, with the quirks and faults that such servers have."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def count_words(text):
    return len(text.split())


class Stranger(ThreadingHTTPServer):
    """`script(reply)` answers each request of the load. Probes, which ask for one token, get a plain answer."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, *, script=None, count=count_words, template=0, tls=None, **quirks):
        super().__init__(("127.0.0.1", 0), Reply)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.script, self.count, self.template = script or Reply.answer, count, template
        self.quirks = {"models": ["m"], "routes": ["/v1/completions", "/v1/chat/completions"], **quirks}
        self.received, self.probes, self.keys = [], [], []
        self.released = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.released.set()
        self.shutdown()
        self.server_close()

    @property
    def prompts(self):
        return [text_of(body) for body in self.received]


def text_of(body):
    return body["prompt"] if "prompt" in body else "".join(message["content"] for message in body["messages"])


class Reply(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_GET(self):
        quirks = self.server.quirks
        if self.authorised() and self.path == "/v1/models":
            self.json({"data": [{"id": name, "max_model_len": quirks.get("context")} for name in quirks["models"]]})
        elif self.authorised():
            self.json({"detail": "no"}, 405 if self.path in quirks["routes"] else 404)
        else:
            self.json({"error": "Unauthorized"}, 401)

    def do_POST(self):
        self.body = body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server, rejected = self.server, self.server.quirks.get("rejects")
        if self.path not in server.quirks["routes"] or body["model"] not in server.quirks["models"]:
            self.json({"error": {"message": "not found"}}, 404)
        elif self.path == "/tokenize":
            self.json({"count": self.prompt_tokens, "max_model_len": 4096})
        elif rejected in body:
            self.json({"error": {"message": f"Unrecognized request argument supplied: {rejected}"}}, 400)
        elif body.get("max_tokens") == 1 and not server.quirks.get("script_probes"):
            server.probes.append(body)
            self.answer()
        else:
            server.keys.append(self.headers["authorization"])
            server.received.append(body)
            server.script(self)

    def authorised(self):
        key = self.server.quirks.get("key")
        return key is None or self.headers["authorization"] == f"Bearer {key}"

    @property
    def prompt_tokens(self):
        return self.server.count(text_of(self.body)) + self.server.template

    def json(self, value, status=200, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"content-type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), text)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def begin(self, **headers):
        self.send_response(200)
        for name, value in {"content-type": "text/event-stream", "transfer-encoding": "chunked", **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def event(self, value):
        self.chunk(f"data: {value if isinstance(value, str) else json.dumps(value)}\n\n".encode())

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def role(self):
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})

    def tokens(self, count):
        for _ in range(count):
            self.event({"choices": [{"text": " a"} if "prompt" in self.body else {"delta": {"content": " a"}}]})

    def conclude(self, tokens, usage=True):
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        if usage:
            self.event({"choices": [], "usage": self.usage(tokens)})
        self.event("[DONE]")
        self.chunk(b"")

    def usage(self, tokens):
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": tokens}

    def answer(self, tokens=None, usage=True, **headers):
        tokens = self.body.get("max_tokens", 3) if tokens is None else tokens
        if not self.body["stream"]:
            self.json({"choices": [{"text": "a", "finish_reason": "length"}], "usage": self.usage(tokens)})
            return
        self.begin(**headers)
        self.tokens(tokens)
        self.conclude(tokens, usage)

    def hang(self):
        self.server.released.wait()
        self.cut()

    def cut(self):
        self.close_connection = True
