"""Against what real vLLM logged. Tests with publishers' own configs need them beside the checkout."""

import json
from pathlib import Path

import pytest

from benchmarks.sizing import config_of, errors_of, published

MODELS = Path(__file__).parents[3] / "shared" / "models"
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="no ../shared/models")
AT_8K = "--gpu h100 --vllm-version 0.19 --gpu-memory-utilization 0.95 --max-model-len 8192"


@needs_models
@pytest.mark.parametrize(
    ("model", "flags", "tokens", "concurrency"),
    [
        ("llama-3.1-8b", "--gpu h100", 462_944, 3.53),
        ("llama-3.1-8b", AT_8K, 476_016, 58.11),
        ("llama-3.1-8b", f"{AT_8K} --kv-cache-dtype fp8", 952_032, 116.21),
        ("llama-3.1-70b", f"{AT_8K} -q fp8 -tp 2", 244_304, 29.82),
        ("qwen3.5-27b", "--gpu h100 --max-model-len 32K --max-num-seqs 128 --language-model-only", 282_532, 8.62),
        ("deepseek-v3", "--gpu b300 -dp 8 -ep", 2_032_480, 12.41),
    ],
)
def test_within_five_percent_of_the_log(size, model, flags, tokens, concurrency):
    answer = size(MODELS / f"{model}.json", flags)
    assert answer["kv_cache_tokens"] == pytest.approx(tokens, rel=0.05)
    assert answer["max_concurrency"] == pytest.approx(concurrency, rel=0.05)


@needs_models
def test_llama_70b_fits_one_h200_in_fp8_and_no_h100_in_bf16(size):
    config = MODELS / "llama-3.1-70b.json"
    assert size(config, "--gpu h200 -q fp8 --kv-cache-dtype fp8 --max-model-len 128K")["fits"]
    assert not size(config, "--gpu h100 --max-model-len 1K")["fits"]


@pytest.mark.parametrize("log", published(), ids=lambda log: log["model"])
def test_published_logs(log):
    errors = errors_of(log)
    assert abs(errors.get("layout", 0)) < 0.002
    assert abs(errors.get("weights", 0)) < 0.05
    if "tokens" in errors:
        assert errors["tokens"] < 0 if "too_low" in log else abs(errors["tokens"]) < 0.05
    if log["model"].endswith("or not"):
        assert abs(errors_of(log, restart=True)["tokens"]) < 0.05


def test_a_first_start_that_failed_does_not_fit_though_its_restart_does(size):
    config, flags = config_of("qwen3-8b"), "--gpu rtx-4090 --vllm-version 0.32 --max-model-len 32K"
    first = size(config, flags)
    assert not first["fits"]
    assert any("A restart has" in warning for warning in first["warnings"])
    assert size(config, f"{flags} --restart")["fits"]


@pytest.mark.parametrize(
    ("model", "flags", "block"),
    [
        ("nemotron-cascade-2-30b", "--kv-cache-dtype fp8", 4176),
        ("granite-4.0-h-1b", "", 400),
        ("lfm2.5-1.2b", "", 16),
        ("kimi-k3", "-q mxfp4 -tp 8", 768),
        ("kimi-k3", "-q mxfp4 -tp 8 --kv-cache-dtype fp8", 1536),
    ],
)
def test_the_block_that_vllm_chose(size, tmp_path, model, flags, block):
    size(config_of(model), f"--gpu b300 --max-model-len 8K {flags} --profile-out {tmp_path}/profile.json")
    assert json.loads((tmp_path / "profile.json").read_text())["block_tokens"] == block


def test_deepseek_v4_as_0_26_logs_it(size):
    """github.com/vllm-project/vllm/issues/51041 gives round figures: 150K tokens in 7.7 GiB."""
    flags = "--gpu h20 -q fp8 -tp 2 --max-model-len 121344 --kv-cache-memory-bytes 8268m"
    assert size(config_of("deepseek-v4-flash"), flags)["kv_cache_tokens"] == pytest.approx(150_000, rel=0.01)
