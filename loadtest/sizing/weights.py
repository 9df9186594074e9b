"""Parameter counts, and the bytes of them that the fullest GPU holds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil

from loadtest.sizing.launch import Flags
from loadtest.sizing.precision import MXFP4, Precision
from loadtest.sizing.shape import GROWING, RECURRENT, Heads, Shape


@dataclass(frozen=True)
class Part:
    """Parameters of one layer that are stored alike. Norms and biases, under 0.1% of a model, are left out."""

    module: str | None  # the name by which a checkpoint would exempt it from quantisation; None if it always is
    total: int
    per_gpu: float
    idle: int = 0  # experts that a token does not visit
    passes: float = 1  # how many layers use these weights


def count_parameters(shape: Shape, flags: Flags) -> tuple[int, int]:
    """All parameters, and those that one text token passes through."""
    parts = [part for layer in range(shape.num_hidden_layers) for part in _layer(shape, layer, flags, None)]
    text = sum(part.total for part in parts) + _embedding(shape) * (1 if shape.tie_word_embeddings else 2)
    return text + _looked_up(shape) + _towers(shape, flags), text - sum(part.idle for part in parts)


def weight_bytes(shape: Shape, flags: Flags, precision: Precision | None, value_bytes: int) -> float:
    """Of a pipeline's stages the last is taken: it holds the output head and samples."""
    total = sum(part.per_gpu * width for part, width in stored_parts(shape, flags, precision, value_bytes))
    head = _embedding(shape) * head_bytes(shape, precision, value_bytes)
    embedding = 0 if shape.tie_word_embeddings or flags.pipeline_parallel_size > 1 else _embedding(shape)
    sharded = head + (embedding + _looked_up(shape) + _towers(shape, flags)) * value_bytes
    rotated = shape.qk_rope_head_dim or sum({heads.head_dim for heads in shape.heads.values()})
    rotary_tables = shape.max_position_embeddings * rotated * shape.rotary * value_bytes
    return total + sharded / flags.tensor_parallel_size + rotary_tables


def head_bytes(shape: Shape, precision: Precision | None, value_bytes: int) -> float:
    """Of one weight of the output head."""
    stored = precision.listed.get("lm_head") if precision and not shape.tie_word_embeddings else None
    return stored.bits / 8 if stored else value_bytes


def stored_parts(
    shape: Shape, flags: Flags, precision: Precision | None, value_bytes: int
) -> Iterator[tuple[Part, float]]:
    """Each part of the last stage's layers, with the bytes of one of its weights."""
    for layer in last_stage(shape, flags):
        for part in _layer(shape, layer, flags, precision):
            stored = precision.of(layer, part.module) if precision and part.module else None
            yield part, stored.bits / 8 if stored else value_bytes


def last_stage(shape: Shape, flags: Flags) -> range:
    layers = shape.num_hidden_layers
    return range(layers - ceil(layers / flags.pipeline_parallel_size), layers)


