"""A model's geometry, read from config.json under the names that each family gives it."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, InstanceOf, ValidationError, model_validator

from gateway.core.errors import InputError
from loadtest.sizing.dialects import MAX_LAYERS, Count, Size, unreadable
from loadtest.sizing.families import Family, find_family

# A linear layer is any that keeps a state of fixed size. A hybrid layer has both that and full attention.
LayerType = Literal["full_attention", "sliding_attention", "chunked_attention", "linear_attention", "hybrid", "none"]
WINDOWED: tuple[LayerType, ...] = ("sliding_attention", "chunked_attention")
GROWING: tuple[LayerType, ...] = ("full_attention", "hybrid")
RECURRENT: tuple[LayerType, ...] = ("linear_attention", "hybrid")


def _either(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class AudioTower(BaseModel):
    num_hidden_layers: Size
    hidden_size: Size


class VisionTower(BaseModel):
    layers: Size = _either("num_hidden_layers", "depth", "vt_num_hidden_layers")
    hidden_size: Size = _either("hidden_size", "vt_hidden_size")
    intermediate_size: Size = _either("intermediate_size", "vt_intermediate_size")


class Heads(BaseModel):
    num_attention_heads: Count = 0
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    v_head_dim: Count = 0


class Shape(Heads):
    family: InstanceOf[Family]
    num_hidden_layers: Annotated[Size, Field(le=MAX_LAYERS)]
    hidden_size: Size
    vocab_size: Size
    max_position_embeddings: Count = _either("max_position_embeddings", "model_max_length", default=0)
    dtype: str = _either("dtype", "torch_dtype", default="bfloat16")
    tie_word_embeddings: bool = False
    hidden_size_per_layer_input: Count = 0  # of a further embedding for each layer
    vision_config: VisionTower | None = None
    audio_config: AudioTower | None = None

    num_attention_heads: Size
    heads_by_type: dict[LayerType, Heads] = {}  # where they differ from the model's
    attn_output_gate: bool = _either("mla_use_output_gate", "attn_output_gate", default=False)
    rotary: bool = True
    layer_types: list[LayerType] = []
    num_kv_shared_layers: Count = 0  # the last ones, which read earlier layers' caches
    num_mem_blocks: Count = 0  # sets of weights that the hybrid layers' attention and MLPs use in turn
    adapter_rank: Count = 0

    window: Count = _either("attention_chunk_size", "sliding_window", default=0)
    use_sliding_window: bool = True
    max_window_layers: Count = 0
    sliding_window_pattern: Count = 0

    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0

    indexed_layers: set[int] = set()  # those that keep keys of their own, to choose `index_topk` tokens to attend to
    index_head_dim: Count = 0
    index_n_heads: Count = 0
    index_topk: Count = 0
    compress_ratios: list[Count] = []
    o_lora_rank: Count = 0
    o_groups: Count = 0

    mixer: Literal["delta", "delta_with_narrow_gate", "mamba1", "mamba2", "conv"] = "delta"
    full_attention_interval: Count = 0
    linear_conv_kernel_dim: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    mamba_ssm_dtype: str = "auto"
    mamba_chunk_size: Size = _either("mamba_chunk_size", "chunk_size", default=256)

    mlp_size: Size = _either("intermediate_size_mlp", "intermediate_size", "moe_intermediate_size")
    mlp_sizes: list[Count] = []  # by layer, where they differ
    mlp_matrices: Size = 3
    mlp_layer_types: list[Literal["dense", "sparse", "none"]] = []
    experts: Count = _either("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", default=0)
    expert_size: Count = _either("moe_intermediate_size", "expert_intermediate_size", "intermediate_size", default=0)
    expert_latent_size: Count = _either("moe_latent_size", "routed_expert_hidden_size", default=0)
    expert_dtype: str = ""
    num_experts_per_tok: Count = _either(
        "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", default=0
    )
    n_shared_experts: Count = _either("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
    shared_expert_intermediate_size: Count = _either(
        "shared_expert_intermediate_size", "moe_shared_expert_intermediate_size", "shared_intermediate_size", default=0
    )
    first_k_dense_replace: Count = _either(
        "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0
    )
    moe_step: Size = _either(
        "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", "moe_layer_interval", default=1
    )
    mlp_only_layers: set[int] = set()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        layers = range(self.num_hidden_layers)
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.shared_expert_intermediate_size = (
            self.shared_expert_intermediate_size or self.n_shared_experts * self.expert_size
        )
        self.layer_types = self.layer_types or [self._implied_type(layer) for layer in layers]
        self.mlp_layer_types = self.mlp_layer_types or [self._implied_mlp(layer) for layer in layers]
        self.mlp_sizes = self.mlp_sizes or [self.mlp_size for _ in layers]
        for name in ("layer_types", "mlp_layer_types", "mlp_sizes"):
            if len(getattr(self, name)) != len(layers):
                raise ValueError(f"{name} lists {len(getattr(self, name))} layers of {len(layers)}")
        if self.num_kv_shared_layers >= len(layers):
            raise ValueError("num_kv_shared_layers leaves no layer with a cache")
        if set(self.layer_types) <= {"linear_attention", "none"}:
            raise ValueError("a model with only linear attention is not supported")
        if missing := [name for name in self._needed_keys() if not getattr(self, name)]:
            raise ValueError(f"this kind of model needs {', '.join(missing)}")
        if self.num_experts_per_tok > self.experts > 0:
            raise ValueError(f"num_experts_per_tok is more than the {self.experts} experts")
        return self

    def _implied_type(self, layer: int) -> LayerType:
        if self.full_attention_interval and (layer + 1) % self.full_attention_interval:
            return "linear_attention"
        if not (self.window and self.use_sliding_window) or layer < self.max_window_layers:
            return "full_attention"
        if self.sliding_window_pattern and (layer + 1) % self.sliding_window_pattern == 0:
            return "full_attention"
        return "sliding_attention"

    def _implied_mlp(self, layer: int) -> Literal["dense", "sparse"]:
        dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers or (layer + 1) % self.moe_step
        return "sparse" if self.experts and not dense else "dense"

    def _needed_keys(self) -> list[str]:
        keys = ["head_dim"]
        if self.kv_lora_rank:
            keys += ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
        if self.indexed_layers:
            keys += ["index_head_dim", "index_n_heads", "index_topk"]
        if self.compress_ratios:
            keys += ["window", "q_lora_rank", "o_lora_rank", "o_groups"]
        if self.recurrent:
            keys += ["linear_conv_kernel_dim", "linear_num_value_heads", "linear_value_head_dim"]
        if self.recurrent and self.mixer not in ("mamba1", "conv"):
            keys += ["linear_num_key_heads", "linear_key_head_dim"]
        if set(WINDOWED) & set(self.layer_types):
            keys += ["window"]
        if "sparse" in self.mlp_layer_types:
            keys += ["experts", "expert_size", "num_experts_per_tok"]
        return keys

    @property
    def recurrent(self) -> bool:
        return any(kind in RECURRENT for kind in self.layer_types)

    @cached_property
    def heads(self) -> dict[LayerType, Heads]:
        """For each type of layer that attends."""
        found = {}
        for kind in set(self.layer_types) - {"linear_attention", "none"}:
            own = self.heads_by_type.get(kind, Heads())
            heads = found[kind] = Heads(**{name: value or getattr(self, name) for name, value in own})
            heads.v_head_dim = heads.v_head_dim or heads.head_dim
        return found

    @property
    def linear_channels(self) -> int:
        """The width of what a linear layer convolves: its queries, keys and values."""
        return round(self.channels_per_gpu(1))

    def channels_per_gpu(self, gpus: int) -> float:
        """Mamba copies a group if they do not divide."""
        key_heads = self.linear_num_key_heads if self.linear_num_key_heads % gpus == 0 else gpus
        values = self.linear_num_value_heads * self.linear_value_head_dim
        return (2 * key_heads * self.linear_key_head_dim + values) / gpus

    def has_experts(self, layer: int) -> bool:
        return self.mlp_layer_types[layer] == "sparse"

    def splits_over(self, gpus: int) -> bool:
        """vLLM deals whole heads to GPUs, and copies a KV head when there are fewer of them than GPUs."""
        dealt = [self.linear_num_value_heads, self.o_groups]
        if self.mixer != "mamba2" or self.linear_num_key_heads > 1:
            dealt.append(self.linear_num_key_heads)
        dealt += [heads.num_attention_heads for heads in self.heads.values()]
        copied = [] if self.kv_lora_rank else [heads.num_key_value_heads for heads in self.heads.values()]
        return all(count % gpus == 0 for count in dealt) and all(n % gpus == 0 or gpus % n == 0 for n in copied)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's keys, which a multimodal config nests."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def read_shape(config: dict[str, Any]) -> Shape:
    text = text_config(config)
    stated = {key: value for part in (config, text) for key, value in part.items() if value is not None}
    family = find_family(config, text)
    keys = family.defaults | stated
    try:
        return Shape.model_validate(keys | (family.dialect(keys) if family.dialect else {}) | {"family": family})
    except ValidationError as error:
        raise config_error(error) from error


def config_error(error: ValidationError) -> InputError:
    first = error.errors()[0]
    return unreadable(".".join(map(str, first["loc"])).removesuffix("_mlp"), first["msg"].removeprefix("Value error, "))
