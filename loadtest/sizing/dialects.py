"""Families that list their layers in a way of their own. Each function gives the same facts under `Shape`'s names."""

from collections.abc import Callable
from math import ceil
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from gateway.core.errors import InputError

T = TypeVar("T")
Keys = dict[str, Any]
Dialect = Callable[[Keys], Keys]
Size = Annotated[int, Field(gt=0, le=1 << 32, strict=True)]
Count = Annotated[int, Field(ge=0, le=1 << 32, strict=True)]

MAX_LAYERS = 1024
_COUNT, _SIZE = TypeAdapter[int](Count), TypeAdapter[int](Size)
_DEPTH = TypeAdapter[int](Annotated[int, Field(gt=0, le=MAX_LAYERS, strict=True)])
_FACTOR = TypeAdapter[float](Annotated[float, Field(gt=0, le=1024)])
_NUMBERS, _WORDS = TypeAdapter(list[int]), TypeAdapter(list[str])
_SECTION, _SECTIONS = TypeAdapter(Keys), TypeAdapter(list[Keys])

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_MIXERS = {"attention": FULL, "mamba": LINEAR, "conv": LINEAR}


def unreadable(key: str, cause: str) -> InputError:
    return InputError(f"the model's config cannot be sized: {f'{key}: ' if key else ''}{cause}")


def _read(keys: Keys, name: str, kind: TypeAdapter[T]) -> T:
    if keys.get(name) is None:
        raise unreadable(name, "Field required")
    try:
        return kind.validate_python(keys[name])
    except ValidationError as error:
        raise unreadable(name, error.errors()[0]["msg"]) from error


def _layers(keys: Keys) -> range:
    return range(_read(keys, "num_hidden_layers", _DEPTH))


def _mixers(keys: Keys) -> list[str]:
    listed = _read(keys, "layers_block_type" if "layers_block_type" in keys else "layer_types", _WORDS)
    return [_MIXERS.get(kind, kind) for kind in listed]


def _attention_at(keys: Keys, name: str, first: int = 0) -> list[str]:
    listed = set(_read(keys, name, _NUMBERS))
    return [FULL if layer + first in listed else LINEAR for layer in _layers(keys)]


def _mamba_width(keys: Keys) -> int:
    if keys.get("mamba_d_ssm"):
        return _read(keys, "mamba_d_ssm", _SIZE)
    return int(_read(keys, "mamba_expand", _FACTOR) * _read(keys, "hidden_size", _SIZE))


def _mamba2(keys: Keys, heads: str = "mamba_n_heads", groups: str = "mamba_n_groups") -> Keys:
    """Its state is like linear attention's: groups stand for key heads, and the state's size for their width."""
    return {
        "mixer": "mamba2",
        "linear_conv_kernel_dim": _read(keys, "mamba_d_conv", _SIZE),
        "linear_num_key_heads": _read(keys, groups, _SIZE),
        "linear_key_head_dim": _read(keys, "mamba_d_state", _SIZE),
        "linear_num_value_heads": _read(keys, heads, _SIZE),
        "linear_value_head_dim": _mamba_width(keys) // _read(keys, heads, _SIZE),
    }


def bamba(keys: Keys) -> Keys:
    return _mamba2(keys) | {"layer_types": _attention_at(keys, "attn_layer_indices")}


def falcon_h1(keys: Keys) -> Keys:
    return _mamba2(keys) | {"layer_types": ["hybrid" for _ in _layers(keys)]}


def granite_hybrid(keys: Keys) -> Keys:
    """Without experts, the shared one is the whole MLP."""
    dense = {} if keys.get("num_local_experts") else {"intermediate_size_mlp": keys["shared_intermediate_size"]}
    return _mamba2(keys) | dense | {"layer_types": _mixers(keys)}


def zamba2(keys: Keys) -> Keys:
    """Attention reads the hidden state and the embedding side by side."""
    hidden, mixers = _read(keys, "hidden_size", _SIZE), _mixers(keys)
    return _mamba2(keys, "n_mamba_heads", "mamba_ngroups") | {
        "layer_types": mixers,
        "mlp_layer_types": ["dense" if kind == "hybrid" else "none" for kind in mixers],
        "head_dim": 2 * hidden // _read(keys, "num_attention_heads", _SIZE),
        "intermediate_size": keys.get("intermediate_size") or 4 * hidden,
    }


