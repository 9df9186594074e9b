"""What a step asks of one GPU, in bytes and arithmetic, counted from the model's shape alone."""

from collections import Counter
from dataclasses import astuple, dataclass

from loadtest.sizing.cache import index_key_bytes, recurrent_bytes, token_bytes
from loadtest.sizing.estimate import MemoryEstimate, Model, dtype_bytes
from loadtest.sizing.gpus import Gpu
from loadtest.sizing.shape import GROWING, RECURRENT, WINDOWED, LayerType
from loadtest.sizing.weights import head_bytes, stored_parts


@dataclass(frozen=True)
class Matrices:
    bytes: float = 0.0
    flops: float = 0.0  # for one token


@dataclass(frozen=True)
class Attention:
    """For one pair of a query and a cached token."""

    bytes: float = 0.0
    decode_flops: float = 0.0
    prefill_flops: float = 0.0

    def plus(self, layers: float, each: "Attention") -> "Attention":
        return Attention(*(own + layers * more for own, more in zip(astuple(self), astuple(each), strict=True)))


@dataclass(frozen=True)
class Work:
    plain: Matrices
    quantised: Matrices
    experts: Matrices  # the bytes of all that are routed to, and the arithmetic of those that a token visits
    head: Matrices  # only a token that is sampled passes it
    activation_bytes: float  # for each token, between the matrices
    reduced_bytes: float  # for each token, in each all-reduce
    attention: Attention  # over all layers, of what grows with the context
    windowed: Attention  # of what stops growing at `window` tokens
    window: int
    state_bytes: float  # of one sequence, over all linear layers
    full_layers: int
    window_layers: int
    linear_layers: int
    expert_layers: int

    @property
    def layers(self) -> int:
        return self.full_layers + self.window_layers + self.linear_layers


def count_work(model: Model, gpu: Gpu, launch: MemoryEstimate) -> Work:
    shape, flags, width = model.shape, launch.flags, dtype_bytes(launch.dtype)
    tp = flags.tensor_parallel_size
    size: dict[str, float] = dict.fromkeys(("plain", "quantised", "experts"), 0.0)
    flops = size.copy()
    for part, weight_bytes in stored_parts(shape, flags, model.precision, width):
        if part.total:  # else it is a copy, which is read in the original's place
            kind = "experts" if part.idle else "quantised" if weight_bytes < width else "plain"
            size[kind] += part.passes * part.per_gpu * weight_bytes
            flops[kind] += 2 * part.passes * part.per_gpu * (1 - part.idle / part.total)
    plain, quantised, experts = (Matrices(size[kind], flops[kind]) for kind in size)

    kinds, layers = Counter(shape.layer_types), shape.num_hidden_layers
    full, windowed, linear = (sum(kinds[kind] for kind in alike) for alike in (GROWING, WINDOWED, RECURRENT))
    routed = sum(map(shape.has_experts, range(layers)))
    # Two norms read and write the hidden state and the residual, and the rotation the queries. The activation reads two
    # rows and writes one. Each chosen expert's input is gathered, and its output written and summed.
    values = layers * 10 * shape.hidden_size + shape.mlp_layer_types.count("dense") * 3 * shape.mlp_size / tp
    values += routed * shape.num_experts_per_tok * 3 * (shape.hidden_size + shape.expert_size / tp)
    values += linear * 12 * shape.linear_channels / tp  # what the time of their prefill kernels comes to
    head = shape.vocab_size * shape.hidden_size / tp
    attention, within_window, window = _attention(model, gpu, launch)
    return Work(
        plain=plain,
        quantised=quantised,
        experts=experts,
        head=Matrices(head * head_bytes(shape, model.precision, width), 2 * head),
        activation_bytes=values * width,
        reduced_bytes=shape.hidden_size * width,
        attention=attention,
        windowed=within_window,
        window=window,
        state_bytes=linear * recurrent_bytes(shape, width) / tp,
        full_layers=full,
        window_layers=windowed,
        linear_layers=linear,
        expert_layers=routed,
    )


def _attention(model: Model, gpu: Gpu, launch: MemoryEstimate) -> tuple[Attention, Attention, int]:
    """What grows with the context, what does so only up to a number of tokens, and that number."""
    shape, growing, capped = model.shape, Attention(), Attention()
    span = 4 if shape.compress_ratios else 1  # tokens for each index key
    window = shape.index_topk * span if shape.indexed_layers else shape.window
    # Every GPU scores every key. With a latent it does so in FP8, at twice the speed.
    scoring = shape.index_n_heads * shape.index_head_dim * (1 if shape.q_lora_rank else 2)
    growing = growing.plus(len(shape.indexed_layers) / span, Attention(index_key_bytes(shape), scoring, scoring))
    pairs = {kind: _pair(model, kind, gpu, launch) for kind in shape.heads}
    for layer, kind in enumerate(shape.layer_types):
        if kind not in pairs:
            continue
        ratio = shape.compress_ratios[layer] if shape.compress_ratios else 1
        if kind in WINDOWED or shape.compress_ratios:  # its own short window, spread over the one that the twin has
            capped = capped.plus(shape.window / window, pairs[kind])
        if layer in shape.indexed_layers or (shape.kv_lora_rank and shape.indexed_layers):
            capped = capped.plus(1 / span, pairs[kind])
        elif kind in GROWING:
            growing = growing.plus(1 / ratio, pairs[kind])
    return growing, capped, window if capped.bytes else 0


def _pair(model: Model, kind: LayerType, gpu: Gpu, launch: MemoryEstimate) -> Attention:
    shape, own = model.shape, model.shape.heads[kind]
    size = token_bytes(shape, kind, gpu, launch.flags, dtype_bytes(launch.cache_dtype))
    heads = own.num_attention_heads / launch.flags.tensor_parallel_size
    if shape.kv_lora_rank:  # decoding works on the latent itself, and a dense prefill on keys and values made from it
        latent = 2 * heads * (2 * shape.kv_lora_rank + shape.qk_rope_head_dim)
        expanded = 2 * heads * (shape.qk_nope_head_dim + shape.qk_rope_head_dim + shape.v_head_dim)
        return Attention(size, latent, latent if shape.indexed_layers else expanded)
    flops = 2 * heads * (own.head_dim + own.v_head_dim)
    return Attention(size, flops, flops)
