"""One simulated replica's routes."""

import time
from collections.abc import Callable
from functools import partial

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST

from gateway import __version__
from gateway.core.record import SIMULATED_OWNER
from loadtest.twin.engine import Engine
from loadtest.twin.fleet import ReplicaSpec
from loadtest.twin.sequence import Sequence
from loadtest.twin.server.connection import Connection
from loadtest.twin.server.messages import MessageReply, MessageStream, messages_error
from loadtest.twin.server.metrics import EngineMetrics
from loadtest.twin.server.pacer import Pacer
from loadtest.twin.server.replies import WORD, Embeddings, Generation, Reply, Stream
from loadtest.twin.server.requests import ApiError, SimBody, check_length
from loadtest.twin.server.responses import ResponseHistory, ResponseReply, ResponseStream
from loadtest.twin.server.template import chat_prompt, render, token_count, token_ids

COMPLETION_TOKENS = 16  # the API's default cap on /v1/completions


class Routes:
    def __init__(self, spec: ReplicaSpec, model: str) -> None:
        engine = Engine(spec.profile, spec.speed)
        self._profile = spec.profile
        self._model = model
        self._metrics = EngineMetrics(engine, model)
        self._pacer = Pacer(engine, self._metrics)
        self._conversations = ResponseHistory()
        card = {
            "id": model,
            "object": "model",
            "created": int(time.time()),
            "owned_by": SIMULATED_OWNER,
            "root": spec.profile.name,
            "parent": None,
            "max_model_len": spec.profile.context_limit,
            **({"estimated": spec.profile.estimated} if spec.profile.estimated else {}),
        }
        self._pages = {
            "/health": b"",
            "/health_generate": b"",
            "/version": msgspec.json.encode({"version": __version__, "simulated": True}),
            "/v1/models": msgspec.json.encode({"object": "list", "data": [card]}),
        }
        self._posts: dict[str, Callable[[Connection, SimBody], None]] = {
            "/v1/chat/completions": partial(self._generate, chat=True),
            "/v1/completions": partial(self._generate, chat=False),
            "/v1/messages": self._message,
            "/v1/messages/count_tokens": self._count_tokens,
            "/v1/responses": self._respond,
            "/v1/embeddings": self._embed,
            "/tokenize": self._tokenize,
        }

    def handle(self, connection: Connection, method: str, path: str, content: bytes) -> None:
        if method == "POST" and path in self._posts:
            try:
                self._post(connection, path, content)
            except ApiError as error:
                body = messages_error(error) if path.startswith("/v1/messages") else error.body
                connection.respond(error.status, msgspec.json.encode(body))
        elif method == "GET" and path == "/metrics":
            connection.respond(200, self._metrics.page(), CONTENT_TYPE_LATEST.encode())
        elif method == "GET" and path in self._pages:
            connection.respond(200, self._pages[path])
        elif path in self._posts or path in self._pages:
            connection.respond(405, b"" if method == "HEAD" else b'{"detail":"Method Not Allowed"}')
        else:
            connection.respond(404, b"" if method == "HEAD" else b'{"detail":"Not Found"}')

    def _post(self, connection: Connection, path: str, content: bytes) -> None:
        try:
            self._posts[path](connection, self._read(content))
        except RecursionError:
            raise ApiError("Invalid request: it is nested too deeply.") from None

    def _read(self, content: bytes) -> SimBody:
        try:
            body = msgspec.json.decode(content, type=SimBody)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise ApiError(f"Invalid request: {error}") from None
        if body.model and body.model != self._model:
            raise ApiError(f"The model `{body.model}` does not exist.", "model", 404)
        if body.stream_options and not body.stream:
            raise ApiError("Stream options can only be defined when `stream=True`.", "stream_options")
        return body

    def _generate(self, connection: Connection, body: SimBody, *, chat: bool) -> None:
        reply = (Stream if body.stream else Generation)(connection, body, self._model, chat=chat)
        self._submit(reply, body, body.prompts("messages" if chat else "prompt"), None if chat else COMPLETION_TOKENS)

    def _message(self, connection: Connection, body: SimBody) -> None:
        body.required("max_tokens")
        body.n = body.ignore_eos = body.max_completion_tokens = None  # vLLM does not read these here
        reply = (MessageStream if body.stream else MessageReply)(connection, body, self._model)
        self._submit(reply, body, body.prompts("messages"))

    def _count_tokens(self, connection: Connection, body: SimBody) -> None:
        tokens = token_count(body.prompts("messages")[0])
        answer = {"input_tokens": tokens, "context_management": {"original_input_tokens": tokens}}
        connection.respond(200, msgspec.json.encode(answer))

    def _respond(self, connection: Connection, body: SimBody) -> None:
        body.n = body.min_tokens = body.max_tokens = None  # vLLM does not read these here
        body.max_completion_tokens = body.max_output_tokens
        messages = self._conversations.recall(body.previous_response_id) + render(body.items())

        def answered(response_id: str, text: str) -> None:
            if body.store is not False:
                self._conversations.keep(response_id, messages + render([{"role": "assistant", "content": text}]))

        reply = (ResponseStream if body.stream else ResponseReply)(connection, body, self._model, answered)
        self._submit(reply, body, [chat_prompt(body.tools, body.instructions, messages)])

    def _submit(self, reply: Reply, body: SimBody, prompts: list[bytes], default_cap: int | None = None) -> None:
        for prompt in prompts:
            tokens = token_count(prompt)
            output, reason = body.answer(tokens, self._profile.context_limit, default_cap)
            sequel = body.blocks(prompt + WORD.encode() * output, self._profile.block_tokens)
            blocks = sequel[: tokens // sequel[0][1]] if sequel else []
            for _ in range(body.n or 1):
                reply.add(Sequence(tokens, output, blocks, bool(body.stream), sequel=sequel), reason)
        self._pacer.submit(reply)

    def _embed(self, connection: Connection, body: SimBody) -> None:
        reply = Embeddings(connection, body, self._model)
        for prompt in body.prompts("input"):
            tokens = token_count(prompt)
            check_length(tokens, 0, self._profile.context_limit)
            reply.add(Sequence(tokens, 1, body.blocks(prompt, self._profile.block_tokens)), "stop")
        self._pacer.submit(reply)

    def _tokenize(self, connection: Connection, body: SimBody) -> None:
        tokens = token_ids(body.prompts("messages" if body.messages else "prompt")[0])
        answer = {"count": len(tokens), "max_model_len": self._profile.context_limit, "tokens": tokens}
        connection.respond(200, msgspec.json.encode(answer))
