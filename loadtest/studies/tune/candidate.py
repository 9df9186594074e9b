"""One way to deploy a model: what the search chooses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

BATCHING = ("max_num_batched_tokens", "max_num_seqs", "long_prefill_token_threshold", "kv_offloading_size")
LOSSY = ("quantization", "kv_cache_dtype")  # they change the model's answers


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """All but the policy and the replicas are vLLM's flags, where None leaves the choice to vLLM."""

    policy: str
    replicas: int
    tensor_parallel_size: int = 1
    quantization: str | None = None
    kv_cache_dtype: str | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    long_prefill_token_threshold: int | None = None
    kv_offloading_size: int | None = None  # GiB

    @property
    def gpus(self) -> int:
        return self.replicas * self.tensor_parallel_size

    def flags(self, names: tuple[str, ...]) -> dict[str, Any]:
        """Those of them that it sets."""
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def __str__(self) -> str:
        short = dict(zip(BATCHING, ("{} tokens a step", "{} seqs", "{} a prompt", "{} GiB offloaded"), strict=True))
        short |= {"quantization": "{} weights", "kv_cache_dtype": "{} cache"}
        flags = [short[name].format(value) for name, value in self.flags((*LOSSY, *BATCHING)).items()]
        return ", ".join([f"{self.replicas} x TP{self.tensor_parallel_size}", self.policy, *flags])


def as_arguments(flags: Mapping[str, object]) -> list[str]:
    """As `vllm serve` takes them."""
    words = []
    for field, value in flags.items():
        name = field.replace("_", "-")
        words += [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
    return words
