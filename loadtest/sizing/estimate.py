"""Divides a GPU's memory as vLLM does at start-up, and finds what would fit when the model does not."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import Any

from gateway.core.errors import InputError
from loadtest.sizing.cache import PLAIN_FP8_LATENT, Layout, cache_layout
from loadtest.sizing.gpus import Gpu
from loadtest.sizing.launch import MEASURED_CACHE, Flags
from loadtest.sizing.overhead import budget_bytes, overhead_bytes
from loadtest.sizing.precision import MXFP4, Precision, read_precision
from loadtest.sizing.shape import Shape, read_shape
from loadtest.sizing.versions import batch_limits, vllm_defaults
from loadtest.sizing.weights import weight_bytes

TP_SIZES = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Model:
    shape: Shape
    precision: Precision | None


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes are per GPU. Tokens and concurrency are per data-parallel rank, as vLLM logs them."""

    flags: Flags
    dtype: str
    cache_dtype: str
    budget: float
    weights: float
    overhead: float
    cache: float
    layout: Layout

    @property
    def blocks(self) -> int:
        return int(self.cache // self.layout.block_bytes)

    @property
    def max_concurrency(self) -> float:
        return self.blocks / self.layout.logged_blocks_for(self.flags.max_model_len)

    @property
    def kv_cache_tokens(self) -> int:
        return self.blocks * self.flags.max_model_len // self.layout.logged_blocks_for(self.flags.max_model_len)

    @property
    def holds_a_request(self) -> bool:
        return self.blocks >= self.layout.blocks_for(self.flags.max_model_len)

    def lacks_states(self, sequences: int) -> bool:
        """vLLM will not capture the graphs of a hybrid without a block for each sequence of a full step."""
        checked = self.flags.vllm_version >= (0, 20) and not self.flags.enforce_eager
        return checked and any(group.recurrent for group in self.layout.groups) and sequences > self.blocks

    @property
    def fits(self) -> bool:
        return self.holds_a_request and not self.lacks_states(self.flags.max_num_seqs or 0)

    @property
    def longest_context(self) -> int:
        """The longest request that the cache holds, up to `max_model_len`."""
        return bisect_right(range(1, self.flags.max_model_len + 1), self.blocks, key=self.layout.blocks_for)


def read_model(config: dict[str, Any], quantization: str | None) -> Model:
    shape, precision = read_shape(config), read_precision(config, quantization)
    experts = shape.family.modules.experts.partition(".0.")[0]
    if precision == MXFP4 and shape.experts:  # such checkpoints quantise only the experts
        precision = replace(MXFP4, targeted=((experts, MXFP4),), covers_others=False)
    elif precision and precision.name == "fp8" and shape.expert_dtype == "fp4":
        precision = replace(precision, targeted=((experts, MXFP4),))
    return Model(shape, precision)


def estimate(model: Model, gpu: Gpu, flags: Flags) -> MemoryEstimate:
    shape = model.shape
    _check_parallelism(shape, flags)
    dtype = _dtype(shape, flags)
    if shape.compress_ratios and flags.kv_cache_dtype == "auto":  # not every version assumes the one that it needs
        flags = replace(flags, kv_cache_dtype="fp8")
    cache_dtype = flags.kv_cache_dtype
    if cache_dtype == "auto":
        assumed = gpu.name in PLAIN_FP8_LATENT and flags.vllm_version >= shape.family.fp8_cache_since
        cache_dtype = "fp8" if assumed or (model.precision and model.precision.fp8_cache) else dtype

    if flags.gpu_memory_utilization is None and flags.vllm_version < MEASURED_CACHE:
        # The default has changed between versions, so the command states it.
        flags = replace(flags, gpu_memory_utilization=vllm_defaults(flags.vllm_version, gpu).gpu_memory_utilization)
    budget = budget_bytes(gpu, flags)
    weights = weight_bytes(shape, flags, model.precision, dtype_bytes(dtype))
    overhead = overhead_bytes(shape, gpu, flags, dtype_bytes(dtype), dtype_bytes(cache_dtype))
    cache = max(0.0, budget - weights - overhead)
    if flags.kv_cache_memory_bytes:  # vLLM then ignores its share, and runs out of memory if the sum is too much
        budget = gpu.memory
        cache = flags.kv_cache_memory_bytes if weights + overhead + flags.kv_cache_memory_bytes <= budget else 0
    layout = cache_layout(shape, gpu, flags, dtype_bytes(dtype), dtype_bytes(cache_dtype))
    found = MemoryEstimate(flags, dtype, cache_dtype, budget, weights, overhead, cache, layout)
    if flags.max_num_seqs is None and found.holds_a_request and found.lacks_states(batch_limits(flags, gpu)[1]):
        return estimate(model, gpu, replace(flags, max_num_seqs=1 << (found.blocks.bit_length() - 1)))
    return found


def smallest_fit(model: Model, gpu: Gpu, flags: Flags) -> MemoryEstimate | None:
    """The same launch at the smallest tensor-parallel size that fits."""
    sizes = sorted({*TP_SIZES, flags.tensor_parallel_size})
    launches = (replace(flags, tensor_parallel_size=size) for size in sizes if model.shape.splits_over(size))
    return next((found for launch in launches if (found := estimate(model, gpu, launch)).fits), None)


def _check_parallelism(shape: Shape, flags: Flags) -> None:
    if not shape.splits_over(flags.tensor_parallel_size):
        valid = ", ".join(str(size) for size in range(1, TP_SIZES[-1] + 1) if shape.splits_over(size))
        raise InputError(
            f"--tensor-parallel-size {flags.tensor_parallel_size} does not divide this model's heads "
            f"({shape.num_attention_heads} attention, {shape.num_key_value_heads} KV); use one of {valid}"
        )
    if flags.pipeline_parallel_size > shape.num_hidden_layers:
        raise InputError(f"--pipeline-parallel-size is more than the model's {shape.num_hidden_layers} layers")


def _dtype(shape: Shape, flags: Flags) -> str:
    if flags.dtype == "auto":  # vLLM serves a float32 checkpoint in 16 bits
        return "float16" if shape.dtype == "float16" else "bfloat16"
    return {"half": "float16", "float": "float32"}.get(flags.dtype, flags.dtype)


def dtype_bytes(dtype: str) -> int:
    return 1 if dtype.startswith("fp8") else 4 if dtype == "float32" else 2
