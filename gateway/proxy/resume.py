"""Continuing a broken plain-text stream on another replica, by making what was sent part of the prompt."""

import re
from typing import Any

import msgspec

from gateway.core.request import Usage
from gateway.proxy.body import Body, is_true
from gateway.proxy.dialects.base import UNREADABLE, Reading
from gateway.proxy.routes import CHAT, COMPLETIONS, Route

# With any of these a continuation would start a grammar anew, repeat the prompt, or report on other tokens.
UNSAFE_FIELDS = frozenset(
    (
        *("tools", "functions", "structured_outputs", "structural_tag", "grammar", "json_schema", "regex", "ebnf"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "use_beam_search", "best_of"),
        *("echo", "suffix", "logprobs", "prompt_logprobs", "return_token_ids"),
        *("truncate_prompt_tokens", "prompt_embeds"),
    )
)
DEFAULT_COMPLETION_TOKENS = 16
_COMPLETION_TOKENS = re.compile(rb'(?<!\\)"completion_tokens":(\d{1,9})')
_USAGE = re.compile(rb'(, ?)?"usage": ?(\{(?:[^{}]|\{[^{}]*\})*+\})(?(1)|(?:, ?)?)')


def can_resume(route: Route, body: Body) -> bool:
    if (body.number("n") or 1) > 1 or body.get("response_format") not in (None, {"type": "text"}):
        return False
    for name in body.fields.keys() & UNSAFE_FIELDS:
        value = body.get(name)
        if not (value is None or value is False or value == []):
            return False
    if route is COMPLETIONS:
        return isinstance(body.get("prompt"), str)
    return route is CHAT and not is_true(body.get("continue_final_message")) and _prompts_for_answer(body)


def _prompts_for_answer(body: Body) -> bool:
    return body.get("add_generation_prompt") in (None, True) and isinstance(body.get("messages"), list)


class Transcript:
    """What the client has so far. Every chunk is asked to carry usage, since one chunk may hold several tokens."""

    def __init__(self, route: Route, body: Body, *, hide_running_usage: bool) -> None:
        body.shrink()
        self.plain = True  # nothing but answer text so far
        self.tokens = 0
        self._route, self._body, self._hide_running_usage = route, body, hide_running_usage
        self._text = bytearray()  # as it is written inside a JSON string
        self._last_output = b""  # if its usage has not been read
        self._earlier_tokens = 0  # from replicas before this one
        self._prompt_tokens: int | None = None
        self._id: str | None = None

    @property
    def only_strips(self) -> bool:
        """Whether `without_usage` and `extend` can stand in for `note` on an event of plain text."""
        return self._hide_running_usage and not self._earlier_tokens

    @staticmethod
    def without_usage(event: bytes) -> bytes:
        """For usage as vLLM writes it. Other forms come out as nothing that looks like an earlier event."""
        start = event.rfind(b',"usage":{"')
        end = event.find(b"}", start) + 1
        return event[:start] + event[end:] if 0 < start < end and 10 not in event[start:end] else event

    def extend(self, escaped_text: bytes, event: bytes) -> None:
        self._text += escaped_text
        self.tokens += 1
        self._last_output = event

    def note(self, event: bytes, reading: Reading) -> bytes:
        """Remember an event, and return it as it would read in an unbroken stream. Corrects `reading.usage` too."""
        if reading.usage and self._earlier_tokens:
            reading.usage = self._correct(reading.usage)
            event = _rewrite_usage(event, reading.usage)
        elif reading.usage:
            self._prompt_tokens = reading.usage.input_tokens
        if reading.output:
            self.plain &= bool(reading.text)
            self._text += msgspec.json.encode(reading.text)[1:-1]
            self.tokens = max(reading.usage.output_tokens if reading.usage else 0, self.tokens + 1)
            self._id = self._id or reading.id
        if self._id and reading.id and reading.id != self._id:
            event = event.replace(msgspec.json.encode(reading.id), msgspec.json.encode(self._id), 1)
        if reading.usage and self._hide_running_usage and not reading.usage_only:
            event = _USAGE.sub(b"", event, count=1)
        return event

    def continuation(self) -> bytes | None:
        """The body that asks for the rest, or None if there can be none."""
        body = self._body
        try:
            text = msgspec.json.decode(b'"%b"' % bytes(self._text))
        except UNREADABLE:  # an event held more than text
            return None
        if counted := _COMPLETION_TOKENS.search(self._last_output):
            self.tokens = max(self.tokens, int(counted[1]))
        edits: dict[str, Any] = {}
        for name in ("max_tokens", "max_completion_tokens"):
            if cap := body.number(name):
                edits[name] = cap - self.tokens
        if self._route is COMPLETIONS and "max_tokens" not in body.fields:
            edits["max_tokens"] = DEFAULT_COMPLETION_TOKENS - self.tokens
        if not self.plain or min(edits.values(), default=1) < 1:
            return None
        if least := body.number("min_tokens"):
            edits["min_tokens"] = max(least - self.tokens, 0)
        if self._route is COMPLETIONS:
            edits["prompt"] = body.get("prompt") + text
        else:
            edits["messages"] = [*body.get("messages"), {"role": "assistant", "content": text}]
            edits |= {"continue_final_message": True, "add_generation_prompt": False}
        self._earlier_tokens = self.tokens
        return msgspec.json.encode(body.fields | edits)

    def _correct(self, usage: Usage) -> Usage:
        prompt = self._prompt_tokens or max(usage.input_tokens - self._earlier_tokens, 0)
        cached = usage.cached_tokens and min(usage.cached_tokens, prompt)
        return Usage(prompt, usage.output_tokens + self._earlier_tokens, cached)


def _rewrite_usage(event: bytes, usage: Usage) -> bytes:
    counts = {
        b"prompt_tokens": usage.input_tokens,
        b"completion_tokens": usage.output_tokens,
        b"total_tokens": usage.input_tokens + usage.output_tokens,
        b"cached_tokens": usage.cached_tokens or 0,
    }
    for name, value in counts.items():
        event = re.sub(rb'(?<!\\)("%b": ?)\d+' % name, rb"\g<1>%d" % value, event)
    return event
