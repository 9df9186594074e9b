import json
import random

import pytest

from benchmarks.sizing import config_of
from gateway.core.errors import InputError
from loadtest.sizing.answer import answer
from loadtest.sizing.estimate import estimate, read_model
from loadtest.sizing.gpus import parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.roofline import estimate_profile
from tests.sizing.configs import ATTENTION, DENSE, EMBEDDING, HYBRID, MLP, variant

GIB = 1 << 30
B300 = parse_gpu("b300")
# Layers, hidden size, MLP size, heads, KV heads and vocabulary, as in the default configs of transformers 5.25.
DIMS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def model(model_type, *dims, **keys):
    return {"model_type": model_type, **dict(zip((*DIMS, "vocab_size"), dims, strict=True)), **keys}


PERIODS = {"attn_layer_period": 8, "attn_layer_offset": 4, "expert_layer_period": 2, "expert_layer_offset": 1}
JAMBA = model("jamba", 32, 4096, 14336, 32, 8, 65536, num_experts=16, num_experts_per_tok=2, **PERIODS)
BAMBA = model("bamba", 32, 4096, 14336, 32, 8, 128000, attn_layer_indices=[9, 18, 27], mamba_d_state=128)
FALCON = model("falcon_h1", 32, 4096, 14336, 32, 8, 128000, mamba_d_ssm=1024)
ZAMBA = model("zamba2", 54, 2560, 10240, 32, 32, 32000, n_mamba_heads=8, num_mem_blocks=2)
ZAMBA["layers_block_type"] = ["hybrid" if i % 6 == 5 else "mamba" for i in range(54)]
LFM = model("lfm2", 32, 2560, 12288, 32, 8, 65536, full_attn_idxs=[2, 5, 8])
SMALL_GEMMA = variant("gemma4", sliding_window=512, num_kv_shared_layers=4, hidden_size_per_layer_input=256)
BLOCK = {"attention": {"n_heads_in_group": 8}, "ffn": {"ffn_mult": 3}}
SEARCHED = variant("nemotron-nas", block_configs=[BLOCK, {"attention": {"no_op": True}, "ffn": {"ffn_mult": 1.5}}] * 8)
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_layer_freq": [0] + [1] * 15}
WINDOW_HEADS = {"swa_num_attention_heads": 32, "swa_num_key_value_heads": 8, "swa_head_dim": 192, "swa_v_head_dim": 128}
MIMO = variant("mimo_v2_flash", head_dim=192, v_head_dim=128, sliding_window_size=128, **ROUTED, **WINDOW_HEADS)
MIMO["hybrid_layer_pattern"] = [0, 1, 1, 1] * 4
MINIMAX = variant("minimax_m3", dense_intermediate_size=8192, **ROUTED)
MINIMAX["sparse_attention_config"] = {
    "sparse_attention_freq": [0] + [1] * 15,
    "sparse_index_dim": 128,
    "sparse_num_index_heads": 4,
    "sparse_topk_blocks": 16,
    "sparse_block_size": 128,
}
GLM, V4 = config_of("glm-5.1"), config_of("deepseek-v4-flash")
LOGGED = ("gemma-4-26b", "nemotron-cascade-2-30b", "granite-4.0-h-1b", "kimi-k3")
ALL = [JAMBA, BAMBA, FALCON, ZAMBA, LFM, SMALL_GEMMA, SEARCHED, MIMO, MINIMAX, GLM, V4, *map(config_of, LOGGED)]


@pytest.mark.parametrize(
    ("config", "billions"), [(JAMBA, 51.57), (BAMBA, 9.78), (FALCON, 8.51), (ZAMBA, 2.65), (LFM, 2.99)]
)
def test_parameters_are_those_that_transformers_builds(size, config, billions):
    assert size(config, "--gpu b300 --max-model-len 4K")["parameters"] / 1e9 == pytest.approx(billions, abs=0.007)


def test_a_searched_model_lacks_what_was_dropped(size):
    assert size(SEARCHED)["parameters"] == 8 * (ATTENTION + MLP + MLP // 2) + 2 * EMBEDDING


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        (JAMBA, "", 4 * 2 * 8 * 128 * 2),
        (FALCON, "", 32 * 2 * 8 * 128 * 2),  # every layer attends, beside its Mamba
        (ZAMBA, "", 9 * 2 * 32 * 160 * 2),  # the weights are shared, the caches are not
        (SMALL_GEMMA, "", 2 * 2 * 4 * 512 * 2),
        (SMALL_GEMMA | {"num_kv_shared_layers": 5}, "", 2 * 4 * 512 * 2),
        (SMALL_GEMMA | {"per_layer_config": {"5": {"head_dim": 512, "num_key_value_heads": 1}}}, "", 2 * 2 * 512 * 2),
        (MIMO, "", 4 * 4 * (192 + 128) * 2),
        (MINIMAX, "", 16 * 2 * 4 * 128 * 2 + 15 * 128 * 2),
        (GLM, "--kv-cache-dtype fp8", 78 * (656 + 132)),
        (GLM, "--kv-cache-dtype fp8 --gpu b200", 78 * (576 + 132)),
        (GLM, "--gpu b200 --vllm-version 0.32", 78 * (576 + 132)),
        (GLM | {"index_topk_freq": 4, "index_skip_topk_offset": 3}, "", 78 * 1152 + 21 * 132),
        (GLM | {"model_type": "deepseek_v3"}, "", 78 * (1152 + 132)),  # vLLM goes by the indexer's keys
    ],
)
def test_bytes_per_token(size, config, flags, expected):
    assert size(config, f"--gpu h200 --max-model-len 4K {flags}")["kv_bytes_per_token"] == expected


