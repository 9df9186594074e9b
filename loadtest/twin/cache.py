"""The KV cache: room for running sequences, with what is left of ended ones kept for reuse."""

from collections import OrderedDict
from operator import itemgetter

from loadtest.twin.profile import Profile
from loadtest.twin.sequence import Blocks, Sequence

_SIZE = itemgetter(1)


class HostCache:
    """vLLM's native offloading: a copy of every prompt, whether or not the GPU still has it, and of no answer."""

    def __init__(self, capacity: int) -> None:
        self.stored = 0  # tokens ever copied in
        self._free = capacity
        self._held: OrderedDict[int | object, int] = OrderedDict()  # least recently used first, a tail before its head

    def reach(self, sequence: Sequence, found: int) -> int:
        """How far the prompt is cached, given that the GPU has its first `found` tokens."""
        edge = 0
        for key, size in sequence.blocks:
            if edge + size > found and key not in self._held:
                return max(edge, found)
            edge += size
        return max(edge + self._held.get(sequence, 0), found)

    def store(self, sequence: Sequence) -> None:
        held, blocks = self._held, sequence.blocks
        self._put(sequence, sequence.prompt - sum(map(_SIZE, blocks)))
        for key, size in reversed(blocks):
            self._put(key, size)
        while self._free < 0:
            self._free += held.popitem(last=False)[1]

    def _put(self, key: object, tokens: int) -> None:
        if key in self._held:
            self._held.move_to_end(key)
        elif tokens:
            self._held[key] = tokens
            self._free -= tokens
            self.stored += tokens


class KvCache:
    """Counts tokens. A block that several prompts share is held once; the rest of a sequence is its own tail."""

    def __init__(self, profile: Profile) -> None:
        self.capacity = profile.kv_tokens
        self.used = 0  # by running sequences; the scheduler adds what they decode
        self.host = HostCache(profile.host_tokens) if profile.host_tokens else None
        self._overhead = profile.sequence_overhead
        self._granule = profile.block_tokens
        self._reuse = profile.prefix_caching
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int | object, int] = OrderedDict()  # least recently freed first
        self._idle_tokens = 0
        self._refused: Sequence | None = None  # it is tried at each step, and needs no less until another is admitted
        self._refused_needs = 0

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def refuses(self, sequence: Sequence) -> bool:
        """Whether it is known not to fit."""
        return sequence is self._refused and self._refused_needs > self.free

    def admit(self, sequence: Sequence) -> bool:
        """Take room for the whole prompt, if there is enough, and note how much of it needs no prefill."""
        if self._refused and self.refuses(sequence):
            return False
        length, users, idle = sequence.prompt + sequence.made, self._users, self._idle
        blocks = sequence.blocks if self._reuse else ()
        needed = length + self._overhead
        for key, size in blocks:
            if key not in users:
                break  # whoever uses a block uses all before it
            needed -= size
        if needed > self.capacity - self.used:
            self._refused, self._refused_needs = sequence, needed
            return False
        self._refused = None
        found = sequence.warm
        if idle or users:
            found = max(self.cached_tokens(sequence), found)
        if found >= length:
            found = length - 1  # the last token is always recomputed
        reach = min(self.host.reach(sequence, found), length - 1) if self.host else found
        sequence.length, sequence.computed, sequence.warm = length, reach - reach % self._granule, 0
        sequence.loaded = sequence.computed - (found - found % self._granule)
        for key, _ in blocks:
            users[key] = users.get(key, 0) + 1
            if key in idle:
                self._idle_tokens -= idle.pop(key)
        if sequence in idle:
            self._idle_tokens -= idle.pop(sequence)
        self.used += needed
        return True

    def cached_tokens(self, sequence: Sequence) -> int:
        self._evict()
        return self._found(sequence)

    def release(self, sequence: Sequence, *, returning: bool = False) -> None:
        """Free a sequence, its tail before its head. Only what was computed can be found again."""
        if self._idle:
            self._evict()
        blocks = sequence.blocks if self._reuse else ()
        edge = sum(map(_SIZE, blocks)) if blocks else 0
        self.used -= sequence.length - edge + self._overhead
        if self.host and sequence.computed >= sequence.prompt:
            self.host.store(sequence)
        if self._reuse and sequence.sequel and not returning:
            self._keep_answer(sequence.sequel, edge, sequence.computed)
        elif self._reuse and (returning or self._idle):  # nobody else can use this tail, but it pushes older blocks out
            self._keep(sequence if returning else object(), sequence.computed - edge)
        if blocks:
            self._release_blocks(blocks, edge, sequence.computed)

    def _release_blocks(self, blocks: Blocks, edge: int, computed: int) -> None:
        users, idle, freed, kept = self._users, self._idle, 0, 0
        for key, size in reversed(blocks):
            edge -= size
            if others := users.pop(key) - 1:
                users[key] = others
            else:
                freed += size
                if edge < computed:
                    idle[key] = tokens = size if edge + size <= computed else computed - edge
                    kept += tokens
        self.used -= freed
        self._idle_tokens += kept

    def _found(self, sequence: Sequence) -> int:
        found = 0
        for key, size in sequence.blocks:
            held = size if key in self._users else self._idle.get(key, 0)
            found += held
            if held < size:
                return found
        return found + self._idle.get(sequence, 0)

    def _keep_answer(self, sequel: Blocks, start: int, end: int) -> None:
        """File the tokens from `start` to `end` under the blocks by which the next turn will look for them."""
        edge = sum(map(_SIZE, sequel))
        self._keep(object(), end - max(edge, start))
        for key, size in reversed(sequel):
            if edge <= start:
                return
            edge -= size
            if edge < end and key not in self._users:
                before = self._idle.pop(key, 0)
                self._idle_tokens -= before
                self._keep(key, max(min(size, end - edge), before))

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
            key, tokens = idle.popitem(False)
            excess -= tokens
        if excess:  # the last is only partly overwritten
            idle[key] = -excess
            idle.move_to_end(key, last=False)
