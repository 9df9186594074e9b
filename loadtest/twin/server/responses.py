"""Answers of OpenAI's Responses API, in vLLM's shapes, and the conversations that `previous_response_id` continues."""

import time
from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from typing import Any
from uuid import uuid4

from msgspec.json import encode

from loadtest.twin.sequence import Sequence
from loadtest.twin.server.connection import Connection
from loadtest.twin.server.replies import WORD, Reply, Writer, named_event
from loadtest.twin.server.requests import ApiError, SimBody

MOST_STORED = 100_000
MOST_STORED_BYTES = 64 << 20


class ResponseHistory:
    """Each finished response's messages, as tokens. The oldest go first."""

    def __init__(self) -> None:
        self._stored: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def recall(self, response_id: str | None) -> bytes:
        if response_id is None:
            return b""
        if response_id not in self._stored:
            raise ApiError(f"Response with id '{response_id}' not found.", "response_id", 404)
        return self._stored[response_id]

    def keep(self, response_id: str, messages: bytes) -> None:
        self._stored[response_id] = messages
        self._bytes += len(messages)
        while self._bytes > MOST_STORED_BYTES or len(self._stored) > MOST_STORED:
            self._bytes -= len(self._stored.popitem(last=False)[1])


class ResponseReply(Reply):
    """Calls `answered(id, text)` before the client can know that it has ended."""

    def __init__(self, connection: Connection, body: SimBody, model: str, answered: Callable[[str, str], None]) -> None:
        super().__init__(connection, body, model)
        self._answered = answered
        self._id, self._item_id = f"resp_{uuid4().hex[:16]}", f"msg_{uuid4().hex[:16]}"
        self._created = int(time.time())
        self._numbers = count()

    def end(self, sequence: Sequence) -> None:
        self._answered(self._id, WORD * sequence.output)
        super().end(sequence)

    def _close(self) -> None:
        self.connection.respond(200, encode(self._whole()))

    def _response(self) -> dict[str, Any]:
        body = self._body
        return {
            "id": self._id,
            "created_at": self._created,
            "incomplete_details": None,
            "instructions": body.instructions,
            "model": self._model,
            "object": "response",
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": "auto" if body.tools else "none",
            "tools": body.tools or [],
            "max_output_tokens": body.max_output_tokens,
            "previous_response_id": body.previous_response_id,
            "status": "in_progress",
            "usage": None,
        }

    def _whole(self) -> dict[str, Any]:
        (sequence,) = self.choices
        cut = self.reasons[sequence] == "length"
        status = "incomplete" if cut else "completed"
        return self._response() | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(status, _part(WORD * sequence.output))],
            "status": status,
            "usage": {
                "input_tokens": sequence.prompt,
                "input_tokens_details": {"cached_tokens": sequence.cached or 0, "cache_write_tokens": 0},
                "output_tokens": sequence.output,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": sequence.prompt + sequence.output,
            },
        }

    def _item(self, status: str, *parts: dict[str, Any]) -> dict[str, Any]:
        return {"id": self._item_id, "content": parts, "role": "assistant", "status": status, "type": "message"}


class ResponseStream(ResponseReply):
    def open(self) -> None:
        self.connection.open_stream()
        response = self._response()
        self.connection.write(self._event("created", response=response) + self._event("in_progress", response=response))

    def begin(self, sequence: Sequence) -> None:
        self.connection.write(
            self._event("output_item.added", item=self._item("in_progress"), output_index=0)
            + self._in_part("content_part.added", part=_part(""))
        )

    def writer(self, sequence: Sequence) -> Writer:
        return lambda tokens: self.connection.write(b"".join([self._token() for _ in range(tokens)]))

    def _close(self) -> None:
        whole = self._whole()
        (item,) = whole["output"]
        (part,) = item["content"]
        self.connection.close_stream(
            self._token()
            + self._in_part("output_text.done", logprobs=[], text=part["text"])
            + self._in_part("content_part.done", part=part)
            + self._event("output_item.done", item=item, output_index=0)
            + self._event(whole["status"], response=whole)
        )

    def _token(self) -> bytes:
        return self._in_part("output_text.delta", delta=WORD, logprobs=[])

    def _in_part(self, kind: str, **fields: Any) -> bytes:
        return self._event(kind, content_index=0, item_id=self._item_id, output_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return named_event(f"response.{kind}", **fields, sequence_number=next(self._numbers))


def _part(text: str) -> dict[str, Any]:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": []}
