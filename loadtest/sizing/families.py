"""The architectures whose memory is understood. Any other is refused: a familiar key can hide another layout."""

import re
from typing import Any

from gateway.core.errors import InputError

_GEMMA = {"tie_word_embeddings": True, "head_dim": 256}
_QWEN_HYBRID = {"attn_output_gate": True, "full_attention_interval": 4}
_OPT_IN_WINDOW = {"use_sliding_window": False}

# What each family's code assumes where its config.json is silent.
LANGUAGE_MODELS: dict[str, dict[str, Any]] = {
    "deepseek_v2": {},
    "deepseek_v3": {},
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window_pattern": 2},
    "gemma3": {
        **_GEMMA,
        "sliding_window_pattern": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
    },
    "glm4": {},
    "glm4_moe": {},
    "gpt_oss": {"sliding_window_pattern": 2},
    "granite": {},
    "kimi_k2": {},
    "llama": {},
    "llama4": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "minimax_m2": {},
    "ministral": {},
    "ministral3": {},
    "mistral": {},
    "mixtral": {},
    "olmo2": {},
    "phi": {"mlp_matrices": 2},
    "phi3": {},
    "qwen2": _OPT_IN_WINDOW,
    "qwen2_moe": _OPT_IN_WINDOW,
    "qwen2_5_vl": _OPT_IN_WINDOW,
    "qwen3": _OPT_IN_WINDOW,
    "qwen3_moe": _OPT_IN_WINDOW,
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
    "qwen3_next": _QWEN_HYBRID,
    "qwen3_5": _QWEN_HYBRID,
    "qwen3_5_moe": _QWEN_HYBRID,
}
# A vision tower before one of the above, which is described in `text_config`.
WRAPPERS = ("kimi_k25", "kimi_vl", "llava", "llava_next", "mistral3")


def family_defaults(config: dict[str, Any], text_config: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the language model's family. Every name that the config gives itself must be known."""
    names = [*_names(config), *_names(text_config)]
    defaults = {_plain(name): values for name, values in LANGUAGE_MODELS.items()}
    known = {*defaults, *map(_plain, WRAPPERS)}
    if not names:
        raise InputError("this is not a model's config.json: it has neither `architectures` nor `model_type`")
    unknown = [name for name in names if _plain(name) not in known]
    if unknown or _plain(names[-1]) not in defaults:
        raise InputError(
            f"the architecture {(unknown or names)[0]!r} is not supported, and weir does not guess. Start the model "
            f"and read its KV size with `weir doctor`. Supported: {', '.join(LANGUAGE_MODELS)}"
        )
    return defaults[_plain(names[-1])]


def _names(config: dict[str, Any]) -> list[str]:
    classes = config.get("architectures") or []
    names = [*(classes if isinstance(classes, list) else [classes]), config.get("model_type")]
    return [str(name) for name in names if name]


def _plain(name: str) -> str:
    """One spelling for `Qwen3_5MoeForCausalLM` and `qwen3_5_moe_text`."""
    return re.sub(r"(ForCausalLM|ForConditionalGeneration|_text)$|_", "", name).lower()
