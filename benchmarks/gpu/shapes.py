"""Model folders without weights, which vLLM fills with random ones."""

import json
from pathlib import Path
from typing import Any

import httpx

TOKENIZER = "https://huggingface.co/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main"
COMMON = {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 131072, "torch_dtype": "bfloat16"}


def _layers(count: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return COMMON | {
        "num_hidden_layers": count,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 500000.0}
QWEN_3 = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "rope_theta": 1e6, "head_dim": 128}
QWEN_3_5 = {
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "attn_output_gate": True,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
SHAPES: dict[str, dict[str, Any]] = {
    "1b": LLAMA | _layers(16, 2048, 8192, 32, 8, 128256),
    "8b": LLAMA | _layers(32, 4096, 14336, 32, 8, 128256),
    "14b": QWEN_3 | _layers(40, 5120, 17408, 40, 8, 151936) | {"tie_word_embeddings": False},
    "27b": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": QWEN_3_5 | _layers(64, 5120, 17408, 24, 4, 248320),
        "vision_config": {"out_hidden_size": 5120, "deepstack_visual_indexes": []},
    },
}


def write_shape(models: Path, shape: str) -> Path:
    """With SmolLM2's tokenizer, padded to the shape's vocabulary. A folder that is there is kept."""
    folder, config = models / shape, SHAPES[shape]
    if folder.exists():
        return folder
    tokenizer, settings = (
        httpx.get(f"{TOKENIZER}/{name}.json", follow_redirects=True).raise_for_status().json()
        for name in ("tokenizer", "tokenizer_config")
    )
    vocabulary, size = tokenizer["model"]["vocab"], config.get("text_config", config)["vocab_size"]
    vocabulary |= {f"Ġw{number}": number for number in range(len(vocabulary), size)}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": 131072, "vocab_size": size}
    folder.mkdir(parents=True)
    for name, data in (("config", config), ("tokenizer", tokenizer), ("tokenizer_config", settings)):
        (folder / f"{name}.json").write_text(json.dumps(data))
    return folder
