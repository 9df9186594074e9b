"""The architectures whose memory is understood. Any other is refused: a familiar key can hide another layout."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from gateway.core.errors import InputError
from loadtest.sizing import dialects
from loadtest.sizing.launch import Version

NEVER = (1000, 0)


@dataclass(frozen=True)
class Modules:
    """What a checkpoint calls each part of a layer, when it says which are quantised. None for one that never is."""

    attention: str = "self_attn.o_proj"
    latent: str = "self_attn.kv_b_proj"
    indexer: str = "self_attn.indexer.wq_b"
    linear: str = "linear_attn.out_proj"
    mlp: str = "mlp.down_proj"
    experts: str = "mlp.experts.0.down_proj"
    shared: str = "mlp.shared_experts.down_proj"
    expert_latent: str | None = None


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any] = field(default_factory=dict)  # what its code assumes where config.json is silent
    dialect: dialects.Dialect | None = None
    modules: Modules = Modules()
    image_patches: int = 0  # in the largest picture, where that is enough to set the peak of memory
    since: Version = (0, 0)  # the releases of vLLM that serve it
    until: Version = NEVER
    fp8_cache_since: Version = NEVER  # by default, on a B200 or B300


_TIED = {"tie_word_embeddings": True}
_UNGATED = {"mlp_matrices": 2}
_NO_WINDOW = {"use_sliding_window": False}
_NO_ROTATION = {"rotary": False}
_GEMMA = _TIED | {"head_dim": 256}
_MAMBA = {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 256, "mamba_n_heads": 128, "mamba_n_groups": 1}
_LFM = _TIED | {"conv_L_cache": 3}

_SPARSE_MOE = Modules(
    experts="block_sparse_moe.experts.0.w2",
    shared="block_sparse_moe.shared_experts.down_proj",
    indexer="self_attn.index_q_proj",
)
_FEED_FORWARD = Modules(
    linear="mamba.out_proj",
    mlp="feed_forward.down_proj",
    experts="feed_forward.experts.0.down_proj",
    shared="feed_forward.shared_expert.down_proj",
)
_LFM_MODULES = Modules(
    attention="self_attn.out_proj", linear="conv.out_proj", mlp="feed_forward.w2", experts="feed_forward.experts.0.w2"
)
_GRANITE_MODULES = Modules(
    linear="mamba.out_proj",
    mlp="shared_mlp.output_linear",
    experts="block_sparse_moe.output_linear",
    shared="shared_mlp.output_linear",
)
_QWEN_MODULES = Modules(shared="mlp.shared_expert.down_proj")

_QWEN = Family(_NO_WINDOW, modules=_QWEN_MODULES)
_QWEN_VISION = replace(_QWEN, image_patches=65_536)
_QWEN_HYBRID = replace(_QWEN_VISION, defaults={"attn_output_gate": True, "full_attention_interval": 4})
_SPARSE_LATENT = Family({"index_topk_freq": 1, "index_skip_topk_offset": 2}, dialects.sparse_latent)
_GEMMA4 = Family(
    _GEMMA | {"global_head_dim": 512, "sliding_window_pattern": 6, "num_kv_shared_layers": 0},
    dialects.gemma4,
    Modules(experts="experts.0.down_proj", shared="mlp.down_proj"),
)
_KIMI_LINEAR = Family(_NO_ROTATION, dialects.kimi_linear, replace(_SPARSE_MOE, linear="self_attn.o_proj"))
_MINIMAX_M3 = Family({}, dialects.minimax_m3, _SPARSE_MOE, since=(0, 24))
_NEMOTRON_NAS = Family({}, dialects.nemotron_nas)
_LIKE_LLAMA = (
    "deepseek_v2 glm glm4 glm4_moe granite hunyuan_dense_v1 hunyuan_v1_dense internlm2 "
    "internlm3 kimi_k2 llama ministral ministral3 mistral olmo2 olmoe phi3 seed_oss stablelm"
)

LANGUAGE_MODELS = dict.fromkeys(_LIKE_LLAMA.split(), Family()) | {
    "apertus": Family(_UNGATED),
    "arcee": Family(_UNGATED),
    "bamba": Family(_MAMBA, dialects.bamba, _FEED_FORWARD, until=(0, 23)),
    "cohere": Family(_TIED),
    "cohere2": Family(_TIED | {"sliding_window_pattern": 4}),
    "decilm": _NEMOTRON_NAS,
    "deepseek_v3": _SPARSE_LATENT,
    "deepseek_v32": _SPARSE_LATENT,
    "deepseek_v4": Family(
        {"expert_dtype": "fp4"},
        dialects.deepseek_v4,
        Modules(
            attention="attn.wo_b",
            latent="attn.wkv",
            indexer="attn.indexer.wq_b",
            experts="ffn.experts.0.w2",
            shared="ffn.shared_experts.w2",
        ),
        since=(0, 20),
    ),
    "ernie4_5": Family(_TIED | {"head_dim": 128}),
    "ernie4_5_moe": Family(_TIED),
    "exaone4": Family({"sliding_window_pattern": 4}, dialects.exaone4),
    "falcon_h1": Family(_MAMBA, dialects.falcon_h1, _FEED_FORWARD),
    "gemma": Family(_GEMMA),
    "gemma2": Family(_GEMMA | {"sliding_window_pattern": 2}),
    "gemma3": Family(
        {
            **_GEMMA,
            "sliding_window_pattern": 6,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "vocab_size": 262_208,
            "max_position_embeddings": 131_072,
        }
    ),
    "gemma4": _GEMMA4,
    "gemma4_unified": replace(_GEMMA4, dialect=dialects.gemma4_unified),
    "glm4_moe_lite": Family({"first_k_dense_replace": 1}),
    "glm4v": Family({}, dialects.glm4v),
    "glm4v_moe": Family({}, dialects.glm4v),
    "glm_moe_dsa": replace(_SPARSE_LATENT, fp8_cache_since=(0, 32)),
    "gpt_oss": Family({"sliding_window_pattern": 2}),
    "granitemoe": Family(modules=_GRANITE_MODULES),
    "granitemoehybrid": Family(_MAMBA | {"shared_intermediate_size": 1024}, dialects.granite_hybrid, _GRANITE_MODULES),
    "granitemoeshared": Family(modules=_GRANITE_MODULES),
    "jamba": Family(_MAMBA | _NO_ROTATION | {"mamba_d_state": 16, "chunk_size": 2048}, dialects.jamba, _FEED_FORWARD),
    "kimi_k3": replace(_KIMI_LINEAR, since=(0, 27)),
    "kimi_linear": _KIMI_LINEAR,
    "lfm2": Family(
        _LFM | {"block_auto_adjust_ff_dim": True, "block_multiple_of": 256, "block_ffn_dim_multiplier": 1},
        dialects.lfm2,
        _LFM_MODULES,
    ),
    "lfm2_moe": Family(_LFM, dialects.lfm2_moe, _LFM_MODULES),
    "llama4": Family({"sliding_window_pattern": 4, "n_shared_experts": 1}, modules=_FEED_FORWARD),
    "mimo": _QWEN,
    "mimo_v2_flash": Family({}, dialects.mimo_v2),
    "minimax_m2": Family(modules=_SPARSE_MOE),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_sparse": _MINIMAX_M3,
    "mixtral": Family(modules=_SPARSE_MOE),
    "nemotron": Family(_UNGATED),
    "nemotron_h": Family(
        _UNGATED | _NO_ROTATION | {"conv_kernel": 4, "n_groups": 8},
        dialects.nemotron_h,
        Modules(
            attention="mixer.o_proj",
            linear="mixer.out_proj",
            mlp="mixer.down_proj",
            experts="mixer.experts.0.down_proj",
            shared="mixer.shared_experts.down_proj",
            expert_latent="mixer.fc1_latent_proj",
        ),
    ),
    "nemotron_nas": _NEMOTRON_NAS,
    "olmo3": Family({"sliding_window_pattern": 4}),
    "olmo_hybrid": Family({"full_attention_interval": 4}),
    "phi": Family(_UNGATED),
    "phimoe": Family(modules=_SPARSE_MOE),
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN,
    "qwen2_5_vl": _QWEN_VISION,
    "qwen3": _QWEN,
    "qwen3_moe": _QWEN,
    "qwen3_vl": _QWEN_VISION,
    "qwen3_vl_moe": _QWEN_VISION,
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5": _QWEN_HYBRID,
    "qwen3_5_moe": _QWEN_HYBRID,
    "smollm3": Family(_TIED | _NO_WINDOW),
    "starcoder2": Family(_TIED | _UNGATED),
    "zamba2": Family(
        _MAMBA | _TIED | {"mamba_d_state": 64, "mamba_ngroups": 1, "num_mem_blocks": 1, "adapter_rank": 128},
        dialects.zamba2,
        _FEED_FORWARD,
    ),
}
# A vision tower before one of the above, which is described in `text_config`.
WRAPPERS = (
    "cohere2_vision idefics3 kimi_k25 kimi_vl lfm2_vl llava llava_next llava_onevision minimax_m3_vl mistral3 smolvlm"
)


def find_family(config: dict[str, Any], text_config: dict[str, Any]) -> Family:
    """The language model's family. Every name that the config gives itself must be known."""
    names = [*_names(config), *_names(text_config)]
    families = {_plain(name): family for name, family in LANGUAGE_MODELS.items()}
    known = {*families, *map(_plain, WRAPPERS.split())}
    if not names:
        raise InputError("this is not a model's config.json: it has neither `architectures` nor `model_type`")
    unknown = [name for name in names if _plain(name) not in known]
    if unknown or _plain(names[-1]) not in families:
        raise InputError(
            f"the architecture {(unknown or names)[0]!r} is not supported, and weir does not guess. Start the model "
            f"and read its KV size with `weir doctor`. Supported: {', '.join(sorted(LANGUAGE_MODELS))}"
        )
    named = [families[name] for name in map(_plain, names) if name in families]
    return next((family for family in named if family.dialect), named[-1])  # vLLM goes by the class, which is first


def _names(config: dict[str, Any]) -> list[str]:
    classes = config.get("architectures") or []
    names = [*(classes if isinstance(classes, list) else [classes]), config.get("model_type")]
    return [str(name) for name in names if name]


def _plain(name: str) -> str:
    """One spelling for `Qwen3_5MoeForCausalLM` and `qwen3_5_moe_text`."""
    return re.sub(r"(ForCausalLM|ForConditionalGeneration|_text)$|[_-]", "", name).lower()