def jamba(keys: Keys) -> Keys:
    def every(name: str, then: str, otherwise: str) -> list[str]:
        period, offset = _read(keys, f"{name}_layer_period", _SIZE), _read(keys, f"{name}_layer_offset", _COUNT)
        return [then if layer % period == offset else otherwise for layer in _layers(keys)]

    routed = _read(keys, "num_experts", _COUNT) > 1
    return {
        "mixer": "mamba1",
        "layer_types": every("attn", FULL, LINEAR),
        "mlp_layer_types": every("expert", "sparse" if routed else "dense", "dense"),
        "n_routed_experts": keys["num_experts"] if routed else 0,
        "linear_conv_kernel_dim": _read(keys, "mamba_d_conv", _SIZE),
        "linear_key_head_dim": _read(keys, "mamba_d_state", _SIZE),
        "linear_num_value_heads": _mamba_width(keys),
        "linear_value_head_dim": 1,
    }


def nemotron_h(keys: Keys) -> Keys:
    """Each layer is one of Mamba, attention, an MLP and experts."""
    if isinstance(pattern := keys.get("hybrid_override_pattern"), str):
        kinds = [{"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}.get(letter, letter) for letter in pattern]
    else:
        kinds = _mixers(keys)
    feeds = {"mlp": "dense", "moe": "sparse"}
    return {
        "mixer": "mamba2",
        "num_hidden_layers": keys.get("num_hidden_layers", len(kinds)),
        "layer_types": ["none" if kind in feeds else kind for kind in kinds],
        "mlp_layer_types": [feeds.get(kind, "none") for kind in kinds],
        "head_dim": keys.get("head_dim") or keys.get("attention_head_dim", 0),
        "linear_conv_kernel_dim": _read(keys, "conv_kernel", _SIZE),
        "linear_num_key_heads": _read(keys, "n_groups", _SIZE),
        "linear_key_head_dim": _read(keys, "ssm_state_size", _SIZE),
        "linear_num_value_heads": _read(keys, "mamba_num_heads", _SIZE),
        "linear_value_head_dim": _read(keys, "mamba_head_dim", _SIZE),
        "mamba_ssm_dtype": keys.get("mamba_ssm_cache_dtype", "float32"),
    }


def lfm2_moe(keys: Keys) -> Keys:
    return {
        "mixer": "conv",
        "layer_types": _mixers(keys) if "layer_types" in keys else _attention_at(keys, "full_attn_idxs"),
        "tie_word_embeddings": keys.get("tie_embedding", keys["tie_word_embeddings"]),
        "linear_conv_kernel_dim": _read(keys, "conv_L_cache", _SIZE),
        "linear_num_value_heads": _read(keys, "hidden_size", _SIZE),
        "linear_value_head_dim": 1,
    }


def lfm2(keys: Keys) -> Keys:
    width = _read(keys, "block_ff_dim" if "block_ff_dim" in keys else "intermediate_size", _SIZE)
    if keys["block_auto_adjust_ff_dim"]:
        step = _read(keys, "block_multiple_of", _SIZE)
        width = step * ceil(int(_read(keys, "block_ffn_dim_multiplier", _FACTOR) * (2 * width // 3)) / step)
    return lfm2_moe(keys) | {"intermediate_size": width}


def kimi_linear(keys: Keys) -> Keys:
    linear = keys | _read(keys, "linear_attn_config", _SECTION)
    heads, width = _read(linear, "num_heads", _SIZE), _read(linear, "head_dim", _SIZE)
    return {
        "mixer": "delta" if linear.get("use_full_rank_gate") else "delta_with_narrow_gate",
        "layer_types": _attention_at(linear, "full_attn_layers", first=1),
        "linear_conv_kernel_dim": _read(linear, "short_conv_kernel_size", _SIZE),
        "linear_num_key_heads": heads,
        "linear_key_head_dim": width,
        "linear_num_value_heads": heads,
        "linear_value_head_dim": width,
        "mamba_ssm_dtype": "float32",
    }


def gemma4(keys: Keys) -> Keys:
    """Full layers have heads of their own, and the MLP runs beside any experts."""
    full = {"head_dim": keys["global_head_dim"]}
    if keys.get("attention_k_eq_v"):
        full["num_key_value_heads"] = keys.get("num_global_key_value_heads")
    if "per_layer_config" in keys:  # as transformers saves it again: the full layers' keys, by layer
        by_layer = _read(keys, "per_layer_config", _SECTION)
        full = next((_read(by_layer, layer, _SECTION) for layer in by_layer), {})
    found = {"heads_by_type": {FULL: {key: value for key, value in full.items() if value}}}
    width = _read(keys, "intermediate_size", _SIZE)
    if keys.get("enable_moe_block"):
        return found | {"shared_expert_intermediate_size": width}
    layers, doubled = _layers(keys), _read(keys, "num_kv_shared_layers", _COUNT) * bool(keys.get("use_double_wide_mlp"))
    return found | {"num_experts": 0, "mlp_sizes": [width * (1 + (len(layers) - i <= doubled)) for i in layers]}


def gemma4_unified(keys: Keys) -> Keys:
    """Pictures and sound are projected straight into the language model."""
    return gemma4(keys) | {"vision_config": None, "audio_config": None}


def glm4v(keys: Keys) -> Keys:
    """The tower's MLP is gated and as wide as its output; `intermediate_size` is the projector's."""
    if "vision_config" not in keys:
        return {}
    tower = _read(keys, "vision_config", _SECTION)
    return {"vision_config": tower | {"intermediate_size": 3 * _read(tower, "out_hidden_size", _SIZE) // 2}}


def sparse_latent(keys: Keys) -> Keys:
    """A layer without an indexer reuses the tokens that an earlier one chose."""
    if "index_topk" not in keys:
        return {}
    period, offset = _read(keys, "index_topk_freq", _SIZE), _read(keys, "index_skip_topk_offset", _COUNT)
    if isinstance(pattern := keys.get("index_topk_pattern"), str | list):
        indexed = [layer for layer in _layers(keys) if layer >= len(pattern) or pattern[layer] != "S"]
    else:
        indexed = [layer for layer in _layers(keys) if max(layer - offset + 1, 0) % period == 0]
    return {"indexed_layers": indexed, "layer_types": [FULL for _ in _layers(keys)]}


def deepseek_v4(keys: Keys) -> Keys:
    """Every layer keeps a window. Most also keep the past, compressed 4 times and indexed, or 128 times."""
    ratios = _read(keys, "compress_ratios", _NUMBERS)[: len(_layers(keys))]  # any more are the draft layers'
    if not {4, 128} <= set(ratios) <= {0, 1, 4, 128}:
        raise unreadable("compress_ratios", "vLLM's cache is for layers of both 4 and 128, and of no other ratio")
    return {
        "compress_ratios": ratios,
        "layer_types": [FULL if ratio > 1 else SLIDING for ratio in ratios],
        "indexed_layers": [layer for layer, ratio in enumerate(ratios) if ratio == 4],
    }


def _flagged_experts(keys: Keys) -> Keys:
    kinds = ["sparse" if flag else "dense" for flag in _read(keys, "moe_layer_freq", _NUMBERS)]
    return {"moe_layer_freq": 1, "mlp_layer_types": kinds}


def minimax_m3(keys: Keys) -> Keys:
    sparse = _read(keys, "sparse_attention_config", _SECTION)
    return _flagged_experts(keys) | {
        "intermediate_size_mlp": _read(keys, "dense_intermediate_size", _SIZE),
        "indexed_layers": [i for i, flag in enumerate(_read(sparse, "sparse_attention_freq", _NUMBERS)) if flag],
        "index_head_dim": _read(sparse, "sparse_index_dim", _SIZE),
        "index_n_heads": _read(sparse, "sparse_num_index_heads", _SIZE),
        "index_topk": _read(sparse, "sparse_topk_blocks", _SIZE) * _read(sparse, "sparse_block_size", _SIZE),
    }


def mimo_v2(keys: Keys) -> Keys:
    names = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    return _flagged_experts(keys) | {
        "layer_types": [SLIDING if flag else FULL for flag in _read(keys, "hybrid_layer_pattern", _NUMBERS)],
        "attention_chunk_size": _read(keys, "sliding_window_size", _SIZE),
        "heads_by_type": {SLIDING: {name: _read(keys, f"swa_{name}", _SIZE) for name in names}},
    }


def exaone4(keys: Keys) -> Keys:
    """The pattern is a period, or spelt out, as in LLLG."""
    pattern = keys["sliding_window_pattern"]
    return {"sliding_window_pattern": len(pattern) if isinstance(pattern, str) else pattern}


def nemotron_nas(keys: Keys) -> Keys:
    """A search has dropped some layers' attention or MLP, and narrowed the MLP of others."""
    blocks, hidden = _read(keys, "block_configs", _SECTIONS), _read(keys, "hidden_size", _SIZE)
    attention, feeds = ([_read(block, name, _SECTION) for block in blocks] for name in ("attention", "ffn"))
    groups = {_read(part, "n_heads_in_group", _SIZE) for part in attention if not part.get("no_op")}
    if len(groups) != 1:
        raise unreadable("block_configs", "layers that differ in their KV heads are not supported")

    def width(feed: Keys) -> int:
        if feed.get("no_op"):
            return 0
        if "ffn_mult" in feed:
            return 256 * ceil(int(2 * _read(feed, "ffn_mult", _FACTOR) * hidden / 3) / 256)
        return _read(feed, "intermediate_size", _SIZE)

    widths = [width(feed) for feed in feeds]
    return {
        "layer_types": ["none" if part.get("no_op") else FULL for part in attention],
        "num_key_value_heads": _read(keys, "num_attention_heads", _SIZE) // groups.pop(),
        "intermediate_size": max(widths),
        "mlp_sizes": widths,
    }
