"""The vLLM flags that decide how a GPU's memory is used."""

import shlex
from dataclasses import dataclass, fields

Version = tuple[int, int]
DEFAULT_VERSION = (0, 26)
MEASURED_CACHE = (0, 34)  # from here on the cache takes what is free after warm-up, and a share is only a cap


@dataclass(frozen=True)
class Flags:
    """Each field but the last two is the vLLM flag of the same name. None leaves the choice to vLLM."""

    max_model_len: int
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    gpu_memory_utilization: float | None = None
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
    vllm_version: Version = DEFAULT_VERSION
    restart: bool = False  # the compiled model is found on disk

    @property
    def gpus(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size * self.data_parallel_size

    def command(self, model: str) -> str:
        words = ["vllm", "serve", model]
        for field in fields(self):
            name, value = field.name.replace("_", "-"), getattr(self, field.name)
            if value in (field.default, "int4") or name in ("vllm-version", "restart"):
                continue
            if isinstance(value, bool):
                words.append(f"--{name}" if value else f"--no-{name}")
            else:
                words += [f"--{name}", str(value)]
        return shlex.join(words)
