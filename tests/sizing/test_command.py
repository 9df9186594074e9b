import json
import os
import shlex
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.sizing.configs import DENSE, HYBRID, targeted, variant

LARGE = DENSE | {"num_hidden_layers": 400}  # 103 GiB


def test_a_model_too_large_gets_the_smallest_tp_that_fits(size):
    answer = size(LARGE)
    assert (answer["fits"], answer["kv_cache_tokens"], answer["min_tensor_parallel_size"]) == (False, 0, 4)
    assert not size(LARGE, "--gpu h100 -tp 2")["fits"]
    assert size(LARGE, "--gpu h100 " + answer["command"].removeprefix("vllm serve MODEL"))["fits"]


def test_auto_length_is_the_longest_that_fits(size):
    longest = size(LARGE, "--gpu h100 -tp 2 --max-model-len auto")["max_model_len"]
    assert size(LARGE, f"--gpu h100 -tp 2 --max-model-len {longest}")["fits"]
    assert not size(LARGE, f"--gpu h100 -tp 2 --max-model-len {longest + 1}")["fits"]


@pytest.mark.parametrize(("text", "tokens"), [("32k", 32000), ("32K", 32768), ("25.6k", 25600)])
def test_lengths_read_as_vllm_reads_them(size, text, tokens):
    assert size(DENSE, f"--gpu h100 --max-model-len {text}")["max_model_len"] == tokens


def test_fp8_weights_with_a_wider_cache_draw_a_warning(size, run_size):
    assert "--kv-cache-dtype fp8" in run_size(DENSE, "--gpu h100 -q fp8").stdout
    assert size(DENSE, "--gpu h100 -q fp8 --kv-cache-dtype fp8")["warnings"] == []


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (variant("mamba"), "", "'mamba' is not supported"),
        (DENSE | {"architectures": ["RwkvForCausalLM"]}, "", "'RwkvForCausalLM' is not supported"),
        (DENSE | {"architectures": ["JambaForCausalLM"]}, "", "num_experts: Field required"),
        ({"model_type": "llava"}, "", "'llava' is not supported"),
        ({"name": "a package"}, "", "not a model's config.json"),
        (DENSE | {"layer_types": ["conv"] * 16}, "", "layer_types.0"),
        (DENSE | {"layer_types": ["linear_attention", "full_attention"] * 8}, "", "needs linear_conv_kernel_dim"),
        (DENSE | {"hidden_size": None}, "", "hidden_size"),
        (DENSE | {"num_attention_heads": 0}, "", "num_attention_heads"),
        (DENSE | {"num_hidden_layers": 10**9}, "", "num_hidden_layers"),
        (DENSE | {"quantization_config": {"quant_method": "aqlm"}}, "", "quantised with aqlm"),
        (DENSE | {"quantization_config": {"quant_method": "awq"}}, "-q fp8", "already int4"),
        (DENSE | {"quantization_config": targeted({"Linear": 8, "LlamaMLP": 4})}, "", "mixes weight formats"),
        (DENSE, "-tp 3", "use one of 1, 2, 4, 8, 16, 32"),
        (HYBRID, "-tp 32", "use one of 1, 2, 4, 8, 16"),
        (DENSE, "--gpu t1000", "give one of a10g, a100"),
        (DENSE, "--gpu-memory-utilization nan", "from 0.01 to 1"),
        (DENSE, "--max-model-len 0", "positive whole number"),
        ("models/absent.json", "", "no such file"),
    ],
)
def test_refusals_name_the_cause(run_size, config, flags, cause):
    result = run_size(config, f"--gpu h100 {flags}")
    assert result.exit_code == 2
    assert cause in result.stderr


def test_a_folder_is_read_with_its_quantisation_file_and_quoted_in_the_command(size, tmp_path):
    folder = tmp_path / "my model; v2"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(DENSE), encoding="utf-8-sig")
    (folder / "hf_quant_config.json").write_text('{"quantization":{"quant_algo":"FP8","kv_cache_quant_algo":"FP8"}}')
    answer = size(folder)
    assert (answer["weights_dtype"], answer["kv_cache_dtype"]) == ("fp8", "fp8")
    assert shlex.split(answer["command"])[:3] == ["vllm", "serve", str(folder)]


def test_a_hub_name_is_fetched(size, run_size, tmp_path, monkeypatch):
    (tmp_path / "lab/tiny/resolve/v2").mkdir(parents=True)
    (tmp_path / "lab/tiny/resolve/v2/config.json").write_text(json.dumps(DENSE))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        try:
            answer, missing = size("lab/tiny", "--gpu h100 --revision v2"), run_size("lab/absent")
        finally:
            hub.shutdown()
    assert answer["kv_cache_tokens"] == size(DENSE)["kv_cache_tokens"]
    assert answer["command"].startswith("vllm serve lab/tiny")
    assert "the hub has no config.json" in missing.stderr


@pytest.mark.parametrize(
    ("file", "env", "sent"),
    [
        (".cache/huggingface/token", {}, "Bearer stored"),
        ("hf/token", {"HF_HOME": "~/hf"}, "Bearer stored"),
        ("xdg/huggingface/token", {"XDG_CACHE_HOME": "~/xdg"}, "Bearer stored"),
        ("elsewhere", {"HF_TOKEN_PATH": "~/elsewhere"}, "Bearer stored"),
        (".cache/huggingface/token", {"HF_TOKEN": "given"}, "Bearer given"),
        (".cache/huggingface/token", {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}, None),
        ("elsewhere", {}, None),
    ],
)
def test_the_token_is_found_as_the_hubs_client_finds_it(size, tmp_path, monkeypatch, file, env, sent):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text("stored\n")
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "HF_ENDPOINT": "http://127.0.0.1:9", **env})
    seen = set()

    def get(url, headers, **options):
        seen.add(headers.get("authorization"))
        return httpx.Response(200, json=DENSE) if url.endswith("/config.json") else httpx.Response(404)

    monkeypatch.setattr(httpx, "get", get)
    size("lab/gated")
    assert seen == {sent}


def test_a_round_memory_size_draws_a_warning(size):
    assert "figure on the box" in size(DENSE, "--gpu 24GB")["warnings"][0]
    assert size(DENSE, "--gpu 23.56GiB")["warnings"] == []