@pytest.mark.parametrize(
    ("flags", "block", "taken"),
    [
        ("", 528, 16 + 10),  # a state of 2 MiB + 49.5 KiB; 29 layers in groups of 3
        ("--vllm-version 0.28", 528, 16 + 20),
        ("--enable-prefix-caching", 768, 11 * 11),  # a state for each block, which is whole chunks of 256
    ],
)
def test_what_a_request_keeps_of_mamba(size, flags, block, taken):
    found = size(BAMBA, f"--gpu h100 --max-model-len 8K --kv-cache-memory-bytes 32G {flags}")
    assert found["max_concurrency"] == round(32 * GIB // (block * 4096 * 3) / taken, 2)


def test_a_hybrid_gets_no_more_sequences_than_it_has_blocks(size):
    flags = "--gpu h100 --max-model-len 4K --kv-cache-memory-bytes 1G"  # 124 blocks
    assert "--max-num-seqs 64" in size(HYBRID, flags)["command"]
    assert "--max-num-seqs" not in size(HYBRID, f"{flags} --enforce-eager")["command"]
    too_many = size(HYBRID, f"{flags} --max-num-seqs 125")
    assert not too_many["fits"]
    assert "124 at most" in too_many["warnings"][0]


def test_deepseek_v4_has_narrow_experts_and_an_fp8_cache(size, run_size):
    flags = "--gpu b300 -q fp8 --max-model-len 8K"
    found, wide = size(V4, flags), size(V4 | {"expert_dtype": "fp8"}, flags)
    experts = 43 * 256 * 3 * 4096 * 2048
    assert wide["weights_gib"] - found["weights_gib"] == pytest.approx(experts * (8 - 4.25) / 8 / GIB, abs=0.02)
    assert "--kv-cache-dtype fp8" in found["command"]
    assert "only with --kv-cache-dtype fp8" in run_size(V4, f"{flags} --kv-cache-dtype bfloat16").stderr


@pytest.mark.parametrize(("config", "served"), [(BAMBA, "up to 0.23"), (config_of("kimi-k3"), "from 0.27")])
def test_a_version_that_lacks_the_model_draws_a_warning(run_size, config, served):
    assert f"releases {served} can" in run_size(config, "--gpu h100 --max-model-len 4K").stdout


def profile_of(config, tp=4):
    read = read_model(config, "mxfp4")
    launch = estimate(read, B300, Flags(131_072, tensor_parallel_size=tp))
    return estimate_profile("made-up", read, B300, launch), launch


@pytest.mark.parametrize("config", ALL, ids=lambda config: config["model_type"])
def test_a_profile_holds_what_the_cache_holds(config):
    profile, launch = profile_of(config, 8 if config["model_type"] == "kimi_k3" else 4)
    whole_requests = profile.kv_tokens / (131_072 + profile.sequence_overhead)
    # A window is charged without the tokens of the steps in flight, which all requests share.
    assert 0.97 * launch.blocks / launch.layout.blocks_for(131_072) < whole_requests
    assert profile.kv_tokens * profile.kv_bytes_per_token == pytest.approx(profile.gpus * launch.cache, rel=0.01)
    assert 0 < profile.costs.step_s(0, 1, 1000, 0) < profile.costs.step_s(0, 1, 100_000, 0) < 0.05


def test_sparse_attention_reads_only_index_keys_past_the_chosen_tokens():
    sparse, dense = profile_of(GLM)[0].costs, profile_of(GLM | {"index_topk": None})[0].costs
    assert sparse.window_tokens == 2048
    assert sparse.window_context_ns == pytest.approx(dense.context_ns)
    assert sparse.context_ns == pytest.approx(dense.context_ns * 132 / 1152, rel=0.001)


@pytest.mark.parametrize("config", [DENSE, *ALL], ids=lambda config: config["model_type"])
def test_a_damaged_config_is_sized_or_refused_and_never_crashes(config):
    chance, damage = random.Random(7), [None, 0, 1, -1, 1.5, "8", "", [], [0], ["x"], {}, {"a": 1}, True, 1 << 40]
    for key in config:
        for value in chance.sample(damage, 3):
            try:
                found = answer("made-up", read_model(config | {key: value}, None), B300, Flags(4096))
            except InputError:
                continue
            json.dumps(found, allow_nan=False)
