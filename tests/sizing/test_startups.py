"""Against what real vLLM logged. The configs are their publishers', so these tests need them beside the checkout."""

from pathlib import Path

import pytest

MODELS = Path(__file__).parents[3] / "shared" / "models"
pytestmark = pytest.mark.skipif(not MODELS.is_dir(), reason="no ../shared/models")
AT_8K = "--gpu h100 --vllm-version 0.19 --gpu-memory-utilization 0.95 --max-model-len 8192"


@pytest.mark.parametrize(
    ("model", "flags", "tokens", "concurrency"),
    [
        ("llama-3.1-8b", "--gpu h100", 462_944, 3.53),
        ("llama-3.1-8b", AT_8K, 476_016, 58.11),
        ("llama-3.1-8b", f"{AT_8K} --kv-cache-dtype fp8", 952_032, 116.21),
        ("llama-3.1-70b", f"{AT_8K} -q fp8 -tp 2", 244_304, 29.82),
        ("qwen3.5-27b", "--gpu h100 --max-model-len 32K --max-num-seqs 128 --language-model-only", 282_532, 8.62),
        ("deepseek-v3", "--gpu b300 -dp 8 -ep --vllm-version 0.28", 2_032_480, 12.41),
    ],
)
def test_within_five_percent_of_the_log(size, model, flags, tokens, concurrency):
    answer = size(MODELS / f"{model}.json", flags)
    assert answer["kv_cache_tokens"] == pytest.approx(tokens, rel=0.05)
    assert answer["max_concurrency"] == pytest.approx(concurrency, rel=0.05)


def test_llama_70b_fits_one_h200_in_fp8_and_no_h100_in_bf16(size):
    config = MODELS / "llama-3.1-70b.json"
    assert size(config, "--gpu h200 -q fp8 --kv-cache-dtype fp8 --max-model-len 128K")["fits"]
    assert not size(config, "--gpu h100 --max-model-len 1K")["fits"]
