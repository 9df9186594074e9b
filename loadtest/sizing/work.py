"""What a step asks of one GPU, in bytes and arithmetic, counted from the model's shape alone."""

from collections import Counter
from dataclasses import dataclass

from loadtest.sizing.estimate import MemoryEstimate, Model, dtype_bytes
from loadtest.sizing.weights import kv_heads_per_gpu, stored_parts


@dataclass(frozen=True)
class Matrices:
    bytes: float = 0.0
    flops: float = 0.0  # for one token


@dataclass(frozen=True)
class Attention:
    """Of one layer, for one pair of a query and a cached token."""

    bytes: float
    decode_flops: float
    prefill_flops: float


@dataclass(frozen=True)
class Work:
    plain: Matrices
    quantised: Matrices
    experts: Matrices  # the bytes of all that are routed to, and the arithmetic of those that a token visits
    head: Matrices  # only a token that is sampled passes it
    activation_bytes: float  # for each token, between the matrices
    reduced_bytes: float  # for each token, in each all-reduce
    attention: Attention
    state_bytes: float  # of one sequence, over all linear layers
    full_layers: int
    window_layers: int
    linear_layers: int
    expert_layers: int

    @property
    def layers(self) -> int:
        return self.full_layers + self.window_layers + self.linear_layers


def count_work(model: Model, launch: MemoryEstimate) -> Work:
    shape, flags, width = model.shape, launch.flags, dtype_bytes(launch.dtype)
    tp = flags.tensor_parallel_size
    size: dict[str, float] = dict.fromkeys(("plain", "quantised", "experts"), 0.0)
    flops = size.copy()
    for part, weight_bytes in stored_parts(shape, flags, model.precision, width):
        if part.total:  # else it is a copy, which is read in the original's place
            kind = "experts" if part.idle else "quantised" if weight_bytes < width else "plain"
            size[kind] += part.per_gpu * weight_bytes
            flops[kind] += 2 * part.per_gpu * (1 - part.idle / part.total)
    plain, quantised, experts = (Matrices(size[kind], flops[kind]) for kind in size)

    kinds, layers = Counter(shape.layer_types), shape.num_hidden_layers
    full, linear = kinds["full_attention"], kinds["linear_attention"]
    routed = sum(map(shape.has_experts, range(layers)))
    # Two norms read and write the hidden state and the residual, and the rotation the queries. The activation reads two
    # rows and writes one. Each chosen expert's input is gathered, and its output written and summed.
    values = layers * 10 * shape.hidden_size + (layers - routed) * 3 * shape.mlp_size / tp
    values += routed * shape.num_experts_per_tok * 3 * (shape.hidden_size + shape.expert_size / tp)
    values += linear * 12 * shape.linear_channels / tp  # what the time of their prefill kernels comes to
    state = shape.linear_num_value_heads * shape.linear_value_head_dim * shape.linear_key_head_dim
    head = shape.vocab_size * shape.hidden_size / tp
    return Work(
        plain=plain,
        quantised=quantised,
        experts=experts,
        head=Matrices(head * width, 2 * head),
        activation_bytes=values * width,
        reduced_bytes=shape.hidden_size * width,
        attention=_attention(model, launch),
        state_bytes=linear * state * (4 if shape.mamba_ssm_dtype == "float32" else width) / tp,
        full_layers=full,
        window_layers=layers - full - linear,
        linear_layers=linear,
        expert_layers=routed,
    )


def _attention(model: Model, launch: MemoryEstimate) -> Attention:
    shape, width = model.shape, dtype_bytes(launch.cache_dtype)
    heads = shape.num_attention_heads / launch.flags.tensor_parallel_size
    if shape.kv_lora_rank:  # decoding works on the latent itself, and a prefill on keys and values made from it
        latent = shape.kv_lora_rank + shape.qk_rope_head_dim
        expanded = shape.qk_nope_head_dim + shape.qk_rope_head_dim + shape.v_head_dim
        return Attention(latent * width, 2 * heads * (latent + shape.kv_lora_rank), 2 * heads * expanded)
    flops = 4 * heads * shape.head_dim
    return Attention(2 * kv_heads_per_gpu(shape, launch.flags) * shape.head_dim * width, flops, flops)
