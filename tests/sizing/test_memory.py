import pytest

from tests.sizing.configs import ATTENTION, DENSE, EMBEDDING, EXPERTS, HYBRID, LATENT, MLP, WINDOWED, targeted, variant

GIB = 1 << 30
ONE_GIB_CACHE = "--gpu h100 --kv-cache-memory-bytes 1G"


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (DENSE, "", 16 * 2 * 4 * 128 * 2),
        (DENSE, "--kv-cache-dtype fp8", 16 * 2 * 4 * 128),
        (DENSE, "-tp 2", 16 * 2 * 2 * 128 * 2),
        (DENSE, "-tp 8", 16 * 2 * 1 * 128 * 2),  # a KV head is copied, not halved
        (DENSE, "-pp 2", 8 * 2 * 4 * 128 * 2),
        (DENSE | {"head_dim": 256}, "", 16 * 2 * 4 * 256 * 2),
        (DENSE | {"num_key_value_heads": None}, "", 16 * 2 * 32 * 128 * 2),
        (variant("qwen2", sliding_window=128), "", 16 * 2 * 4 * 128 * 2),  # stated but not in use
        (WINDOWED, "", 8 * 2 * 4 * 128 * 2),
        (LATENT, "", 16 * 576 * 2),
        (LATENT, "-tp 8", 16 * 576 * 2),
        (HYBRID, "", 4 * 2 * 4 * 128 * 2),
    ],
)
def test_bytes_per_token(size, config, flags, expected):
    assert size(config, f"--gpu h100 {flags}")["kv_bytes_per_token"] == expected


def test_the_parts_add_up_to_vllms_share(size):
    answer = size(DENSE, "--gpu 40GiB --gpu-memory-utilization 0.5")
    assert answer["weights_gib"] + answer["overhead_gib"] + answer["kv_cache_gib"] == pytest.approx(20, abs=0.02)
    assert answer["kv_cache_tokens"] == pytest.approx(answer["kv_cache_gib"] * GIB / 32768, rel=0.001)


def test_a_windowed_layer_holds_its_window_and_two_steps(size):
    answer = size(WINDOWED, f"{ONE_GIB_CACHE} --max-num-batched-tokens 1024")
    blocks, full, windowed = GIB // (16 * 8 * 2048), 65536 // 16, (128 + 2048) // 16 + 1
    assert answer["kv_cache_tokens"] == blocks * 65536 // (full + windowed)


@pytest.mark.parametrize(("flag", "states"), [("", 3), ("--enable-prefix-caching", 6)])
def test_linear_states_set_the_block_size_and_take_blocks(size, flag, states):
    answer = size(HYBRID, f"{ONE_GIB_CACHE} --max-model-len 10560 {flag}")
    # A state is 2 MiB + 48 KiB, which 1,048 tokens of 2 KiB cover; the next multiple of 16 is 1,056.
    blocks = GIB // (1056 * 2048 * 4)
    assert answer["max_concurrency"] == round(blocks / (10 + states), 2)


def test_experts_count_in_full_but_few_are_active(size):
    answer = size(EXPERTS)
    expert, rest = 3 * 4096 * 1024, 16 * (ATTENTION + 4096 * 64) + 2 * EMBEDDING
    assert answer["parameters"] == rest + 16 * 64 * expert
    assert answer["active_parameters"] == rest + 16 * 4 * expert


def test_data_parallel_ranks_share_the_experts_only(size):
    saved = size(EXPERTS)["weights_gib"] - size(EXPERTS, "--gpu h100 -dp 4 -ep")["weights_gib"]
    assert saved == pytest.approx(24 * 3 / 4, abs=0.02)
    assert size(DENSE, "--gpu h100 -dp 4")["weights_gib"] == size(DENSE)["weights_gib"]


def packed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def listed(formats):
    modules = {f"model.layers.{i}.{name}": {"quant_algo": algo} for i in range(16) for name, algo in formats.items()}
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": modules}


@pytest.mark.parametrize(
    ("section", "attention_bits", "mlp_bits"),
    [
        (None, 16, 16),
        ({"quant_method": "fp8"}, 8, 8),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.125, 4.125),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, 8),
        (packed(num_bits=4, group_size=32), 4.5, 4.5),
        (packed(num_bits=8, type="float") | {"ignore": ["lm_head", "re:.*self_attn.*"]}, 16, 8),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 16, 4.25),
        ({"quant_method": "fp8", "modules_to_not_convert": ["mlp.gate"]}, 8, 8),
        (listed({"self_attn.o_proj": "FP8", "mlp": "W4A16_NVFP4"}), 8, 4.5),
        (listed({"mlp.down_proj": "MXFP8"}), 16, 8.25),
        (targeted({"Linear": 4, "re:.*self_attn.*": 8}), 8, 4),
        (targeted({"LlamaDecoderLayer": 4}), 4, 4),
        (targeted({"re:.*mlp.*": 4}), 16, 4),
    ],
)
def test_quantisation_shrinks_the_layers_it_names(size, section, attention_bits, mlp_bits):
    expected = 16 * (ATTENTION * attention_bits + MLP * mlp_bits) / 8 + 2 * 2 * EMBEDDING
    assert size(DENSE | {"quantization_config": section})["weights_gib"] == pytest.approx(expected / GIB, abs=0.03)


def test_a_vision_tower_is_counted_unless_left_out(size):
    saved = size(HYBRID)["weights_gib"] - size(HYBRID, "--gpu h100 --language-model-only")["weights_gib"]
    assert saved == pytest.approx(1, abs=0.01)
