"""Parameter counts, and the bytes of them that the fullest GPU holds."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil

from loadtest.sizing.launch import Flags
from loadtest.sizing.precision import MXFP4, Precision
from loadtest.sizing.shape import Shape


@dataclass(frozen=True)
class Part:
    """Parameters of one layer that are stored alike. Norms and biases, under 0.1% of a model, are left out."""

    module: str | None  # the name by which a checkpoint would exempt it from quantisation; None if it always is
    total: int
    per_gpu: float
    idle: int = 0  # experts that a token does not visit


def count_parameters(shape: Shape, flags: Flags) -> tuple[int, int]:
    """All parameters, and those that one text token passes through."""
    parts = [part for layer in range(shape.num_hidden_layers) for part in _layer(shape, layer, flags, None)]
    text = sum(part.total for part in parts) + _embedding(shape) * (1 if shape.tie_word_embeddings else 2)
    return text + _vision(shape, flags), text - sum(part.idle for part in parts)


def weight_bytes(shape: Shape, flags: Flags, precision: Precision | None, value_bytes: int) -> float:
    """Of a pipeline's stages the last is taken: it holds the output head and samples."""
    total = sum(part.per_gpu * width for part, width in stored_parts(shape, flags, precision, value_bytes))
    tables = 1 if shape.tie_word_embeddings or flags.pipeline_parallel_size > 1 else 2
    sharded = (tables * _embedding(shape) + _vision(shape, flags)) / flags.tensor_parallel_size
    rotary_table = shape.max_position_embeddings * (shape.qk_rope_head_dim or shape.head_dim)
    return total + (sharded + rotary_table) * value_bytes


def stored_parts(
    shape: Shape, flags: Flags, precision: Precision | None, value_bytes: int
) -> Iterator[tuple[Part, float]]:
    """Each part of the last stage's layers, with the bytes of one of its weights."""
    for layer in last_stage(shape, flags):
        for part in _layer(shape, layer, flags, precision):
            if precision and part.module and precision.covers(layer, part.module):
                yield part, precision.bits / 8
            else:
                yield part, value_bytes


def last_stage(shape: Shape, flags: Flags) -> range:
    layers = shape.num_hidden_layers
    return range(layers - ceil(layers / flags.pipeline_parallel_size), layers)


def kv_heads_per_gpu(shape: Shape, flags: Flags) -> int:
    return max(1, shape.num_key_value_heads // flags.tensor_parallel_size)


def _layer(shape: Shape, layer: int, flags: Flags, precision: Precision | None) -> Iterator[Part]:
    if shape.layer_types[layer] == "linear_attention":
        yield _linear_attention(shape, flags)
    elif shape.kv_lora_rank:
        yield from _latent_attention(shape, flags)
    else:
        yield _attention(shape, flags)
    if shape.has_experts(layer):
        yield from _experts(shape, flags, precision)
    else:
        yield _sharded("mlp.down_proj", shape.mlp_matrices * shape.hidden_size * shape.mlp_size, flags)


def _sharded(module: str, count: int, flags: Flags) -> Part:
    return Part(module, count, count / flags.tensor_parallel_size)


def _attention(shape: Shape, flags: Flags) -> Part:
    head = shape.hidden_size * shape.head_dim
    query_and_output = head * shape.num_attention_heads * (3 if shape.attn_output_gate else 2)
    return Part(
        "self_attn.o_proj",
        query_and_output + 2 * head * shape.num_key_value_heads,
        query_and_output / flags.tensor_parallel_size + 2 * head * kv_heads_per_gpu(shape, flags),
    )


def _latent_attention(shape: Shape, flags: Flags) -> Iterator[Part]:
    heads, hidden = shape.num_attention_heads, shape.hidden_size
    down = hidden * (shape.q_lora_rank + shape.kv_lora_rank + shape.qk_rope_head_dim)
    query = (shape.q_lora_rank or hidden) * heads * (shape.qk_nope_head_dim + shape.qk_rope_head_dim)
    up = shape.kv_lora_rank * heads * (shape.qk_nope_head_dim + shape.v_head_dim)
    yield Part("self_attn.kv_a_proj_with_mqa", down, down)
    yield _sharded("self_attn.o_proj", query + up + heads * shape.v_head_dim * hidden, flags)
    yield Part(None, 0, up / flags.tensor_parallel_size)  # decoding keeps an unquantised copy


def _linear_attention(shape: Shape, flags: Flags) -> Part:
    values = shape.linear_num_value_heads * shape.linear_value_head_dim
    width = shape.linear_channels + 2 * values + 2 * shape.linear_num_value_heads
    return _sharded("linear_attn.out_proj", shape.hidden_size * width, flags)


def _experts(shape: Shape, flags: Flags, precision: Precision | None) -> Iterator[Part]:
    # With or without expert parallelism, vLLM spreads the experts over the data-parallel ranks too.
    gpus = flags.tensor_parallel_size * flags.data_parallel_size
    held, width, hidden = shape.experts, ceil(shape.expert_size / gpus), shape.hidden_size
    if flags.enable_expert_parallel:
        held, width = ceil(shape.experts / gpus), shape.expert_size
    if precision and precision.name == MXFP4.name:  # its kernels pad both dimensions
        width, hidden = 128 * ceil(width / 128), 256 * ceil(hidden / 256)
    expert = 3 * shape.hidden_size * shape.expert_size
    idle = expert * (shape.experts - shape.num_experts_per_tok)
    yield Part("mlp.experts.0.down_proj", expert * shape.experts, 3 * hidden * width * held, idle)

    router = shape.hidden_size * shape.experts
    yield Part(None, router, router)
    yield _sharded("mlp.shared_experts.down_proj", expert * shape.n_shared_experts, flags)
    yield _sharded("mlp.shared_expert.down_proj", 3 * shape.hidden_size * shape.shared_expert_intermediate_size, flags)


def _embedding(shape: Shape) -> int:
    return shape.vocab_size * shape.hidden_size


def _vision(shape: Shape, flags: Flags) -> int:
    """Taken as a plain transformer; the projector after it differs by family and is small."""
    tower = shape.vision_config
    if tower is None or flags.language_model_only:
        return 0
    return tower.layers * tower.hidden_size * (4 * tower.hidden_size + 2 * tower.intermediate_size)
