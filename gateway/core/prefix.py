"""Prompts as chains of block hashes, and a replica's cache as a bounded set of them. No tokenizer is involved."""

from collections import deque
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from io import BytesIO
from itertools import repeat

from xxhash import xxh3_64

BLOCK_BYTES = 512
AGES = 32  # the index forgets in steps of one part in this many
KEPT_MARGIN = 1.3  # since it forgets whole prompts, and holds ones that have gone


class PrefixHasher:
    """Keyed, so that gateways with one key agree and logged hashes mean nothing without it. Not cryptographic."""

    def __init__(self, key: bytes = b"weir") -> None:
        self._seed = int.from_bytes(blake2b(key, digest_size=8).digest())

    def chain(self, scope: bytes, prompt: bytes, block: int = BLOCK_BYTES) -> list[int]:
        """One hash a block, the last partial. Each covers `scope` (model, salt) and all of the prompt up to it."""
        state = xxh3_64(b"%d:%b" % (len(scope), scope), self._seed)
        hashes, update, digest = [], state.update, state.intdigest
        for piece in iter(partial(BytesIO(prompt).read, block), b""):
            update(piece)
            hashes.append(digest() >> 16)  # 48 bits survive any JSON reader
        return hashes


class PrefixIndex:
    """The blocks a replica probably holds. Like vLLM it drops the least recently used, never a head before its tail.

    Blocks are filed by age in a few sets rather than in one ordered list, so that a whole prompt is added in one call.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity  # tokens
        self.kept = 0  # tokens that are known to stay cached, whatever the capacity
        self._age_of: dict[int, set[int]] = {}
        self._ages: deque[set[int]] = deque([set()])  # the oldest first
        self._block_tokens = 0.0  # a running mean

    def __len__(self) -> int:
        return len(self._age_of)

    def match(self, blocks: Sequence[int]) -> int:
        """How many leading blocks are held. A held block implies its head, so bisection finds the edge."""
        held = self._age_of
        if not blocks or blocks[0] not in held:
            return 0
        low, high = 1, len(blocks)
        while low < high:  # `bisect` would need a key function, and take twice as long
            middle = (low + high) // 2
            if blocks[middle] in held:
                low = middle + 1
            else:
                high = middle
        return low

    def add(self, blocks: Sequence[int], block_tokens: float) -> None:
        if not blocks:
            return
        weight = min(len(blocks) / (len(self._age_of) + 1), 1.0)
        self._block_tokens += weight * (max(block_tokens, 16.0) - self._block_tokens)
        room = int(max(self.capacity, KEPT_MARGIN * self.kept) / self._block_tokens)
        blocks, newest = blocks[:room], self._ages[-1]
        newest.update(blocks)
        self._age_of.update(zip(blocks, repeat(newest)))
        if len(newest) * AGES >= room:
            self._ages.append(set())
        while len(self._ages) > 1 and (len(self._age_of) > room or len(self._ages) > 8 * AGES):
            oldest = self._ages.popleft()
            for block in oldest:
                if self._age_of.get(block) is oldest:
                    del self._age_of[block]

    def discard(self, tail: Sequence[int]) -> None:
        for block in tail:
            self._age_of.pop(block, None)

    def clear(self) -> None:
        self._age_of, self._ages = {}, deque([set()])
