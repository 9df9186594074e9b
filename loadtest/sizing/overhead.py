"""What vLLM sets aside on a GPU besides weights and cache: the peak of its profiling step, and CUDA's own memory.

The four constants were read from the start-ups of Qwen2.5-7B and Gemma 2 (vLLM 0.19, H100). docs/sizing.md has the
error on other models.
"""

from loadtest.sizing.gpus import GIB, Gpu
from loadtest.sizing.launch import MEASURED_CACHE, Flags
from loadtest.sizing.shape import Shape
from loadtest.sizing.versions import vllm_defaults

BYTES_PER_LOGIT = 14
SAMPLER_BASE = 0.18 * GIB
CUDA_ALONE = 0.25 * GIB
CUDA_WITH_PEERS = 2.1 * GIB  # NCCL and all-reduce buffers
CUDA_CONTEXT = 0.5 * GIB  # taken before vLLM looks, so outside its share
MARGIN = GIB  # the least that a measured cache leaves free


def budget_bytes(gpu: Gpu, flags: Flags) -> float:
    share = flags.gpu_memory_utilization or vllm_defaults(flags.vllm_version, gpu).gpu_memory_utilization
    if flags.vllm_version >= MEASURED_CACHE:
        return max(0, min(gpu.memory * share, gpu.memory - CUDA_CONTEXT - MARGIN))
    return gpu.memory * share


def overhead_bytes(shape: Shape, gpu: Gpu, flags: Flags, value_bytes: int) -> float:
    # Limits below vLLM's defaults earn nothing: the one such start-up on record saved no memory.
    defaults = vllm_defaults(flags.vllm_version, gpu)
    tokens = max(flags.max_num_batched_tokens or 0, defaults.max_num_batched_tokens)
    seqs = max(flags.max_num_seqs or 0, defaults.max_num_seqs)

    sampling = SAMPLER_BASE + seqs * shape.vocab_size * BYTES_PER_LOGIT
    forward = (tokens * _layer_width(shape, flags) + _latent_workspace(shape, flags)) * value_bytes
    experts = tokens * _expert_workspace(shape, flags) * value_bytes
    has_peers = flags.tensor_parallel_size > 1 or (shape.experts and flags.data_parallel_size > 1)
    return max(sampling, forward) + experts + (CUDA_WITH_PEERS if has_peers else CUDA_ALONE)


def _layer_width(shape: Shape, flags: Flags) -> float:
    """Values alive for each token inside a dense MLP."""
    dense = not all(shape.has_experts(layer) for layer in range(shape.num_hidden_layers))
    return 4 * shape.hidden_size + (3 * shape.mlp_size / flags.tensor_parallel_size if dense else 0)


def _latent_workspace(shape: Shape, flags: Flags) -> float:
    """Prefill expands up to 64K cached latents into whole keys and values."""
    heads = shape.num_attention_heads / flags.tensor_parallel_size
    return 65_536 * heads * (shape.qk_nope_head_dim + shape.v_head_dim) if shape.kv_lora_rank else 0


def _expert_workspace(shape: Shape, flags: Flags) -> float:
    """Two buffers with a row for each token and chosen expert, kept between steps."""
    width = shape.expert_size / (1 if flags.enable_expert_parallel else flags.tensor_parallel_size)
    return shape.num_experts_per_tok * (max(2 * width, shape.hidden_size) + max(width, shape.hidden_size))
