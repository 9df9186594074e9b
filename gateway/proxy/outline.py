"""A large body as a small one of the same form, in which a mark stands for the inside of each large value.

The outline is read, edited and renamed like any body. The values go back in only as it is sent, and are never copied.
"""

import re
from collections.abc import Sequence
from secrets import token_hex

import msgspec
from msgspec import Raw

LARGE = 16 << 10
Buffer = bytes | bytearray | memoryview
# By a value's first byte: its stand-in, and the part of that which its inside replaces.
_FORMS = {ord('"'): (b'"%b"', b"%b"), ord("["): (b'["%b"]', b'"%b"'), ord("{"): (b'{"%b":0}', b'"%b":0')}


class Outline:
    def __init__(self) -> None:
        self.text = b""
        self.values: dict[bytes, Sequence[Buffer]] = {}  # by mark, in pieces

    @classmethod
    def of_json(cls, body: bytes | bytearray) -> "Outline":
        """Of an object that is known to be valid."""
        outline, fields = cls(), msgspec.json.decode(body, type=dict[str, Raw])
        for name, value in fields.items():
            if len(value) > LARGE:
                view, word = memoryview(value), new_mark()
                stand_in, mark = _FORMS.get(view[0], (b'"%b"', b'"%b"'))
                fields[name] = Raw(stand_in % word)
                outline.values[mark % word] = [view[1:-1] if view[0] in _FORMS else view]
        outline.text = msgspec.json.encode(fields)
        return outline

    def fill(self, text: bytes | bytearray) -> list[Buffer]:
        """`text` is the outline after any edits."""
        if not self.values:
            return [text]
        parts = re.split(b"(%b)" % b"|".join(self.values), bytes(text))
        return [piece for part in parts for piece in self.values.get(part, (part,))]


def new_mark() -> bytes:
    """One that no caller can guess, and that JSON and regular expressions take as it is."""
    return token_hex(16).encode()
