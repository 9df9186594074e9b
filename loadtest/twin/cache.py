"""The KV cache: room for running sequences, with what is left of ended ones kept for reuse."""

from collections import OrderedDict

from loadtest.twin.profile import Profile
from loadtest.twin.sequence import Sequence


class KvCache:
    """Counts tokens. A block that several prompts share is held once; the rest of a sequence is its own tail."""

    def __init__(self, profile: Profile) -> None:
        self.capacity = profile.kv_tokens
        self.used = 0  # by running sequences; the scheduler adds what they decode
        self.peak = 0
        self._overhead = profile.sequence_overhead
        self._granule = profile.block_tokens
        self._reuse = profile.prefix_caching
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int | object, int] = OrderedDict()  # least recently freed first
        self._idle_tokens = 0

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def admit(self, sequence: Sequence) -> bool:
        """Take room for the whole prompt, if there is enough, and note how much of it needs no prefill."""
        length, users = sequence.prompt + sequence.made, self._users
        blocks = sequence.blocks if self._reuse else ()
        needed = length + self._overhead - sum(size for key, size in blocks if key in users)
        if needed > self.free:
            return False
        self._evict()
        found = min(max(self._found(sequence), sequence.warm), length - 1)  # the last token is always recomputed
        sequence.length, sequence.computed, sequence.warm = length, found - found % self._granule, 0
        for key, _ in blocks:
            users[key] = users.get(key, 0) + 1
            self._idle_tokens -= self._idle.pop(key, 0)
        self._idle_tokens -= self._idle.pop(sequence, 0)
        self.used += needed
        return True

    def cached_tokens(self, sequence: Sequence) -> int:
        self._evict()
        return self._found(sequence)

    def release(self, sequence: Sequence, *, returning: bool = False) -> None:
        """Free a sequence, its tail before its head. Only what was computed can be found again."""
        self._evict()
        self.peak = max(self.peak, self.used)
        blocks = sequence.blocks if self._reuse else ()
        edge = sum(size for _, size in blocks)
        self.used -= sequence.length - edge + self._overhead
        # Nobody else can use a tail, but it pushes older blocks out.
        if self._reuse and (returning or self._idle):
            self._keep(sequence if returning else object(), sequence.computed - edge)
        for key, size in reversed(blocks):
            edge -= size
            if others := self._users.pop(key) - 1:
                self._users[key] = others
            else:
                self.used -= size
                self._keep(key, size if edge + size <= sequence.computed else sequence.computed - edge)

    def _found(self, sequence: Sequence) -> int:
        found = 0
        for key, size in sequence.blocks:
            held = size if key in self._users else self._idle.get(key, 0)
            found += held
            if held < size:
                return found
        return found + self._idle.get(sequence, 0)

    def _keep(self, key: object, tokens: int) -> None:
        if tokens > 0:
            self._idle[key] = tokens
            self._idle_tokens += tokens

    def _evict(self) -> None:
        """Drop what growth has overwritten. Use only falls in `release`, so this need not run at each step."""
        idle, excess = self._idle, self._idle_tokens - self.free
        if excess <= 0:
            return
        self._idle_tokens -= excess
        while excess > 0:
            key, tokens = idle.popitem(last=False)
            excess -= tokens
        if excess:  # the last is only partly overwritten
            idle[key] = -excess
            idle.move_to_end(key, last=False)
