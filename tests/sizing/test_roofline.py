"""The estimate's physics, on models with round numbers. Its accuracy is in `benchmarks.estimate`."""

import json

import pytest

from gateway.core.errors import InputError
from loadtest.sizing.estimate import estimate, read_model
from loadtest.sizing.gpus import GIB, GPUS, parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.roofline import estimate_profile
from loadtest.twin.profile import load_profile
from tests.sizing.configs import ATTENTION, DENSE, EMBEDDING, EXPERTS, HYBRID, LATENT, MLP, WINDOWED, variant

# It reads a byte in a picosecond, and takes as long for a hundred operations in one large product.
ROUND = f"80GiB,bandwidth={1000 / 0.85:.6f},tflops=125"


def profile(config=DENSE, gpu=ROUND, tp=1, **flags):
    model, device = read_model(config, flags.get("quantization")), parse_gpu(gpu)
    return estimate_profile("m", model, device, estimate(model, device, Flags(8192, tp, **flags)))


def costs(*args, **flags):
    return profile(*args, **flags).costs


def test_a_step_reads_the_weights_the_head_and_the_cache():
    found, faster = costs(), costs(gpu=f"80GiB,bandwidth={2000 / 0.85:.6f},tflops=125")
    read_ms = 2 * (16 * (ATTENTION + MLP) + EMBEDDING) * 1e-9
    assert found.weights_ms - faster.weights_ms == pytest.approx(read_ms / 2, rel=1e-3)
    assert found.context_ns == pytest.approx(16 * 2 * 4 * 128 * 2 * 1e-3)
    assert 1 < found.token_us / (2 * 16 * (ATTENTION + MLP) * 1e-8) < 1.3


def test_tensor_parallelism_splits_the_work_and_pays_for_each_all_reduce():
    one, four, over_pcie = profile(gpu="h100"), profile(gpu="h100", tp=4), profile(gpu="h100,link=32", tp=4)
    assert (one.gpus, four.gpus, one.costs.reduce_us) == (1, 4, 0)
    assert four.costs.context_ns == pytest.approx(one.costs.context_ns / 4, rel=1e-3)
    assert four.costs.reduce_us == pytest.approx(32 * 8192 * 1.5 / (450e3 * 0.6), rel=1e-3)
    assert four.kv_bytes_per_token == one.kv_bytes_per_token
    fast, alone, slow = (each.costs.step_s(4096, 0, 0, 0) for each in (four, one, over_pcie))
    assert alone / 4 < fast < alone < slow


def test_a_larger_batch_reads_more_experts():
    found = costs(EXPERTS)
    all_ms = 16 * 64 * 3 * 4096 * 1024 * 2 * 1e-9
    for batch, touched in ((1, 4 / 64), (8, 1 - (60 / 64) ** 8), (64, 0.984)):
        assert found.step_s(0, batch, 0, 0) * 1e3 == pytest.approx(found.weights_ms + touched * all_ms, rel=0.03)


def test_a_window_bounds_what_attention_reads_and_what_a_sequence_holds():
    windowed, full = profile(WINDOWED), profile()

    def added(each, *load):
        return each.costs.step_s(*load) - each.costs.step_s(*load[:2], 0, 0)

    assert added(windowed, 0, 4, 400, 0) == pytest.approx(added(full, 0, 4, 400, 0))
    assert added(windowed, 0, 4, 4 * 1280, 0) == pytest.approx(0.55 * added(full, 0, 4, 4 * 1280, 0))
    assert added(windowed, 100, 0, 0, 128_000) == pytest.approx(0.55 * added(full, 100, 0, 0, 128_000), rel=1e-3)
    assert (windowed.kv_tokens, windowed.state_tokens) == (pytest.approx(2 * full.kv_tokens, rel=1e-3), 128 + 16)
    assert profile(variant("mistral", sliding_window=4096)).kv_tokens == full.kv_tokens


