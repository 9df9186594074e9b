"""Made-up models with round numbers, so that expected sizes can be worked out by hand."""

DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32768,
    "max_position_embeddings": 65536,
}
ATTENTION = 4096 * 128 * (2 * 32 + 2 * 4)
MLP = 3 * 4096 * 8192
EMBEDDING = 32768 * 4096


def variant(model_type, **changes):
    return DENSE | {"architectures": None, "model_type": model_type} | changes


WINDOWED = variant("gpt_oss", sliding_window=128)
EXPERTS = variant("qwen3_moe", num_experts=64, num_experts_per_tok=4, moe_intermediate_size=1024)
LATENT = variant("deepseek_v3", kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=128, v_head_dim=128)
HYBRID = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "vision_config": {"depth": 32, "hidden_size": 1024, "intermediate_size": 6144},
    "text_config": variant(
        "qwen3_5_text",
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        mamba_ssm_dtype="float32",
    ),
}


def targeted(bits):
    groups = {target: {"targets": [target], "weights": {"num_bits": width}} for target, width in bits.items()}
    return {"quant_method": "compressed-tensors", "config_groups": groups}
