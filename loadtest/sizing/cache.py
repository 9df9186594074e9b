"""vLLM's KV cache on one GPU: how large a block is, and how many blocks a request takes.

Layers of one type are put in groups of equal size, padded if need be. A block holds one group's pages, and all groups
draw on one pool. A linear layer's state is one page, so the block grows until an attention page is as large. A layer
whose tokens are smaller than another's puts more of them in a page.
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil, lcm

from gateway.core.errors import InputError
from loadtest.sizing.gpus import Gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.shape import GROWING, RECURRENT, WINDOWED, LayerType, Shape
from loadtest.sizing.versions import batch_limits, vllm_defaults
from loadtest.sizing.weights import cached_values, last_stage

DEFAULT_BLOCK, SPARSE_BLOCK, HYBRID_LATENT_BLOCK, COMPRESSED_BLOCK = 16, 64, 128, 256
# Their sparse attention reads a latent that is plain FP8. Elsewhere it carries scales, and its rotary part has 16 bits.
PLAIN_FP8_LATENT = ("b200", "b300")


@dataclass(frozen=True)
class Group:
    """`count` groups of layers that take blocks alike."""

    count: int
    tokens: int  # in a block
    window: int = 0  # the tokens that it must keep; 0 for all
    states: int = 0  # the blocks that it takes whatever the length
    recurrent: bool = False
    logged_share: float = 1  # of each block, in the concurrency that vLLM logs

    def blocks_for(self, tokens: int, in_flight: int) -> int:
        if self.window:  # it may start inside a block
            return self.count * (ceil(min(tokens, self.window - 1 + in_flight) / self.tokens) + 1)
        return self.count * (self.states or ceil(tokens / self.tokens))


@dataclass(frozen=True)
class Layout:
    block_tokens: int
    block_bytes: int
    groups: list[Group]
    in_flight: int  # tokens scheduled and not yet done, which a windowed layer holds besides its window
    bytes_per_token: int  # what each further token of a long request adds
    prefix_caching: bool

    def blocks_for(self, tokens: int) -> int:
        return sum(group.blocks_for(tokens, self.in_flight) for group in self.groups)

    def logged_blocks_for(self, tokens: int) -> int:
        return ceil(sum(group.blocks_for(tokens, self.in_flight) * group.logged_share for group in self.groups))


def cache_layout(shape: Shape, gpu: Gpu, flags: Flags, value_bytes: int, cache_bytes: int) -> Layout:
    steps = flags.pipeline_parallel_size + 1 if flags.vllm_version >= (0, 26) else 1
    in_flight = steps * batch_limits(flags, gpu)[0]
    caching = flags.enable_prefix_caching
    if caching is None:
        caching = not shape.recurrent or vllm_defaults(flags.vllm_version, gpu).hybrid_prefix_caching
    if shape.compress_ratios:
        return _compressed_layout(shape, flags, cache_bytes, in_flight, caching)

    own = [layer for layer in last_stage(shape, flags) if layer < shape.num_hidden_layers - shape.num_kv_shared_layers]
    attending = Counter(shape.layer_types[layer] for layer in own if shape.layer_types[layer] in shape.heads)
    if not attending:
        raise InputError("--pipeline-parallel-size leaves the last stage no attention cache, which is not supported")
    linear = sum(shape.layer_types[layer] in RECURRENT for layer in own)
    sizes = {kind: token_bytes(shape, kind, gpu, flags, cache_bytes) for kind in attending}
    index_bytes = index_key_bytes(shape) * len(shape.indexed_layers.intersection(own))
    counts = [*attending.values(), *([linear] if linear else [])]
    group_size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    largest = max(sizes.values())
    block = HYBRID_LATENT_BLOCK if shape.kv_lora_rank and linear else SPARSE_BLOCK if index_bytes else DEFAULT_BLOCK
    block = flags.block_size or block
    # Until 0.28, caching a Mamba model's prefixes kept a state for every block.
    all_states = caching and shape.mixer in ("mamba1", "mamba2") and flags.vllm_version < (0, 28)
    if linear:
        block = lcm(block, shape.mamba_chunk_size) if all_states else block
        block *= max(1, ceil(state_bytes(shape, flags, value_bytes) / (block * largest)))
    groups = [
        Group(
            ceil(count / group_size),
            block * (largest // sizes[kind] if largest % sizes[kind] == 0 else 1),
            window=shape.window if kind in WINDOWED else 0,
        )
        for kind, count in attending.items()
    ]
    if linear:
        groups.append(Group(ceil(linear / group_size), block, states=0 if all_states else 1 + caching, recurrent=True))
    growing = index_bytes + sum(sizes[kind] * count for kind, count in attending.items() if kind in GROWING)
    return Layout(block, block * (largest * group_size + index_bytes), groups, in_flight, growing, caching)


def token_bytes(shape: Shape, kind: LayerType, gpu: Gpu, flags: Flags, cache_bytes: int) -> int:
    """Of one entry in one layer's cache. A latent is whole on every GPU."""
    rotary = shape.qk_rope_head_dim
    if shape.compress_ratios:
        return _compressed_entry(shape)
    if not shape.kv_lora_rank:
        return cached_values(shape.heads[kind], flags) * cache_bytes
    if packs_latents(shape, gpu, cache_bytes):
        return _with_scales(shape.kv_lora_rank) + 2 * rotary
    return (shape.kv_lora_rank + rotary) * cache_bytes