def test_every_gpu_reads_the_whole_latent():
    two, four = profile(LATENT, tp=2), profile(LATENT, tp=4)
    assert two.costs.context_ns == four.costs.context_ns == pytest.approx(16 * 576 * 2 * 1e-3, rel=1e-3)
    assert four.kv_bytes_per_token == 4 * 16 * 576 * 2


def test_a_hybrid_moves_its_state_for_each_sequence():
    hybrid, dense = profile(HYBRID), profile()
    assert hybrid.costs.context_ns == pytest.approx(dense.costs.context_ns / 4, rel=1e-3)
    state_us = 12 * 32 * 128 * 128 * 4 * 1e-6
    assert hybrid.costs.sequence_us - dense.costs.sequence_us == pytest.approx(2 * state_us, rel=1e-3)
    assert hybrid.state_tokens == 3 * hybrid.block_tokens
    assert not hybrid.prefix_caching and profile(HYBRID, vllm_version=(0, 35)).prefix_caching


def test_narrow_weights_read_sooner_but_multiply_sooner_only_with_such_arithmetic():
    for gpu, weights, multiplies in (("h100", "fp8", True), ("a100", "fp8", False), ("h100", "int4", False)):
        plain, narrow = costs(gpu=gpu), costs(gpu=gpu, quantization=weights)
        assert narrow.weights_ms < 0.8 * plain.weights_ms
        assert (narrow.token_us < 0.9 * plain.token_us) == multiplies
    assert 0.5 < costs(kv_cache_dtype="fp8").context_ns / costs().context_ns < 0.7


@pytest.mark.parametrize("gpu", GPUS)
def test_every_gpu_gives_a_profile_that_reads_back(gpu, tmp_path):
    (tmp_path / "p.json").write_bytes(profile(WINDOWED, gpu, tp=2).to_json())
    found = load_profile(str(tmp_path / "p.json"))
    assert (found.format_version, found.gpus, found.costs) == (2, 2, costs(WINDOWED, gpu, tp=2))


def test_a_gpu_is_described_or_amended():
    other, amended = parse_gpu("48GiB, bandwidth=960,tflops=364,fp8=728"), parse_gpu("A100,link=32")
    assert (other.memory, other.speeds.bandwidth, other.speeds.fp8, other.speeds.fp4) == (48 * GIB, 960, 728, 0)
    assert (amended.name, amended.speeds.link, amended.speeds.tflops) == ("a100", 32, 312)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("48GiB,tflops=9", "both"),
        ("h100,speed=2", "none of"),
        ("h100,tflops=nan", "TFLOPS"),
        ("l4,bandwidth=3", "GB/s"),
    ],
)
def test_a_bad_description_names_its_fault(text, words):
    with pytest.raises(InputError, match=words):
        parse_gpu(text)


def test_the_command_writes_a_labelled_profile_and_keeps_an_earlier_file(run_size, tmp_path):
    (out := tmp_path / "p.json").write_text("earlier")
    result = run_size(DENSE, f"--gpu h100 -tp 2 --max-num-seqs 64 --json --profile-out {out}")
    found = load_profile(str(out))
    assert (found.name, found.max_num_seqs) == ("model-h100-tp2", 64)
    assert found.kv_tokens == json.loads(result.stdout)["kv_cache_tokens"]
    assert found.estimated.caveat in result.stderr
    assert (tmp_path / "p.json.1").read_text() == "earlier"


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--gpu 80GiB", "speeds"), ("--gpu h100 -dp 2", "replicas"), ("--gpu 4,bandwidth=99,tflops=9", "fit")],
)
def test_what_has_no_profile_is_refused(run_size, tmp_path, flags, words):
    result = run_size(DENSE, f"{flags} --profile-out {tmp_path / 'p.json'}")
    assert result.exit_code == 2 and words in result.stderr and not (tmp_path / "p.json").exists()
