"""How many prompt tokens were new, so that no cache could have held them."""

from collections.abc import Iterable
from zlib import crc32

from gateway.core.record import Record

SESSION_BLOCK = 512
THINNING = 3  # odd, since made-up ids often step by powers of two and ten


def traced_tokens(record: Record) -> int:
    """The part of its prompt that its hashes or its session tell of."""
    prompt = record.input_tokens or 0
    if record.hash_ids:
        return min(len(record.hash_ids) * record.block_tokens, prompt)
    return prompt - prompt % SESSION_BLOCK if record.session else 0


class FirstSights:
    """When each block of a prompt was first served, for the ids that `_one_in` divides. Order does not matter."""

    def __init__(self, size: int) -> None:
        self._size, self._one_in = size, 1
        self._first: dict[int, tuple[float, int, str]] = {}  # the time, the block's tokens and the model

    def add(self, record: Record, time: float) -> None:
        """A session without hashes is taken to grow at its end."""
        one_in = self._one_in
        if record.hash_ids:
            blocks, tokens = [block for block in record.hash_ids if not block % one_in], record.block_tokens
        else:
            base, tokens = crc32((record.session or "").encode(errors="replace")) << 16, SESSION_BLOCK
            blocks = list(range(base + -base % one_in, base + min(traced_tokens(record) // tokens, 1 << 16), one_in))
        if blocks:
            sight = time, tokens, record.model or ""
            self._see((block, sight) for block in blocks)

    def merge(self, other: "FirstSights") -> None:
        self._thin(max(self._one_in, other._one_in))
        self._see(each for each in other._first.items() if not each[0] % self._one_in)

    def new_tokens(self, model: str | None, start: float, end: float) -> float:
        within = (tokens for time, tokens, of in self._first.values() if start <= time <= end and of == (model or ""))
        return self._one_in * sum(within)

    def _see(self, sights: Iterable[tuple[int, tuple[float, int, str]]]) -> None:
        first = self._first
        for block, sight in sights:
            if sight <= first.get(block, sight):
                first[block] = sight
        while len(self._first) > self._size:
            self._thin(self._one_in * THINNING)

    def _thin(self, one_in: int) -> None:
        if one_in > self._one_in:
            self._one_in = one_in
            self._first = {block: sight for block, sight in self._first.items() if not block % one_in}
