"""Answers of Anthropic's Messages API, in vLLM's shapes."""

from typing import Any
from uuid import uuid4

from msgspec.json import encode

from loadtest.twin.sequence import Sequence
from loadtest.twin.server.replies import WORD, Reply, Writer, named_event
from loadtest.twin.server.requests import ApiError

STOP_REASONS = {"stop": "end_turn", "length": "max_tokens"}
ERROR_TYPES = {400: "invalid_request_error", 404: "not_found_error"}
_TOKEN = named_event("content_block_delta", delta={"type": "text_delta", "text": WORD}, index=0)


def messages_error(error: ApiError) -> dict[str, Any]:
    return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, "api_error"), "message": error.message}}


class MessageReply(Reply):
    def _close(self) -> None:
        (sequence,) = self.choices
        whole = {"content": [{"type": "text", "text": WORD * sequence.output}], **self._stop(sequence)}
        self.connection.respond(200, encode(self._message(sequence, sequence.output) | whole))

    def _message(self, sequence: Sequence, output: int) -> dict[str, Any]:
        return {
            "id": f"chatcmpl-{uuid4().hex[:16]}",
            "type": "message",
            "role": "assistant",
            "content": [],
            "model": self._model,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(sequence, output),
        }

    def _stop(self, sequence: Sequence) -> dict[str, Any]:
        return {"stop_reason": STOP_REASONS[self.reasons[sequence]], "stop_sequence": None}


class MessageStream(MessageReply):
    def open(self) -> None:
        self.connection.open_stream()

    def begin(self, sequence: Sequence) -> None:
        self.connection.write(
            named_event("message_start", message=self._message(sequence, 0))
            + named_event("content_block_start", content_block={"type": "text", "text": ""}, index=0)
        )

    def writer(self, sequence: Sequence) -> Writer:
        return self._repeating(_TOKEN)

    def _close(self) -> None:
        (sequence,) = self.choices
        self.connection.close_stream(
            _TOKEN
            + named_event("content_block_stop", index=0)
            + named_event("message_delta", delta=self._stop(sequence), usage=_usage(sequence, sequence.output))
            + named_event("message_stop")
        )


def _usage(sequence: Sequence, output: int) -> dict[str, int]:
    cached = sequence.cached or 0
    return {
        "input_tokens": sequence.prompt - cached,
        "output_tokens": output,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
    }
