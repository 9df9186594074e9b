"""The text of agents' sessions. A turn repeats an earlier one's prompt and what the server really answered."""

import re
from collections import defaultdict
from collections.abc import Sequence
from hashlib import shake_128
from typing import Any, NamedTuple

import msgspec

from gateway.core.record import Record
from gateway.proxy.dialects.base import UNREADABLE
from loadtest.live.endpoint import Counting
from loadtest.live.prompts import words
from loadtest.workload.model import Arrival

MISCOUNT_TOKENS = 32  # by which the server's count of a turn may differ from ours
_DATA = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_TEXT_EVENTS = (None, "content_block_delta", "response.output_text.delta")
_TEXT_PATH = ("choices", "message", "delta", "output", "content", "text")


class Passage(NamedTuple):
    role: str
    text: str
    tokens: int


class Conversations:
    def __init__(self, requests: Sequence[Arrival], salt: bytes, counting: Counting) -> None:
        self._requests, self._salt, self._counting = requests, salt, counting
        self._passages: dict[str, dict[int, list[Passage]]] = defaultdict(dict)  # by main session, then by row

    def prompt(self, row: int) -> list[dict[str, str]]:
        """Messages that alternate, from the user's first to the user's last."""
        request = source = self._requests[row]
        known, repeated = self._passages[request.main_session], request.repeated
        while source.base is not None and source.base not in known:  # another subagent has not got that far
            source = self._requests[source.base]
            repeated = min(repeated, source.repeated)
        tools = b"tools %d" % source.repeated
        passages = _head([self._words(tools, source.repeated)] if source.base is None else known[source.base], repeated)
        added = request.input_tokens - sum(passage.tokens for passage in passages)
        template = round(self._counting.fixed)  # about as much again comes with each exchange
        known[row] = [*passages, self._words(b"turn %d" % row, added - template)._replace(tokens=max(added, 1))]
        messages: list[dict[str, str]] = []
        for role, text, _ in known[row]:
            if messages and messages[-1]["role"] == role:
                messages[-1]["content"] += text
            else:
                messages.append({"role": role, "content": text})
        return messages

    def answered(self, row: int, record: Record, text: str) -> None:
        """The server's own count corrects ours, so that errors do not add up over a session."""
        request = self._requests[row]
        passages = self._passages[request.main_session][row]
        error = (record.input_tokens or request.input_tokens) - sum(passage.tokens for passage in passages)
        passages[-1] = passages[-1]._replace(tokens=max(passages[-1].tokens + error, 1))
        tokens = record.output_tokens or request.output_tokens
        passages.append(Passage("assistant", text or self._words(b"answer %d" % row, tokens).text, tokens))

    def forget(self, request: Arrival) -> None:
        self._passages.pop(request.main_session, None)

    def _words(self, name: bytes, tokens: int) -> Passage:
        picks = shake_128(b"%b %b" % (self._salt, name)).digest(max(1, round(tokens / self._counting.per_word)))
        return Passage("user", words(picks).decode(), tokens)


def _head(passages: list[Passage], tokens: int) -> list[Passage]:
    head = []
    for role, text, size in passages:
        if tokens <= 0:
            break
        kept = size if size <= tokens + MISCOUNT_TOKENS else tokens
        head.append(Passage(role, text[: max(1, len(text) * kept // size)], kept))
        tokens -= size
    return head


def answer_text(body: bytes | bytearray, *, streamed: bool) -> str:
    """In any of the four APIs. Reasoning and tool calls are left out."""
    try:
        if not streamed:
            return _text(msgspec.json.decode(body))
        events = map(msgspec.json.decode, _DATA.findall(body))
        return "".join(_text(event) for event in events if event.get("type") in _TEXT_EVENTS)
    except UNREADABLE:
        return ""


def _text(part: Any) -> str:
    if isinstance(part, list):
        return "".join(map(_text, part))
    if isinstance(part, dict) and part.get("type") != "reasoning":
        return _text(next((part[key] for key in _TEXT_PATH if part.get(key)), ""))
    return part if isinstance(part, str) else ""
