"""vLLM's KV cache on one GPU: how large a block is, and how many blocks a request takes.

Layers of one type are put in groups of equal size, padded if need be. A block holds one group's pages, and all groups
draw on one pool. A linear layer's state is one page, so the block grows until an attention page is as large.
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from loadtest.sizing.gpus import Gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.shape import LayerType, Shape
from loadtest.sizing.versions import batch_limits, vllm_defaults
from loadtest.sizing.weights import kv_heads_per_gpu, last_stage

DEFAULT_BLOCK = 16


@dataclass(frozen=True)
class Layout:
    block_tokens: int
    block_bytes: int
    groups: dict[LayerType, int]
    window_tokens: int  # the most that a windowed layer holds of one request
    states: int  # per linear group and request
    bytes_per_token: int  # what each further token of a long request adds

    def blocks_for(self, tokens: int) -> int:
        return sum(count * self._group_blocks(kind, tokens) for kind, count in self.groups.items())

    def _group_blocks(self, kind: LayerType, tokens: int) -> int:
        if kind == "linear_attention":
            return self.states
        if kind == "full_attention":
            return ceil(tokens / self.block_tokens)
        return ceil(min(tokens, self.window_tokens) / self.block_tokens) + 1  # a window may start inside a block


def cache_layout(shape: Shape, gpu: Gpu, flags: Flags, value_bytes: int, cache_bytes: int) -> Layout:
    if shape.kv_lora_rank:  # one latent, whole on every GPU
        token_bytes = (shape.kv_lora_rank + shape.qk_rope_head_dim) * cache_bytes
    else:
        token_bytes = 2 * kv_heads_per_gpu(shape, flags) * shape.head_dim * cache_bytes
    layers = Counter(shape.layer_types[layer] for layer in last_stage(shape, flags))
    fewest, most = min(layers.values()), max(layers.values())
    group_size = most if most < 1.5 * fewest else fewest

    block = flags.block_size or DEFAULT_BLOCK
    if "linear_attention" in layers:
        block *= ceil(_state_bytes(shape, flags, value_bytes) / (block * token_bytes))
    in_flight = 2 * batch_limits(flags, gpu)[0]  # two steps are scheduled at a time
    caching = flags.enable_prefix_caching
    if caching is None:
        caching = vllm_defaults(flags.vllm_version, gpu).hybrid_prefix_caching
    return Layout(
        block_tokens=block,
        block_bytes=block * token_bytes * group_size,
        groups={kind: ceil(count / group_size) for kind, count in layers.items()},
        window_tokens=shape.window - 1 + in_flight,
        states=2 if caching else 1,
        bytes_per_token=token_bytes * layers["full_attention"],
    )


def _state_bytes(shape: Shape, flags: Flags, value_bytes: int) -> float:
    convolution = (shape.linear_conv_kernel_dim - 1) * shape.linear_channels * value_bytes
    recurrent = shape.linear_num_value_heads * shape.linear_value_head_dim * shape.linear_key_head_dim
    recurrent_bytes = recurrent * (4 if shape.mamba_ssm_dtype == "float32" else value_bytes)
    return (convolution + recurrent_bytes) / flags.tensor_parallel_size
