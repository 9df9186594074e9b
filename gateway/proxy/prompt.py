"""A prompt flattened into bytes, so that prompts which the engine would cache together share a prefix.

It is made from decoded values: spacing, escapes, key order and sampling options do not change it.
"""

import re
from array import array
from collections.abc import Iterable
from contextlib import suppress
from hashlib import sha256
from itertools import filterfalse
from typing import Any

import msgspec

from gateway.core.sizes import TEMPLATE, Part, media_part, text_parts
from gateway.proxy.body import Body

_MEDIA_KEYS = frozenset(
    ("image_url", "audio_url", "video_url", "input_audio", "image_embeds", "audio_embeds", "file_data")
)
_MEDIA_LISTS = {"images": "image_url", "audio": "audio_url", "videos": "video_url"}  # of URLs
_NOT_PROMPT = frozenset(("role", "type", "id", "status", "cache_control", "annotations", "logprobs"))
_LINK = re.compile(rb'"(?:https?|file)://|"file_id"')
BILLING_LINE = "x-anthropic-billing-header"
LONGEST_LINK = 8192
MOST_HASHED = 8 << 20  # bytes of a prompt; twice a million tokens


class Prompt:
    __slots__ = (
        *("_digests", "_media", "_templated", "_text", "_token_ids"),
        *("data", "has_media", "ids", "parts", "sequences", "size"),
    )

    def __init__(self, body: Body, fields: Iterable[str]) -> None:
        self.sequences = 1  # the engine takes each of a list of texts on its own
        self.has_media = False  # or a part that names some by its `uuid`
        self._token_ids = array("I")
        self._text: list[str] = []
        self._media: dict[str, float] = {}  # guessed tokens, by kind
        self._digests: set[str] = set()  # they stand for media in the text
        self._templated = False
        for name in fields:
            if name in body.fields:
                self._add_field(name, body.get(name))
        text = words = "".join(self._text).encode()
        data = text + self._token_ids.tobytes() if self._token_ids else text
        self.data, self.size, self.ids = data[:MOST_HASHED], len(data), len(self._token_ids)
        if self._digests:
            words = "".join(filterfalse(self._digests.__contains__, self._text)).encode()
        self.parts: list[Part] = text_parts(words)
        if self._templated:
            self.parts.insert(0, TEMPLATE)
        if self._media:
            self.parts[:0] = self._media.items()

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """Only what was found crosses from another process."""
        return None, {name: getattr(self, name) for name in self.__slots__ if not name.startswith("_")}

    def _add_field(self, name: str, value: Any) -> None:
        if name == "tools" and value:  # a schema's keys are prompt text too
            self._text.append(msgspec.json.encode(value).decode())
            return
        if name == "system" and isinstance(value, list):  # Claude Code may change it each time, and vLLM drops it
            value = [b for b in value if not (isinstance(b, dict) and str(b.get("text")).startswith(BILLING_LINE))]
        if name in _MEDIA_LISTS and isinstance(value, list):
            value = [{_MEDIA_LISTS[name]: url} for url in value]
        if type(value) is not list or not value or isinstance(value[0], int):
            self._add(value)
            return
        if type(value[0]) in (str, list):
            self.sequences = max(self.sequences, len(value))
        self._add_items(value)

    def _add(self, value: Any) -> None:
        if isinstance(value, list) and value and isinstance(value[0], int):
            with suppress(TypeError, OverflowError):  # the engine will refuse it
                self._token_ids.fromlist(value)
        else:
            self._add_items(value if isinstance(value, list) else (value,))

    def _add_items(self, items: Iterable[Any]) -> None:
        """An agent's prompt has hundreds of objects, so those in one list and their texts share a call."""
        add = self._text.append
        for item in items:
            if type(item) is not dict:
                if type(item) is str:
                    add(item)
                elif type(item) is list:
                    self._add(item)
                continue
            if "role" in item:
                add(f"\n{item['role']}\n")
                self._templated = True
            if item.get("type") in ("image", "base64") or not _MEDIA_KEYS.isdisjoint(item):
                self._add_media(item)
                continue
            if "uuid" in item:
                self.has_media = True
            for name in sorted(item):
                if name in _NOT_PROMPT:
                    continue
                value = item[name]
                if type(value) is str:
                    add(value)
                elif type(value) is dict:
                    self._add_items((value,))
                elif value:
                    self._add(value)

    def _add_media(self, value: dict[str, Any]) -> None:
        encoded, keys = msgspec.json.encode(value), "".join(value)
        digest = sha256(encoded).hexdigest()
        self._text.append(digest)
        self._digests.add(digest)
        self.has_media = True
        medium = "audio" if "audio" in keys else "video" if "video" in keys else "image"
        linked = len(encoded) < LONGEST_LINK and _LINK.search(encoded)
        kind, guess = media_part(medium, None if linked else len(encoded))
        self._media[kind] = self._media.get(kind, 0.0) + guess