def index_key_bytes(shape: Shape) -> int:
    return _with_scales(shape.index_head_dim) if shape.q_lora_rank else 2 * shape.index_head_dim


def state_bytes(shape: Shape, flags: Flags, value_bytes: int) -> float:
    """Of one sequence in one linear layer."""
    gpus = flags.tensor_parallel_size
    convolution = (shape.linear_conv_kernel_dim - 1) * shape.channels_per_gpu(gpus) * value_bytes
    return convolution + recurrent_bytes(shape, value_bytes) / gpus


def recurrent_bytes(shape: Shape, value_bytes: int) -> int:
    """The state less its convolution's part, over all GPUs."""
    values = shape.linear_num_value_heads * shape.linear_value_head_dim * shape.linear_key_head_dim
    return values * (4 if shape.mamba_ssm_dtype == "float32" else value_bytes)


def packs_latents(shape: Shape, gpu: Gpu, cache_bytes: int) -> bool:
    return bool(shape.kv_lora_rank and shape.indexed_layers) and cache_bytes == 1 and gpu.name not in PLAIN_FP8_LATENT


def _with_scales(values: int) -> int:
    return values + values // 128 * 4


def _compressed_layout(shape: Shape, flags: Flags, cache_bytes: int, in_flight: int, caching: bool) -> Layout:
    """DeepSeek V4. One group holds the compressed past; the window and the compressors' states use its pages."""
    if cache_bytes != 1 or flags.block_size not in (None, COMPRESSED_BLOCK):
        raise InputError(f"this model is sized only with --kv-cache-dtype fp8 and --block-size {COMPRESSED_BLOCK}")
    ratios = Counter(shape.compress_ratios[layer] for layer in last_stage(shape, flags))
    fine, coarse, layers = ratios[4], ratios[128], ratios.total()
    if not fine or not coarse:
        raise InputError("--pipeline-parallel-size leaves the last stage without both kinds of compressed layer")
    entry, key = _compressed_entry(shape), index_key_bytes(shape)
    page, index_page, coarse_page = (576 * ceil(size / 576) for size in (64 * entry, 64 * key, 2 * entry))
    past = fine * (page + index_page) + coarse * coarse_page
    # Of the group sizes that keep the past in one group, vLLM takes the largest with the least padding.
    counts = (max(fine, coarse), layers, fine, coarse)
    size = min(range(layers, counts[0] - 1, -1), key=lambda size: sum(-count % size for count in counts))
    windows = ceil(layers / size)
    widest = max(counts[0], ceil(layers / windows)) * page
    packed = flags.vllm_version >= (0, 27)  # before, a block had room for the most pages of each size in any group

    def group(count: int, tokens: int, window: int, filled: int) -> Group:
        return Group(count, tokens, window, logged_share=1 if packed else filled / count / past)

    groups = [
        Group(1, COMPRESSED_BLOCK),
        group(windows, 64, shape.window, layers * page),
        group(1, 4, 8, fine * (page + index_page)),
        group(1, 8, 128, coarse * page),
    ]
    block_bytes = max(past, widest) if packed else past + widest - fine * page
    return Layout(COMPRESSED_BLOCK, block_bytes, groups, in_flight, past // COMPRESSED_BLOCK, caching)


def _compressed_entry(shape: Shape) -> int:
    """FP8 with eight bytes of scales, but for the rotary part, which has 16 bits."""
    return shape.head_dim + shape.qk_rope_head_dim + 8
