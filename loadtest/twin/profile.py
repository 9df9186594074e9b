"""What one replica costs and holds: the parameters of the engine model, and their file format."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from gateway.core.errors import InputError
from gateway.fleet.offloading import GIB, LOAD_BYTES_PER_S
from loadtest.known_error import KnownError

PROFILE_VERSION = 2
MOST_WINDOW = 4096
MOST_GPUS = 4096
MOST_HOST_GIB = 65536
BUILT_IN = ("llama-8b-h100", "qwen-27b-h100", "qwen-27b-h100-slow-host")

Cost = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Count = Annotated[int, msgspec.Meta(ge=1, le=10**12)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]

# What version 2 added. These costs follow from the model's shape, so a fit does not search for them.
SHAPE_COSTS = ("experts_ms", "expert_share", "reduce_us", "window_tokens", "window_context_ns", "window_attention_ns")
_SINCE_2 = ("gpus", "estimated", *SHAPE_COSTS)


class Costs(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # On the GPU, for one step.
    weights_ms: Annotated[float, msgspec.Meta(ge=0.001, le=1e6)]  # reading the weights once
    token_us: Cost  # the matrix work of a token, prefilled or decoded
    overlap: Annotated[float, msgspec.Meta(ge=1, le=20)] = 3.0  # 1 adds those two; more tends to the larger
    sequence_us: Cost = 0.0  # for each sequence that decodes
    context_ns: Cost = 0.0  # for each cached token that decoding reads
    attention_ns: Cost = 0.0  # for each pair of tokens in a prefill
    experts_ms: Cost = 0.0  # reading every routed expert once; they are not in `weights_ms`
    expert_share: Share = 0.0  # of them, that one token visits
    reduce_us: Cost = 0.0  # for each token, in the all-reduces between GPUs
    window_tokens: Cost = 0.0  # how far back windowed layers look; the next two are for those layers
    window_context_ns: Cost = 0.0
    window_attention_ns: Cost = 0.0
    # On the host, to launch a step that prefills. It runs while the GPU works on the step before.
    launch_ms: Cost = 0.0
    graph_launch_ms: Cost = 0.0  # instead, if the step is small enough to have a CUDA graph
    mixed_launch_ms: Cost = 0.0  # on top, if it decodes too: linear attention then runs two sets of kernels
    launch_share: Share = 0.0  # of the step, run before its last kernel is queued
    # Between the client and the engine. The API server does all but the first one at a time.
    latency_ms: Cost = 0.0
    request_ms: Cost = 0.0
    intake_us: Cost = 0.0  # for each prompt token, on the way in
    detokenize_us: Cost = 0.0  # for each prompt token, before the first output
    output_us: Cost = 0.0  # for each token of a stream

    def step_s(self, prefill: int, decodes: int, context: int, pairs: float) -> float:
        k, tokens, read_ms = self.overlap, prefill + decodes, self.weights_ms
        if self.experts_ms:
            read_ms += self.experts_ms * (1 - (1 - self.expert_share) ** tokens)
        matrix_ms: float = (read_ms**k + (self.token_us * 1e-3 * tokens) ** k) ** (1 / k)
        attention_ns = self.context_ns * context + self.attention_ns * pairs
        if window := self.window_tokens:
            attention_ns += self.window_context_ns * min(context, decodes * window)
            attention_ns += self.window_attention_ns * min(pairs, prefill * window)
        seconds = matrix_ms * 1e-3 + self.sequence_us * 1e-6 * decodes + attention_ns * 1e-9
        return seconds + self.reduce_us * 1e-6 * tokens

    def growth_s(self, decodes: int, context: int) -> float:
        """How much longer each step that only decodes is than the one before, for as long as no window fills."""
        filling = self.window_context_ns if context < decodes * self.window_tokens else 0.0
        return (self.context_ns + filling) * 1e-9 * decodes


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = 1
    name: str
    description: str = ""
    gpus: Annotated[int, msgspec.Meta(ge=1, le=MOST_GPUS)] = 1
    estimated: KnownError | None = None  # None if the costs were fitted to timings
    costs: Costs
    kv_tokens: Count
    block_tokens: Count = 16
    state_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0  # cache that a sequence's linear-attention state takes
    max_model_len: Count = 131072
    max_num_seqs: Count = 1024
    max_num_batched_tokens: Count = 8192
    graph_tokens: Count = 512  # the largest step that has a CUDA graph
    prefix_caching: bool = True
    cold_start_s: Cost | None = None
    long_prefill_token_threshold: Annotated[int, msgspec.Meta(ge=0, le=10**12)] = 0
    max_num_queued_tokens: Count | None = None
    cache_aware_admission_window: Annotated[int, msgspec.Meta(ge=0, le=MOST_WINDOW)] = 0
    cache_aware_admission_threshold: Share = 0.5
    kv_bytes_per_token: Count | None = None
    kv_offloading_size: Annotated[float, msgspec.Meta(ge=0, le=MOST_HOST_GIB)] = 0.0  # GiB
    kv_load_bytes_per_s: Annotated[float, msgspec.Meta(ge=1e6, le=1e15)] = LOAD_BYTES_PER_S

    def __post_init__(self) -> None:
        if self.context_limit < 2:
            raise InputError("kv_tokens and max_model_len leave no room for a request")
        if self.kv_offloading_size and not self.kv_bytes_per_token:
            raise InputError(f"offloading needs kv_bytes_per_token in the profile of {self.name}")

    @property
    def host_tokens(self) -> int:
        return int(self.kv_offloading_size * GIB / (self.kv_bytes_per_token or 1)) if self.prefix_caching else 0

    @property
    def reload_s(self) -> float:
        """To load one token from the host."""
        return (self.kv_bytes_per_token or 0) / self.kv_load_bytes_per_s if self.host_tokens else 0.0

    @property
    def sequence_overhead(self) -> int:
        """Cache a sequence takes beyond its tokens; its last block is half empty on average."""
        return self.state_tokens + self.block_tokens // 2

    @property
    def context_limit(self) -> int:
        return min(self.max_model_len, self.kv_tokens - self.sequence_overhead)

    @property
    def caveat(self) -> str | None:
        return self.estimated.caveat if self.estimated else None

    def to_json(self) -> bytes:
        """The later fields are left out unless used, since an older weir refuses a field that it does not know."""
        fields = msgspec.to_builtins(self)
        for struct, values in ((Profile, fields), (Costs, fields["costs"])):
            for field in msgspec.structs.fields(struct):
                later = field.name in _SINCE_2 or field.name.startswith(
                    ("long_", "max_num_queued", "cache_aware", "kv_")
                )
                if later and values[field.name] == field.default:
                    del values[field.name]
        fields["format_version"] = 2 if any(name in fields or name in fields["costs"] for name in _SINCE_2) else 1
        return msgspec.json.format(msgspec.json.encode(fields)) + b"\n"


def largest_graph(max_num_seqs: int) -> int:
    """`graph_tokens`, by vLLM's own rule."""
    return min(2 * max_num_seqs, 512)


class _Versioned(msgspec.Struct):
    format_version: int


def load_profile(name: str) -> Profile:
    """A built-in profile, or a file that `weir fit` or `weir size` wrote."""
    source = files(__package__) / "profiles" / f"{name}.json" if name in BUILT_IN else Path(name)
    if not source.is_file():
        raise InputError(f"no profile {name!r}; use {', '.join(BUILT_IN)} or a file from `weir fit` or `weir size`")
    try:
        text = source.read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version <= PROFILE_VERSION:
            return msgspec.json.decode(text, type=Profile)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{name} is not a profile: {error}") from None
    raise InputError(f"{name} has format version {version} and this weir reads up to {PROFILE_VERSION}; upgrade weir")
