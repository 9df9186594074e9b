"""A prompt's tokens without a tokenizer: a guess for each kind of content in it, corrected per model from `usage`."""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Sequence
from string import ascii_lowercase, ascii_uppercase, digits
from zlib import adler32

# A kind of content, and a first guess at its tokens. In a prompt's parts the least certain come first.
Part = tuple[str, float]

TEMPLATE: Part = ("template", 16.0)  # what a chat template adds once
MEDIA = ("image", "video", "audio")
AUDIO_BYTES_PER_TOKEN = 640  # 16 kHz PCM at Whisper's 50 frames a second
IMAGE_BYTES_PER_TOKEN = 160  # a JPEG in base64, at 28 x 28 pixels a token
LINKED_TOKENS, FEWEST_IMAGE_TOKENS, MOST_IMAGE_TOKENS = 768.0, 64.0, 2048.0
SAMPLE = 384  # bytes; times the greatest weight it must stay under Adler-32's modulus
CODE, DENSE = 0.29, 0.45  # tokens a byte from which ASCII is no longer prose, and no longer code
VOTES = 31
LEAST_SHARE = 0.25  # a smaller part of a prompt is drowned by the error in the rest
WIDEST = 64.0  # the most that a correction may be, either way


def _weight(char: str) -> int:
    """Hundredths of a token."""
    for chars, weight in ((ascii_lowercase, 22), (ascii_uppercase, 55), (digits, 150), (" \t", 4), ("\n", 100)):
        if char in chars:
            return weight
    return 55


_WEIGHTS = bytes(_weight(chr(byte)) for byte in range(128)) + bytes(128)
# By the first byte of a character in UTF-8. Tokenizers differ threefold on each, and not alike.
_SCRIPTS = (("cjk", 0.33), ("alphabet", 0.25), ("indic", 0.25))
_SCRIPT_OF = bytes([3] * 0xC0 + [1] * 0x20 + [2] + [0] * 0x1F)


def text_parts(text: bytes) -> list[Part]:
    """Judged by bytes taken evenly from all of it, at a stride that no character's length divides."""
    if not text:
        return []
    stride = len(text) // SAMPLE + 1
    sample = text[:: stride + (1, 0, 3, 2, 1, 0)[stride % 6]]
    weights, scale = sample.translate(_WEIGHTS), len(text) / len(sample)
    parts: list[Part] = []
    other = 0 if sample.isascii() else weights.count(0)
    if other:
        counts = list(map(sample.translate(_SCRIPT_OF).count, range(3)))
        kind, per_byte = _SCRIPTS[counts.index(max(counts))]
        parts.append((kind, other * per_byte * scale))
    if plain := len(sample) - other:
        tokens = (adler32(weights, 0) & 0xFFFF) / 100  # its low half is the sum of the bytes
        kind = "prose" if tokens < CODE * plain else "code" if tokens < DENSE * plain else "dense"
        parts.append((kind, tokens * scale))
    return parts


def media_part(medium: str, size: int | None) -> Part:
    """`size` is that of its base64, or None for a link.

    Some models price an image by its area and some by the piece, so each doubling of its size is a kind of its own.
    """
    if size is None:
        return f"{medium} link", LINKED_TOKENS
    if medium == "audio":
        return medium, 1 + 0.75 * size / AUDIO_BYTES_PER_TOKEN
    octave = size.bit_length()
    guess = 0.7 * 2.0**octave / IMAGE_BYTES_PER_TOKEN
    return f"{medium} {octave}", min(max(guess, FEWEST_IMAGE_TOKENS), MOST_IMAGE_TOKENS)


class Correction:
    """The median of the latest votes. It starts with two for the guess, so no single request ever moves it far."""

    def __init__(self) -> None:
        self.factor = 1.0
        self._votes = deque([1.0, 1.0])
        self._ranked = [1.0, 1.0]

    def vote(self, factor: float) -> None:
        votes, ranked = self._votes, self._ranked
        factor = WIDEST if factor > WIDEST else factor if factor > 1 / WIDEST else 1 / WIDEST
        votes.append(factor)
        insort(ranked, factor)
        if len(votes) > VOTES:
            del ranked[bisect_left(ranked, votes.popleft())]
        self.factor = ranked[len(ranked) // 2]


_NONE: dict[str, Correction] = {}


class Sizes:
    def __init__(self) -> None:
        self._learned: dict[str, dict[str, Correction]] = {}  # by model and kind

    def estimate(self, model: str, parts: Sequence[Part]) -> int:
        learned, tokens = self._learned.get(model, _NONE), 0.5
        for kind, guess in parts:
            tokens += guess * learned[kind].factor if kind in learned else guess
        return int(tokens)

    def learn(self, model: str, parts: Sequence[Part], input_tokens: int) -> None:
        """The whole error is put down to the first part that is large enough to show it."""
        learned = self._learned.get(model) or self._learned.setdefault(model, defaultdict(Correction))
        total = 0.0
        for kind, guess in parts:
            total += guess * learned[kind].factor
        error = input_tokens - total
        if parts[0][0].startswith(MEDIA):  # their price may be far off, so the text beside them teaches nothing
            media = [(learned[kind], guess) for kind, guess in parts if kind.startswith(MEDIA)]
            price = sum(guess * correction.factor for correction, guess in media)
            if max(price, price + error) >= LEAST_SHARE * input_tokens:
                for correction, _ in media:
                    correction.vote(correction.factor * (1 + error / price))
            return
        for kind, guess in parts:
            correction = learned[kind]
            if guess * correction.factor >= LEAST_SHARE * total:
                correction.vote(correction.factor + error / guess)
                return