def cached_values(heads: Heads, flags: Flags) -> int:
    """The keys and values of one token in one layer, on one GPU."""
    return max(1, heads.num_key_value_heads // flags.tensor_parallel_size) * (heads.head_dim + heads.v_head_dim)


def _layer(shape: Shape, layer: int, flags: Flags, precision: Precision | None) -> Iterator[Part]:
    kind = shape.layer_types[layer]
    if kind in RECURRENT:
        yield _linear(shape, flags)
    if kind in GROWING and shape.num_mem_blocks:
        yield from _reused_block(shape, shape.heads[kind], flags)
        return
    if shape.compress_ratios:
        yield from _compressed_attention(shape, shape.compress_ratios[layer], flags)
    elif kind in shape.heads:
        yield from (
            _latent_attention(shape, flags) if shape.kv_lora_rank else [_attention(shape, shape.heads[kind], flags)]
        )
    if layer in shape.indexed_layers:
        queries = (shape.q_lora_rank or shape.hidden_size) * shape.index_n_heads * shape.index_head_dim
        yield _copied(shape.family.modules.indexer, queries)
        yield _copied(None, shape.hidden_size * (shape.index_head_dim + shape.index_n_heads))
    if shape.has_experts(layer):
        yield from _experts(shape, layer, flags, precision)
    elif shape.mlp_layer_types[layer] == "dense":
        yield _sharded(shape.family.modules.mlp, shape.mlp_matrices * shape.hidden_size * shape.mlp_sizes[layer], flags)
    if shape.hidden_size_per_layer_input:  # its projection from the embedding, its gate and its way back
        yield _copied(None, 3 * shape.hidden_size * shape.hidden_size_per_layer_input)


def _sharded(module: str | None, count: int, flags: Flags) -> Part:
    return Part(module, count, count / flags.tensor_parallel_size)


def _copied(module: str | None, count: int) -> Part:
    return Part(module, count, count)


def _attention(shape: Shape, heads: Heads, flags: Flags) -> Part:
    hidden, both = shape.hidden_size, heads.head_dim + heads.v_head_dim
    query_and_output = hidden * heads.num_attention_heads * (both + shape.attn_output_gate * heads.v_head_dim)
    return Part(
        shape.family.modules.attention,
        query_and_output + hidden * heads.num_key_value_heads * both,
        query_and_output / flags.tensor_parallel_size + hidden * cached_values(heads, flags),
    )


def _latent_attention(shape: Shape, flags: Flags) -> Iterator[Part]:
    heads, hidden, modules = shape.num_attention_heads, shape.hidden_size, shape.family.modules
    query = (shape.q_lora_rank or hidden) * heads * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    up = shape.kv_lora_rank * heads * (shape.qk_nope_head_dim + shape.v_head_dim)
    yield _copied(modules.latent, hidden * (shape.q_lora_rank + shape.kv_lora_rank + shape.qk_rope_head_dim))
    yield _sharded(modules.latent, query + up, flags)
    yield _sharded(modules.attention, heads * shape.v_head_dim * hidden * (1 + shape.attn_output_gate), flags)
    yield Part(None, 0, up / flags.tensor_parallel_size)  # decoding keeps an unquantised copy


def _compressed_attention(shape: Shape, ratio: int, flags: Flags) -> Iterator[Part]:
    hidden, width, modules = shape.hidden_size, shape.num_attention_heads * shape.head_dim, shape.family.modules
    yield _copied(modules.latent, hidden * (shape.q_lora_rank + shape.head_dim))
    output = shape.o_lora_rank * (width + shape.o_groups * hidden)
    yield _sharded(modules.attention, shape.q_lora_rank * width + output, flags)
    # A value and a score for each channel. Spans of 4 overlap, which doubles them, and the indexer has its own.
    compressed = {4: 4 * (shape.head_dim + shape.index_head_dim), 128: 2 * shape.head_dim}
    yield _copied(None, hidden * compressed.get(ratio, 0))


def _reused_block(shape: Shape, heads: Heads, flags: Flags) -> Iterator[Part]:
    """One layer's share of the attention and MLP that several use, then its own adapter and projection."""
    hidden, modules = shape.hidden_size, shape.family.modules
    passes = max(1, shape.layer_types.count("hybrid") / shape.num_mem_blocks)
    attention = 7 * hidden * heads.num_attention_heads * heads.head_dim  # three of its four matrices read two states
    for module, count in ((modules.attention, attention), (modules.mlp, 3 * hidden * shape.mlp_size)):
        yield replace(_sharded(module, round(count / passes), flags), passes=passes)
    yield _sharded(None, shape.adapter_rank * (hidden + 2 * shape.mlp_size), flags)
    yield _copied(None, hidden * hidden)


def _linear(shape: Shape, flags: Flags) -> Part:
    hidden, heads = shape.hidden_size, shape.linear_num_value_heads
    values = heads * shape.linear_value_head_dim
    beside_channels = {
        "delta": hidden * 2 * (values + heads),  # a gate and the output, and two rates for each head
        "delta_with_narrow_gate": hidden * (values + heads) + 2 * shape.linear_key_head_dim * (hidden + values),
        "mamba1": values * 2 * (hidden + ceil(hidden / 16) + shape.linear_key_head_dim),
        "mamba2": hidden * (2 * values + heads),
        "conv": hidden * 3 * values,
    }[shape.mixer]
    gpus = flags.tensor_parallel_size
    return Part(
        shape.family.modules.linear,
        hidden * shape.linear_channels + beside_channels,
        hidden * shape.channels_per_gpu(gpus) + beside_channels / gpus,
    )


def _experts(shape: Shape, layer: int, flags: Flags, precision: Precision | None) -> Iterator[Part]:
    # With or without expert parallelism, vLLM spreads the experts over the data-parallel ranks too.
    gpus, modules = flags.tensor_parallel_size * flags.data_parallel_size, shape.family.modules
    held, width, hidden = shape.experts, ceil(shape.expert_size / gpus), shape.expert_latent_size or shape.hidden_size
    expert = shape.mlp_matrices * hidden * shape.expert_size
    if flags.enable_expert_parallel:
        held, width = ceil(shape.experts / gpus), shape.expert_size
    stored = precision.of(layer, modules.experts) if precision else None
    if stored and stored.name == MXFP4.name:  # its kernels pad both dimensions
        width, hidden = 128 * ceil(width / 128), 256 * ceil(hidden / 256)
    idle = expert * (shape.experts - shape.num_experts_per_tok)
    yield Part(modules.experts, expert * shape.experts, shape.mlp_matrices * hidden * width * held, idle)

    yield _copied(None, shape.hidden_size * shape.experts)  # the router
    yield _copied(modules.expert_latent, 2 * shape.hidden_size * shape.expert_latent_size)
    yield _sharded(
        modules.shared, shape.mlp_matrices * shape.hidden_size * shape.shared_expert_intermediate_size, flags
    )


def _embedding(shape: Shape) -> int:
    return shape.vocab_size * shape.hidden_size


def _looked_up(shape: Shape) -> int:
    return shape.vocab_size * shape.num_hidden_layers * shape.hidden_size_per_layer_input


def _towers(shape: Shape, flags: Flags) -> int:
    """Taken as a plain transformer and a conformer; the projector after each differs by family and is small."""
    vision, audio = (None, None) if flags.language_model_only else (shape.vision_config, shape.audio_config)
    count = 24 * audio.num_hidden_layers * audio.hidden_size**2 if audio else 0
    if vision:
        count += vision.layers * vision.hidden_size * (4 * vision.hidden_size + 2 * vision.intermediate_size)
    return count
