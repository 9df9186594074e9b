"""A model's geometry, read from config.json under the names that each family gives it."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from gateway.core.errors import InputError
from loadtest.sizing.families import family_defaults

Size = Annotated[int, Field(gt=0, le=1 << 32, strict=True)]
Count = Annotated[int, Field(ge=0, le=1 << 32, strict=True)]
LayerType = Literal["full_attention", "sliding_attention", "chunked_attention", "linear_attention"]
MAX_LAYERS = 1024


def _either(*names: str, default: Any = ...) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class VisionTower(BaseModel):
    layers: Size = _either("num_hidden_layers", "depth", "vt_num_hidden_layers")
    hidden_size: Size = _either("hidden_size", "vt_hidden_size")
    intermediate_size: Size = _either("intermediate_size", "vt_intermediate_size")


class Shape(BaseModel):
    num_hidden_layers: Annotated[Size, Field(le=MAX_LAYERS)]
    hidden_size: Size
    vocab_size: Size
    max_position_embeddings: Count = 0
    dtype: str = _either("dtype", "torch_dtype", default="bfloat16")
    tie_word_embeddings: bool = False
    vision_config: VisionTower | None = None

    num_attention_heads: Size
    num_key_value_heads: Count = 0
    head_dim: Count = 0
    attn_output_gate: bool = False
    layer_types: list[LayerType] = []

    window: Count = _either("attention_chunk_size", "sliding_window", default=0)
    use_sliding_window: bool = True
    max_window_layers: Count = 0
    sliding_window_pattern: Count = 0

    kv_lora_rank: Count = 0
    q_lora_rank: Count = 0
    qk_nope_head_dim: Count = 0
    qk_rope_head_dim: Count = 0
    v_head_dim: Count = 0

    full_attention_interval: Count = 0
    linear_conv_kernel_dim: Count = 0
    linear_key_head_dim: Count = 0
    linear_value_head_dim: Count = 0
    linear_num_key_heads: Count = 0
    linear_num_value_heads: Count = 0
    mamba_ssm_dtype: str = "auto"

    mlp_size: Size = _either("intermediate_size_mlp", "intermediate_size", "moe_intermediate_size")
    mlp_matrices: Size = 3
    experts: Count = _either("n_routed_experts", "num_local_experts", "num_experts", default=0)
    expert_size: Count = _either("moe_intermediate_size", "intermediate_size", default=0)
    num_experts_per_tok: Count = 0
    n_shared_experts: Count = 0
    shared_expert_intermediate_size: Count = 0
    first_k_dense_replace: Count = 0
    moe_step: Size = _either("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_freq", default=1)
    mlp_only_layers: set[int] = set()

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        self.layer_types = self.layer_types or [self._implied_type(i) for i in range(self.num_hidden_layers)]
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types lists {len(self.layer_types)} layers of {self.num_hidden_layers}")
        if set(self.layer_types) == {"linear_attention"}:
            raise ValueError("a model with only linear attention is not supported")
        if missing := [name for name in self._needed_keys() if not getattr(self, name)]:
            raise ValueError(f"this kind of model needs {', '.join(missing)}")
        return self

    def _implied_type(self, layer: int) -> LayerType:
        if self.full_attention_interval and (layer + 1) % self.full_attention_interval:
            return "linear_attention"
        if not (self.window and self.use_sliding_window) or layer < self.max_window_layers:
            return "full_attention"
        if self.sliding_window_pattern and (layer + 1) % self.sliding_window_pattern == 0:
            return "full_attention"
        return "sliding_attention"

    def _needed_keys(self) -> list[str]:
        keys = ["head_dim"]
        if self.kv_lora_rank:
            keys += ["qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"]
        if "linear_attention" in self.layer_types:
            keys += [name for name in type(self).model_fields if name.startswith("linear_")]
        if {"sliding_attention", "chunked_attention"} & set(self.layer_types):
            keys += ["window"]
        if self.experts:
            keys += ["expert_size", "num_experts_per_tok"]
        return keys

    @property
    def linear_channels(self) -> int:
        """The width of a linear layer's queries, keys and values together."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * self.linear_value_head_dim

    def has_experts(self, layer: int) -> bool:
        dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers or (layer + 1) % self.moe_step
        return bool(self.experts) and not dense

    def splits_over(self, gpus: int) -> bool:
        """vLLM deals whole heads to GPUs, and copies a KV head when there are fewer of them than GPUs."""
        dealt = (self.num_attention_heads, self.linear_num_key_heads, self.linear_num_value_heads)
        kv_heads = 1 if self.kv_lora_rank else self.num_key_value_heads
        return all(heads % gpus == 0 for heads in dealt) and (kv_heads % gpus == 0 or gpus % kv_heads == 0)


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The language model's keys, which a multimodal config nests."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def read_shape(config: dict[str, Any]) -> Shape:
    text = text_config(config)
    stated = {key: value for part in (config, text) for key, value in part.items() if value is not None}
    try:
        return Shape.model_validate(family_defaults(config, text) | stated)
    except ValidationError as error:
        raise config_error(error) from error


def config_error(error: ValidationError) -> InputError:
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"])).removesuffix("_mlp")
    message = first["msg"].removeprefix("Value error, ")
    return InputError(f"the model's config cannot be sized: {f'{key}: ' if key else ''}{message}")
