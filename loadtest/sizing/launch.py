"""The GPU and the vLLM flags that decide how its memory is used."""

import re
import shlex
from dataclasses import dataclass, fields

from gateway.core.errors import InputError

GIB = 1 << 30
# What CUDA reports as the device's total, in GiB: vLLM takes its share of this, not of the figure on the box.
GPUS = {"a100": 79.25, "a100-40gb": 39.49, "h100": 79.19, "h200": 139.8, "b200": 178.35, "b300": 267.7, "l40s": 44.4}


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: float  # bytes

    @property
    def batch_limits(self) -> tuple[int, int]:
        """vLLM's default `max_num_batched_tokens` and `max_num_seqs` on this GPU."""
        if self.memory >= 160 * GIB:
            return 16_384, 1024
        return (8192, 1024) if self.memory >= 70 * GIB and self.name != "a100" else (2048, 256)


def parse_gpu(text: str) -> Gpu:
    name = text.strip().lower()
    name = {"a100-80gb": "a100", "h100-80gb": "h100"}.get(name, name)
    if name in GPUS:
        return Gpu(name, GPUS[name] * GIB)
    # A GPU's "GB" is binary: an 80 GB H100 has 79.6 GiB.
    figure = re.fullmatch(r"(\d{1,7}(?:\.\d{1,6})?) ?(?:([gm])(?:i?b?))?", name)
    if not figure or not float(figure[1]):
        raise InputError(f"--gpu {text}: give one of {', '.join(GPUS)}, or the memory of one GPU, such as 48GiB")
    memory = float(figure[1]) * (GIB / 1024 if figure[2] == "m" else GIB)
    return Gpu(f"{memory / GIB:.4g} GiB GPU", memory)


@dataclass(frozen=True)
class Flags:
    """Each field is the vLLM flag of the same name. None leaves the choice to vLLM."""

    max_model_len: int
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    block_size: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    enable_prefix_caching: bool | None = None
    language_model_only: bool = False
    enforce_eager: bool = False
    trust_remote_code: bool = False
    revision: str | None = None

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    def command(self, model: str) -> str:
        words = ["vllm", "serve", model]
        for field in fields(self):
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            # vLLM's default share has changed between versions, so the command always states it.
            if (value == field.default and name != "gpu-memory-utilization") or value == "int4":
                continue
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no-{name}")
            else:
                words += [f"--{name}", str(value)]
        return shlex.join(words)
