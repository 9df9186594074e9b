"""What `vllm serve` chooses when a flag is left out, as read from the source of each release from OLDEST to NEWEST."""

import re
from dataclasses import dataclass

from gateway.core.errors import InputError
from loadtest.sizing.gpus import GIB, Gpu
from loadtest.sizing.launch import MEASURED_CACHE, Flags, Version

OLDEST, NEWEST = (0, 19), (0, 36)


@dataclass(frozen=True)
class VllmDefaults:
    gpu_memory_utilization: float
    max_num_batched_tokens: int
    max_num_seqs: int
    hybrid_prefix_caching: bool  # models without recurrent layers always cache prefixes


def vllm_defaults(version: Version, gpu: Gpu) -> VllmDefaults:
    if gpu.memory >= 160 * GIB and version >= (0, 28):
        tokens, seqs = 16_384, 1024
    elif gpu.memory >= 70 * GIB and "a100" not in gpu.name.lower():
        tokens, seqs = 8192, 1024
    else:
        tokens, seqs = 2048, 256
    share = 1.0 if version >= MEASURED_CACHE else 0.92 if version >= (0, 20) else 0.9
    return VllmDefaults(share, tokens, seqs, hybrid_prefix_caching=version >= (0, 28))


def batch_limits(flags: Flags, gpu: Gpu) -> tuple[int, int]:
    """The tokens and sequences of a full step."""
    defaults = vllm_defaults(flags.vllm_version, gpu)
    return flags.max_num_batched_tokens or defaults.max_num_batched_tokens, flags.max_num_seqs or defaults.max_num_seqs


def parse_version(text: str) -> Version:
    match = re.fullmatch(r"v?(\d{1,3})\.(\d{1,3})(?:\.[\w.+-]*)?", text.strip())
    if not match or (version := (int(match[1]), int(match[2]))) < OLDEST:
        raise InputError(f"{text!r} is not a version of vLLM {version_name(OLDEST)} or later, such as 0.26 or 0.35.0")
    return version


def version_name(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
