import pytest

from loadtest.sizing.gpus import parse_gpu
from loadtest.sizing.versions import parse_version, vllm_defaults
from tests.sizing.configs import DENSE, HYBRID


@pytest.mark.parametrize(
    ("version", "gpu", "expected"),
    [
        ("0.19.1", "h100", (0.9, 8192, 1024)),
        ("0.26", "h100", (0.92, 8192, 1024)),
        ("0.26", "a100", (0.92, 2048, 256)),
        ("0.26", "l40s", (0.92, 2048, 256)),
        ("0.27", "b200", (0.92, 8192, 1024)),
        ("v0.28.0rc1", "b200", (0.92, 16_384, 1024)),
        ("0.33", "h200", (0.92, 8192, 1024)),
        ("0.35", "h100", (1.0, 8192, 1024)),
    ],
)
def test_defaults_follow_the_version_and_the_gpu(version, gpu, expected):
    found = vllm_defaults(parse_version(version), parse_gpu(gpu))
    assert (found.gpu_memory_utilization, found.max_num_batched_tokens, found.max_num_seqs) == expected


def test_0_35_takes_all_that_is_free_and_its_command_names_no_share(size):
    old, new = size(DENSE), size(DENSE, "--gpu h100 --vllm-version 0.35")
    assert old["budget_gib"] == pytest.approx(0.92 * 79.19, abs=0.01)
    assert new["budget_gib"] == pytest.approx(79.19 - 0.5 - 1, abs=0.01)  # less CUDA's context and vLLM's margin
    assert "--gpu-memory-utilization 0.92" in old["command"]
    assert new["command"] == "vllm serve MODEL --max-model-len 65536"
    assert size(DENSE, "--gpu h100 --vllm-version 0.35 --gpu-memory-utilization 0.5")["budget_gib"] == 39.59


def test_hybrids_cache_prefixes_by_default_from_0_28(size):
    def tokens(flags):
        return size(HYBRID, f"--gpu h100 --kv-cache-memory-bytes 1G {flags}")["kv_cache_tokens"]

    assert tokens("--vllm-version 0.28") == tokens("--enable-prefix-caching") < tokens("--vllm-version 0.27")


def test_versions_that_were_not_read_are_refused_or_said(run_size):
    for text in ("0.18", "latest", "26"):
        assert "0.19 or later" in run_size(DENSE, f"--gpu h100 --vllm-version {text}").stderr
    assert "Sized as vLLM 0.36" in run_size(DENSE, "--gpu h100 --vllm-version 1.2").stdout
