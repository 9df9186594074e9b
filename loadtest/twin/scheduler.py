"""vLLM's scheduling rule: which tokens go into the next step."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count, islice
from math import inf

from loadtest.twin.cache import KvCache
from loadtest.twin.profile import Profile
from loadtest.twin.sequence import Batch, Sequence


@dataclass(slots=True)
class Counters:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    host_tokens: int = 0  # of the cached ones
    loaded_tokens: int = 0  # those, and what preempted sequences loaded
    load_s: float = 0.0
    generation_tokens: int = 0
    preemptions: int = 0


class Scheduler:
    """Running sequences go first and in order of admission, so only a threshold leaves several in prefill.

    A sequence that loads from the host holds its room meanwhile, and holds up no step. Loads go one at a time.
    """

    def __init__(self, profile: Profile) -> None:
        self.cache = KvCache(profile)
        self.counters = Counters()
        self.waiting: deque[Sequence] = deque()
        self.loading: dict[Sequence, float] = {}  # to when its load ends, the earliest first
        self.reload_s = profile.reload_s
        self.decoding: dict[Sequence, int] = {}  # to the step of its last token
        self.streams = 0  # of those, how many are streamed
        self._context = 0  # tokens that the decoding sequences hold
        self._lengths: list[int] = []  # what each of them holds, less the step's number; in order
        self._prefilling: list[Sequence] = []
        self._budget = profile.max_num_batched_tokens
        self._chunk = profile.long_prefill_token_threshold or self._budget
        self._seats = min(profile.max_num_seqs, self._budget)
        self._window = profile.cache_aware_admission_window if profile.prefix_caching else 0
        self._crowded = profile.cache_aware_admission_threshold * profile.kv_tokens
        self._step = 0
        self._endings: list[tuple[int, int, Sequence]] = []
        self._order = count()

    @property
    def running(self) -> int:
        return len(self.decoding) + len(self._prefilling)

    @property
    def queued(self) -> int:
        return len(self.waiting) + len(self.loading)

    @property
    def next_loaded(self) -> float:
        return next(iter(self.loading.values()), inf)

    @property
    def context(self) -> int:
        """What decoding reads, and on top the longest sequence's lead over the mean, since the kernel waits for it."""
        if not (lengths := self._lengths):
            return 0
        return self._context + lengths[-1] + self._step - self._context // len(lengths)

    def schedule(self, now: float = 0.0) -> Batch | None:
        """The next step, or None if there is no work."""
        decoding, cache = self.decoding, self.cache
        if not (decoding or self._prefilling or self.waiting or self.loading):
            return None
        paused = []
        while len(decoding) > cache.capacity - cache.used:
            paused.append(self._preempt())
        batch = Batch(len(decoding), self.context, self.streams, 0, 0.0, paused, [], [])
        self.decode(1)
        if self._window and not paused and len(self.waiting) > 1 and cache.used >= self._crowded:
            self._put_cached_first()
        if self._prefilling:
            self._prefilling = [each for each in self._prefilling if not self._prefill(each, batch)]
        while (self.waiting or self.loading) and not paused and batch.decodes + batch.prefill < self._budget:
            if not (sequence := self._admit(now)):
                break
            if not self._prefill(sequence, batch):
                self._prefilling.append(sequence)
        endings = self._endings
        while endings and endings[0][0] <= self._step:
            last, _, sequence = heappop(endings)
            if decoding.get(sequence) == last:  # else it was preempted or aborted since
                self._stop(sequence)
                batch.finished.append(sequence)
        return None if self.loading and not (batch.decodes or batch.prefill or paused) else batch

    def plain_steps(self) -> int:
        """How many coming steps are sure to do nothing but decode, if no request arrives."""
        if self.loading or self._prefilling or not (decodes := len(self.decoding)):
            return 0
        if self.waiting and (self._window or not (decodes >= self._seats or self.cache.refuses(self.waiting[0]))):
            return 0
        to_ending, to_full = self._endings[0][0] - self._step - 1, self.cache.free // decodes
        return to_ending if to_ending < to_full else to_full

    def decode(self, steps: int) -> None:
        tokens = steps * len(self.decoding)
        self._step += steps
        self._context += tokens
        self.cache.used += tokens
        self.counters.generation_tokens += tokens

    def abort(self, sequence: Sequence) -> None:
        if sequence in self.decoding or sequence in self._prefilling:
            self._stop(sequence)
        elif self.loading.pop(sequence, None) is not None:
            self.cache.release(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _put_cached_first(self) -> None:
        """Within the window, the deepest cached prefix leads. A preempted sequence keeps its place."""
        waiting = self.waiting
        fresh = [(at, sequence) for at, sequence in enumerate(islice(waiting, self._window)) if sequence.cached is None]
        ranked = sorted([(-self.cache.cached_tokens(sequence), at, sequence) for at, sequence in fresh])
        for place, best in zip(fresh, ranked, strict=True):
            waiting[place[0]] = best[2]

    def _admit(self, now: float) -> Sequence | None:
        if len(self.decoding) + len(self._prefilling) >= self._seats:
            return None
        if self.loading and self.next_loaded <= now:
            sequence = next(iter(self.loading))
            del self.loading[sequence]
            return sequence
        while self.waiting and self.cache.admit(self.waiting[0]):
            sequence = self.waiting.popleft()
            if sequence.cached is None:
                sequence.cached = sequence.computed
                self.counters.prompt_tokens += sequence.prompt
                self.counters.cached_tokens += sequence.cached
                self.counters.host_tokens += sequence.loaded
            if not sequence.loaded:
                return sequence
            seconds = sequence.loaded * self.reload_s
            self.loading[sequence] = max([now, *self.loading.values()]) + seconds
            self.counters.loaded_tokens += sequence.loaded
            self.counters.load_s += seconds
        return None

    def _prefill(self, sequence: Sequence, batch: Batch) -> bool:
        """Whether that was its last chunk."""
        chunk, room = sequence.length - sequence.computed, self._budget - batch.decodes - batch.prefill
        if chunk > room:
            chunk = room
        if chunk > self._chunk:
            chunk = self._chunk
        batch.prefill += chunk
        batch.pairs += chunk * (sequence.computed + chunk / 2)
        sequence.computed += chunk
        if sequence.computed < sequence.length:
            return False
        if self.cache.host:
            self.cache.host.store(sequence)
        sequence.made += 1
        sequence.since = self._step
        self.counters.generation_tokens += 1
        self._context += sequence.length
        insort(self._lengths, sequence.length - self._step)
        self.decoding[sequence] = last = self._step + sequence.output - sequence.made
        self.streams += sequence.stream
        heappush(self._endings, (last, next(self._order), sequence))
        batch.started.append(sequence)
        return True

    def _preempt(self) -> Sequence:
        sequence = self._prefilling[-1] if self._prefilling else next(reversed(self.decoding))
        self._stop(sequence, returning=True)
        self.waiting.appendleft(sequence)
        self.counters.preemptions += 1
        return sequence

    def _stop(self, sequence: Sequence, *, returning: bool = False) -> None:
        if sequence in self._prefilling:
            self._prefilling.remove(sequence)
        else:
            del self.decoding[sequence]
            self.streams -= sequence.stream
            del self._lengths[bisect_left(self._lengths, sequence.length - sequence.since)]
            decoded = self._step - sequence.since
            sequence.made += decoded
            sequence.computed = sequence.length = sequence.length + decoded
            self._context -= sequence.length
        self.cache.release(sequence, returning=returning)
