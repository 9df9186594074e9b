"""The candidates one change away from a leader. A change that could not alter a run is not offered."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import ceil, log2

from gateway.fleet.offloading import GIB
from gateway.policies.loading import BUILT_IN
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.hardware import Hardware
from loadtest.twin.profile import Profile

# Close together, since the best lies in a narrow range: steps that just keep to the TPOT limit.
TOKENS = (*range(256, 1536, 128), *range(1536, 2560, 256), *range(2560, 4096, 512), 4096, 6144, 8192, 12_288, 16_384)
FIRST_TOKENS = (2048, 1536, 1024, 3072, 4096, 768, 512, 256, 8192, 16_384)
SEQS = (4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024)
BY_LOAD = ("round-robin", "least-inflight", "lmetric", "slack")


@dataclass(frozen=True)
class Lead:
    leader: Candidate
    profile: Profile  # the leader's
    streams: int  # the most that one of its replicas decoded at once, at capacity
    gpus: int  # that a candidate may take
    near: bool  # each knob has been tried widely


Move = Callable[[Lead], Iterable[Candidate]]


@dataclass(frozen=True)
class Moves:
    hardware: Hardware
    longest_prompt: int
    shares_prefixes: bool
    host_gib: float  # for each GPU
    fixed_policy: bool

    @property
    def knobs(self) -> Sequence[Move]:
        """The policy comes last, so that the wide search runs under one that is quick to simulate."""
        return self.shapes, self.offloading, self.budgets, self.thresholds, self.seats, self.policies

    def offered(self, move: Move, lead: Lead) -> list[Candidate]:
        tidy = (each for candidate in move(lead) if (each := self.tidied(candidate)))
        return [each for each in dict.fromkeys(tidy) if each != lead.leader]

    def tidied(self, candidate: Candidate) -> Candidate | None:
        """Without the flags that change nothing. None if it would not start."""
        spec = self.hardware.replica(candidate)
        plain = self.hardware.replica(replace(candidate, max_num_batched_tokens=None, max_num_seqs=None))
        if not spec or (candidate.kv_offloading_size or 0) > self.host_gib * candidate.tensor_parallel_size:
            return None
        budget, threshold = spec.profile.max_num_batched_tokens, candidate.long_prefill_token_threshold
        if min(budget, threshold or budget) < spec.profile.block_tokens:  # a hybrid's chunks end on its large blocks
            return None
        if plain and candidate.max_num_batched_tokens == plain.profile.max_num_batched_tokens:
            candidate = replace(candidate, max_num_batched_tokens=None)
        if candidate.max_num_seqs and candidate.max_num_seqs >= budget:
            candidate = replace(candidate, max_num_seqs=None)
        if threshold and threshold >= min(budget, self.longest_prompt):
            candidate = replace(candidate, long_prefill_token_threshold=None)
        return candidate

    def shapes(self, lead: Lead) -> Iterable[Candidate]:
        """A replica twice as fast takes twice the tokens in a step of the same length, and has twice the host."""
        leader = lead.leader
        for shape in self.hardware.shapes(leader, lead.gpus):
            ratio = shape.tensor_parallel_size / leader.tensor_parallel_size
            if leader.kv_offloading_size:
                shape = replace(shape, kv_offloading_size=max(int(leader.kv_offloading_size * ratio), 1))
            yield (shape := replace(shape, max_num_seqs=None) if ratio != 1 else shape)
            if tokens := leader.max_num_batched_tokens:
                yield replace(shape, max_num_batched_tokens=_nearest(tokens * ratio))

    def offloading(self, lead: Lead) -> Iterable[Candidate]:
        """The host copies the GPU's blocks, so it adds room only where it is larger."""
        leader, profile = lead.leader, lead.profile
        if self.shares_prefixes and profile.prefix_caching and profile.kv_bytes_per_token:
            cache_gib = profile.kv_tokens * profile.kv_bytes_per_token / GIB
            most = int(self.host_gib * leader.tensor_parallel_size)
            for size in (min(2 ** max(ceil(log2(2 * cache_gib)), 0), most), most):
                if size > cache_gib:
                    yield replace(leader, kv_offloading_size=size)

    def budgets(self, lead: Lead) -> Iterable[Candidate]:
        values = _around(TOKENS, lead.profile.max_num_batched_tokens, 2)
        for tokens in values if lead.near else FIRST_TOKENS:
            yield replace(lead.leader, max_num_batched_tokens=tokens)

    def thresholds(self, lead: Lead) -> Iterable[Candidate]:
        """A larger step that no one prompt may fill is a way out that neither flag finds alone."""
        leader, budget = lead.leader, lead.profile.max_num_batched_tokens
        if threshold := leader.long_prefill_token_threshold:
            pairs = [(budget, each) for each in _around(TOKENS, threshold, 2)]
        else:
            pairs = [(budget, budget * 3 // 4), (budget * 3 // 2, budget)]
            pairs += [] if lead.near else [(budget, budget // 2), (budget, budget // 4)]
            pairs += [] if lead.near else [(budget * 2, budget * 3 // 4), (budget * 4, budget)]
        for tokens, threshold in pairs:
            if _nearest(threshold) < min(_nearest(tokens), self.longest_prompt):
                tokens = tokens if tokens == budget else _nearest(tokens)
                yield replace(leader, max_num_batched_tokens=tokens, long_prefill_token_threshold=_nearest(threshold))

    def seats(self, lead: Lead) -> Iterable[Candidate]:
        seats = lead.profile.max_num_seqs
        if lead.streams >= seats:
            values = _around(SEQS, seats, 1 if lead.near else 2)
        else:
            values = [each for each in reversed(SEQS) if each < lead.streams][: 2 if lead.near else 4]
        return [replace(lead.leader, max_num_seqs=each) for each in values]

    def policies(self, lead: Lead) -> Iterable[Candidate]:
        """One replica leaves nothing to route, so only a policy that holds requests back can differ."""
        names: Iterable[str] = BUILT_IN if self.shares_prefixes and not lead.near else BY_LOAD
        if lead.leader.replicas == 1:
            names = "round-robin", "slack"
        return [] if self.fixed_policy else [replace(lead.leader, policy=name) for name in names]


def _nearest(tokens: float) -> int:
    return min(TOKENS, key=lambda each: abs(log2(each / max(tokens, 1))))


def _around(values: Sequence[int], value: int, reach: int) -> list[int]:
    at = bisect_left(values, value)
    return sorted(values[max(at - reach, 0) : at + reach + 1], key=lambda each: abs(each - value))
