"""Prompts as chains of block hashes, and a replica's cache as a bounded set of them. No tokenizer is involved."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_BYTES = 512
BLOCK_IDS = 128  # for prompts given as token ids


class PrefixHasher:
    """Keyed, so that logged hashes cannot confirm a guessed prompt to someone without the key."""

    def __init__(self, key: bytes = b"weir") -> None:
        self._start = blake2b(key=blake2b(key).digest(), digest_size=6)  # 48 bits survive any JSON reader

    def chain(self, scope: bytes, prompt: bytes, block: int = BLOCK_BYTES) -> list[int]:
        """One hash a block, the last partial. Each covers `scope` (model, salt) and all of the prompt up to it."""
        state = self._start.copy()
        state.update(b"%d:%b" % (len(scope), scope))
        view, hashes = memoryview(prompt), []
        for start in range(0, len(prompt), block):
            state.update(view[start : start + block])
            hashes.append(int.from_bytes(state.digest()))
        return hashes


class PrefixIndex:
    """The blocks a replica probably holds. Like vLLM it drops the least recently used, a tail before its head."""

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.tokens = 0.0
        self._blocks: OrderedDict[int, float] = OrderedDict()

    def match(self, blocks: Sequence[int]) -> int:
        """How many leading blocks are held. A held block implies its head, so bisection finds the edge."""
        held = self._blocks
        if not blocks or blocks[0] not in held:
            return 0
        return bisect_left(blocks, True, lo=1, key=lambda block: block not in held)

    def add(self, blocks: Sequence[int], block_tokens: float) -> None:
        held, size = self._blocks, max(block_tokens, 16.0)
        for block in reversed(blocks):
            if block in held:
                held.move_to_end(block)
            else:
                held[block] = size
                self.tokens += size
        while self.tokens > self.capacity and held:
            self.tokens -= held.popitem(last=False)[1]

    def clear(self) -> None:
        self._blocks.clear()
        self.tokens = 0.0
