"""The answer of `weir size`: figures, warnings and the command, as JSON fields and as text."""

from dataclasses import replace
from math import inf
from typing import Any

from loadtest.sizing.estimate import TP_SIZES, MemoryEstimate, Model, estimate, smallest_fit
from loadtest.sizing.gpus import GIB, GPUS, Gpu
from loadtest.sizing.launch import Flags
from loadtest.sizing.precision import QUANTISED_WHILE_LOADING
from loadtest.sizing.versions import NEWEST, version_name
from loadtest.sizing.weights import count_parameters

# Overheads differ by about this much between vLLM versions.
THIN_MARGIN = 2 * GIB


def answer(name: str, model: Model, gpu: Gpu, flags: Flags) -> dict[str, Any]:
    found, smallest = estimate(model, gpu, flags), smallest_fit(model, gpu, flags)
    launch = found if found.fits else smallest
    total, active = count_parameters(model.shape, flags)
    return {
        "format_version": 1,
        "fits": found.fits,
        "kv_cache_tokens": found.kv_cache_tokens,
        "max_concurrency": min(round(found.max_concurrency, 2), inf if found.fits else 0.99),
        "max_model_len": flags.max_model_len,
        "longest_context": found.longest_context,
        "min_tensor_parallel_size": smallest.flags.tensor_parallel_size if smallest else None,
        "vllm_version": version_name(flags.vllm_version),
        "gpu": gpu.name,
        "gpus": flags.gpus,
        "budget_gib": round(found.budget / GIB, 2),
        "weights_gib": round(found.weights / GIB, 2),
        "overhead_gib": round(found.overhead / GIB, 2),
        "kv_cache_gib": round(found.cache / GIB, 2),
        "kv_bytes_per_token": found.layout.bytes_per_token,
        "weights_dtype": model.precision.name if model.precision else found.dtype,
        "kv_cache_dtype": found.cache_dtype,
        "parameters": total,
        "active_parameters": active,
        "command": launch.flags.command(name) if launch else None,
        "warnings": _warnings(model, gpu, flags, found if found.holds_a_request else launch or found),
    }


def _warnings(model: Model, gpu: Gpu, asked: Flags, found: MemoryEstimate) -> list[str]:
    flags, shape, warnings = found.flags, model.shape, []

    def tokens_with(**changes: Any) -> str:
        tokens = estimate(model, gpu, replace(flags, **changes)).kv_cache_tokens
        return f"{tokens:,} KV tokens at TP {flags.tensor_parallel_size}"

    if model.precision and model.precision.name == "fp8" and not found.cache_dtype.startswith("fp8"):
        warnings.append(
            f"The weights are FP8 but the KV cache is {found.cache_dtype}. "
            "--kv-cache-dtype fp8 halves what a token takes; check quality on your own tasks."
        )
    if 0 < shape.max_position_embeddings < flags.max_model_len:
        warnings.append(
            f"The model's own limit is {shape.max_position_embeddings:,} tokens. "
            "vLLM refuses a longer --max-model-len unless RoPE scaling is configured."
        )
    if gpu.name not in GPUS and gpu.memory % GIB == 0:
        warnings.append(
            "CUDA sees less than the figure on the box: 22 to 23.6 GiB of a 24 GB card. "
            "Name the GPU, or give the total that vLLM logs."
        )
    if flags.vllm_version > NEWEST:
        warnings.append(f"Sized as vLLM {version_name(NEWEST)}, the newest whose defaults are known.")
    if not shape.family.since <= flags.vllm_version <= shape.family.until:
        early = flags.vllm_version < shape.family.since
        served = f"from {version_name(shape.family.since)}" if early else f"up to {version_name(shape.family.until)}"
        warnings.append(f"vLLM {version_name(flags.vllm_version)} cannot serve this model; releases {served} can.")
    if found.holds_a_request and not found.fits:
        warnings.append(f"vLLM needs a cache block for each sequence: --max-num-seqs may be {found.blocks:,} at most.")
    elif flags.max_num_seqs != asked.max_num_seqs:
        warnings.append(
            f"vLLM needs a cache block for each sequence, and there are {found.blocks:,}. "
            f"Its default would not start, so this is for --max-num-seqs {flags.max_num_seqs}."
        )
    first, later = (
        estimate(model, gpu, replace(asked, restart=again)).kv_cache_tokens for again in (asked.restart, True)
    )
    if later > 1.05 * first:
        warnings.append(
            f"A first start loses memory to compiling. A restart has {later:,} KV tokens "
            f"at TP {asked.tensor_parallel_size}."
        )
    if flags.enable_prefix_caching is None and not found.layout.prefix_caching:
        warnings.append(
            "Counted without prefix caching. With it (the default since vLLM 0.28) a request keeps more "
            f"recurrent states, which leaves {tokens_with(enable_prefix_caching=True)}."
        )
    if shape.vision_config and not flags.language_model_only:
        uncounted = "" if shape.family.image_patches else "The vision tower's activations are not counted. "
        warnings.append(
            f"{uncounted}For text alone, --language-model-only gives {tokens_with(language_model_only=True)}."
        )
    if model.precision and flags.quantization not in (None, *QUANTISED_WHILE_LOADING):
        warnings.append(f"vLLM needs a checkpoint that is already quantised to {model.precision.name}.")
    spare = found.cache - found.layout.blocks_for(flags.max_model_len) * found.layout.block_bytes
    if found.fits and spare < THIN_MARGIN and not flags.kv_cache_memory_bytes:
        warnings.append(f"It fits with {spare / GIB:.1f} GiB to spare, which is within the estimate's error.")
    return warnings


def as_text(result: dict[str, Any]) -> str:
    parameters = f"{result['parameters'] / 1e9:,.1f}B"
    if result["active_parameters"] < 0.9 * result["parameters"]:
        parameters += f", {result['active_parameters'] / 1e9:,.1f}B active"
    rows = {
        "Parameters": parameters,
        "Usable per GPU": f"{result['budget_gib']:.2f} GiB",
        "  weights": f"{result['weights_gib']:.2f} GiB ({result['weights_dtype']})",
        "  overhead": f"{result['overhead_gib']:.2f} GiB",
        "  KV cache": f"{result['kv_cache_gib']:.2f} GiB ({result['kv_cache_dtype']})",
        "KV tokens": f"{result['kv_cache_tokens']:,}",
        "Max concurrency": f"{result['max_concurrency']:.2f} requests of {result['max_model_len']:,} tokens",
        "Smallest TP": result["min_tensor_parallel_size"] or f"none up to {TP_SIZES[-1]}",
    }
    sections = [
        _verdict(result),
        "\n".join(f"{label:<17}{value}" for label, value in rows.items()),
        "\n".join(f"Warning: {warning}" for warning in result["warnings"]),
        result["command"],
    ]
    return "\n\n".join(filter(None, sections))


def _verdict(result: dict[str, Any]) -> str:
    hardware = f"{result['gpus']} x {result['gpu'].upper().replace('GIB', 'GiB')}"
    if result["fits"]:
        return f"Fits on {hardware}, with {result['kv_cache_tokens']:,} KV tokens (estimated)."
    ways = []
    if result["min_tensor_parallel_size"]:
        ways.append(f"--tensor-parallel-size {result['min_tensor_parallel_size']}")
    if 0 < result["longest_context"] < result["max_model_len"]:
        ways.append(f"--max-model-len {result['longest_context']} or less")
    advice = f"It would with {', or with '.join(ways)}." if ways else "Try quantised weights or a larger GPU."
    return f"Does not fit on {hardware}. {advice}"
