"""A prompt flattened into bytes, so that prompts which the engine would cache together share a prefix.

It is made from decoded values: spacing, escapes, key order and sampling options do not change it.
"""

from array import array
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from typing import Any

import msgspec

from gateway.proxy.body import Body

MEDIA_TOKENS = 768  # about one image
_MEDIA_KEYS = frozenset(
    ("image_url", "audio_url", "video_url", "input_audio", "image_embeds", "audio_embeds", "file_data")
)
_NOT_PROMPT = frozenset(("role", "type", "id", "status", "cache_control", "annotations", "logprobs"))


class Prompt:
    __slots__ = ("_text", "data", "media", "sequences", "text_bytes", "token_ids")

    def __init__(self, body: Body, fields: Iterable[str]) -> None:
        self.media = 0
        self.sequences = 1  # a list of prompts gets an answer for each
        self.token_ids = array("I")
        self._text: list[str] = []
        for name in fields:
            if name in body.fields:
                self._add_field(name, body.get(name))
        text = "".join(self._text).encode()
        self.text_bytes = len(text)
        self.data = text + self.token_ids.tobytes() if self.token_ids else text

    def _add_field(self, name: str, value: Any) -> None:
        if name == "tools" and value:  # a schema's keys are prompt text too
            self._text.append(msgspec.json.encode(value).decode())
            return
        if name == "prompt" and isinstance(value, list) and value and isinstance(value[0], str | list):
            self.sequences = len(value)
        self._add(value)

    def _add(self, value: Any) -> None:
        if isinstance(value, str):
            self._text.append(value)
        elif isinstance(value, dict):
            self._add_object(value)
        elif isinstance(value, list) and value and isinstance(value[0], int):
            with suppress(TypeError, OverflowError):  # the engine will refuse it
                self.token_ids.fromlist(value)
        elif isinstance(value, list):
            for item in value:
                self._add(item)

    def _add_object(self, value: dict[str, Any]) -> None:
        if "role" in value:
            self._text.append(f"\n{value['role']}\n")
        if len(value) == 2 and "role" in value and "content" in value:  # by far the commonest
            self._add(value["content"])
        elif value.get("type") in ("image", "base64") or not _MEDIA_KEYS.isdisjoint(value):
            self.media += 1
            self._text.append(sha256(msgspec.json.encode(value)).hexdigest())
        else:
            for name in sorted(value.keys() - _NOT_PROMPT):
                self._add(value[name])
