"""Responses in vLLM's shapes, written as the engine makes progress."""

import struct
import time
from base64 import b64encode
from collections.abc import Callable
from typing import Any
from uuid import uuid4

from msgspec.json import encode

from loadtest.twin.sequence import Sequence
from loadtest.twin.server.connection import Connection, chunk
from loadtest.twin.server.requests import SimBody

WORD = " tok"  # every generated token
VECTOR = [0.25] * 16  # every embedding

Writer = Callable[[int], None]  # sends so many tokens


def named_event(kind: str, **fields: Any) -> bytes:
    return chunk(b"event: %b\ndata: %b\n\n" % (kind.encode(), encode({"type": kind, **fields})))


class Reply:
    """The answer to one request, which has a sequence for each choice. Each sequence's `owner` is its reply."""

    def __init__(self, connection: Connection, body: SimBody, model: str) -> None:
        self.connection = connection
        self.arrived = time.monotonic()
        self.choices: dict[Sequence, int] = {}  # to its index
        self.firsts: dict[Sequence, float] = {}
        self.reasons: dict[Sequence, str] = {}
        self._body = body
        self._model = model
        self._ended = 0

    def add(self, sequence: Sequence, reason: str) -> None:
        sequence.owner = self
        self.choices[sequence] = len(self.choices)
        self.reasons[sequence] = reason

    def open(self) -> None:
        """Called before the request is queued."""

    def begin(self, sequence: Sequence) -> None:
        """Called ahead of a choice's first token."""

    def writer(self, sequence: Sequence) -> Writer | None:
        """For each token of this choice but the last."""
        return None

    def end(self, sequence: Sequence) -> None:
        self._ended += 1
        if self._ended == len(self.choices):
            self._close()

    def _close(self) -> None:
        raise NotImplementedError

    def _repeating(self, token: bytes) -> Writer:
        write = self.connection.write
        return lambda tokens: write(token * tokens)


class Embeddings(Reply):
    def _close(self) -> None:
        packed = b64encode(struct.pack(f"<{len(VECTOR)}f", *VECTOR)).decode()
        vector = packed if self._body.encoding_format == "base64" else VECTOR
        data = [{"index": index, "object": "embedding", "embedding": vector} for index in self.choices.values()]
        tokens = sum(sequence.prompt for sequence in self.choices)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        self.connection.respond(200, encode({"object": "list", "model": self._model, "data": data, "usage": usage}))


class Generation(Reply):
    def __init__(self, connection: Connection, body: SimBody, model: str, *, chat: bool) -> None:
        super().__init__(connection, body, model)
        self._chat = chat
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": ("chatcmpl-" if chat else "cmpl-") + uuid4().hex[:16],
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def _close(self) -> None:
        choices = []
        for sequence, index in self.choices.items():
            text = WORD * sequence.output
            said = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
            choices.append({"index": index, **said, "logprobs": None, "finish_reason": self.reasons[sequence]})
        self.connection.respond(200, encode({**self._head, "choices": choices, "usage": self._usage()}))

    def _usage(self) -> dict[str, Any]:
        prompts = list(self.choices)[:: self._body.n or 1]
        prompt, output = sum(sequence.prompt for sequence in prompts), sum(sequence.output for sequence in self.choices)
        return {
            "prompt_tokens": prompt,
            "total_tokens": prompt + output,
            "completion_tokens": output,
            "prompt_tokens_details": {"cached_tokens": sum(sequence.cached or 0 for sequence in prompts)},
        }


class Stream(Generation):
    def open(self) -> None:
        self.connection.open_stream()

    def begin(self, sequence: Sequence) -> None:
        if self._chat:
            self.connection.write(self._event(sequence, {"delta": {"role": "assistant", "content": ""}}))

    def writer(self, sequence: Sequence) -> Writer:
        return self._repeating(self._token(sequence))

    def _token(self, sequence: Sequence, reason: str | None = None) -> bytes:
        return self._event(sequence, {"delta": {"content": WORD}} if self._chat else {"text": WORD}, reason)

    def end(self, sequence: Sequence) -> None:
        self.connection.write(self._token(sequence, self.reasons[sequence]))
        super().end(sequence)

    def _close(self) -> None:
        if self._body.stream_options and self._body.stream_options.include_usage:
            self.connection.write(self._data(choices=[], usage=self._usage()))
        self.connection.close_stream(chunk(b"data: [DONE]\n\n"))

    def _event(self, sequence: Sequence, said: dict[str, Any], reason: str | None = None) -> bytes:
        return self._data(
            choices=[{"index": self.choices[sequence], **said, "logprobs": None, "finish_reason": reason}]
        )

    def _data(self, **fields: Any) -> bytes:
        return chunk(b"data: %b\n\n" % encode({**self._head, **fields}))
