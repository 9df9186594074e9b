"""What vLLM sets aside on a GPU besides weights and cache: its profiling step's peak, its graphs, CUDA's own memory.

The constants of the first group were read from the start-ups of Qwen2.5-7B and Gemma 2 (vLLM 0.19, H100), and the terms
from vLLM's source and published logs. docs/sizing.md has the error on other models.
"""

from loadtest.sizing.cache import index_key_bytes, packs_latents
from loadtest.sizing.gpus import GIB, Gpu
from loadtest.sizing.launch import MEASURED_CACHE, Flags
from loadtest.sizing.shape import Shape
from loadtest.sizing.versions import batch_limits, vllm_defaults
from loadtest.sizing.weights import last_stage

BYTES_PER_LOGIT = 14
SAMPLER_BASE = 0.18 * GIB
CUDA_ALONE = 0.25 * GIB
CUDA_WITH_PEERS = 2.1 * GIB  # NCCL and all-reduce buffers
GRAPH_BYTES = 0.22 * (1 << 20)  # for each layer of each graph

MARGIN = GIB  # the least that a measured cache leaves free
INDEX_SCORES = GIB // 2
SECOND_RUNNER = (0, 29)  # from here on it runs every model, and reserves room for its graphs


def budget_bytes(gpu: Gpu, flags: Flags) -> float:
    share = flags.gpu_memory_utilization or vllm_defaults(flags.vllm_version, gpu).gpu_memory_utilization
    if flags.vllm_version < MEASURED_CACHE:
        return gpu.memory * share
    context = (0.5 if gpu.memory > 32 * GIB else 0.3) * GIB  # CUDA takes it before vLLM looks
    return max(0, min(gpu.memory * share, gpu.memory - context - MARGIN))


def overhead_bytes(shape: Shape, gpu: Gpu, flags: Flags, value_bytes: int, cache_bytes: int) -> float:
    tokens, seqs = batch_limits(flags, gpu)
    version, logits = flags.vllm_version, min(tokens, seqs) * shape.vocab_size
    # The second model runner took the plain dense models first. It samples greedily when it profiles.
    second_runner = version >= SECOND_RUNNER or (version >= (0, 25) and not shape.experts and not shape.recurrent)
    sampling = 4 * logits if second_runner and version < MEASURED_CACHE else SAMPLER_BASE + logits * BYTES_PER_LOGIT
    forward = (tokens * _layer_width(shape, flags) + _latent_workspace(shape, flags)) * value_bytes
    if shape.experts and flags.data_parallel_size > 1:  # every rank's tokens are gathered for the experts, and returned
        forward += 2 * flags.data_parallel_size * tokens * shape.hidden_size * value_bytes
    forward += INDEX_SCORES if shape.indexed_layers else 0
    peak = max(sampling, forward, _first_input(shape, flags, tokens) * value_bytes)

    workspace = max(
        tokens * _expert_workspace(shape, flags) * value_bytes, _sparse_workspace(shape, gpu, flags, cache_bytes)
    )
    reserves = version >= SECOND_RUNNER or (version >= (0, 20) and not second_runner)
    graphs = _graphs(tokens, seqs) * len(last_stage(shape, flags)) * GRAPH_BYTES
    has_peers = flags.tensor_parallel_size > 1 or (shape.experts and flags.data_parallel_size > 1)
    cuda = CUDA_WITH_PEERS if has_peers else CUDA_ALONE
    return peak + workspace + (graphs if reserves and not flags.enforce_eager else 0) + cuda


def _graphs(tokens: int, seqs: int) -> int:
    """One for each size of a mixed step, and one for each size of a step that only decodes."""
    sizes = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)) if size <= min(2 * seqs, tokens)]
    return len(sizes) + sum(size <= seqs for size in sizes)


def _first_input(shape: Shape, flags: Flags, tokens: int) -> float:
    """Values alive on the way to the first layer: in the vision tower, or else in compiling the embedding.

    Compiling happens inside the step that vLLM profiles, and logs show its peak to be the size of the table.
    """
    if (tower := shape.vision_config) and not flags.language_model_only:
        width = 4 * tower.hidden_size + 2 * tower.intermediate_size / flags.tensor_parallel_size
        return shape.family.image_patches * width
    if flags.enforce_eager or flags.restart:
        return 0
    return (shape.vocab_size / flags.tensor_parallel_size + 2 * tokens) * shape.hidden_size


def _layer_width(shape: Shape, flags: Flags) -> float:
    """Values alive for each token inside a dense MLP."""
    dense = (size for size, kind in zip(shape.mlp_sizes, shape.mlp_layer_types, strict=True) if kind == "dense")
    return 4 * shape.hidden_size + 3 * max(dense, default=0) / flags.tensor_parallel_size


def _latent_workspace(shape: Shape, flags: Flags) -> float:
    """Prefill expands up to 64K cached latents into whole keys and values."""
    heads = shape.num_attention_heads / flags.tensor_parallel_size
    return 65_536 * heads * (shape.qk_nope_head_dim + shape.v_head_dim) if shape.kv_lora_rank else 0


def _expert_workspace(shape: Shape, flags: Flags) -> float:
    """Two buffers with a row for each token and chosen expert, kept between steps."""
    width = shape.expert_size / (1 if flags.enable_expert_parallel else flags.tensor_parallel_size)
    hidden, chosen = shape.expert_latent_size or shape.hidden_size, shape.num_experts_per_tok if shape.experts else 0
    return chosen * (max((shape.mlp_matrices - 1) * width, hidden) + max(width, hidden))


def _sparse_workspace(shape: Shape, gpu: Gpu, flags: Flags, cache_bytes: int) -> float:
    """Bytes in which a prefill gathers the index keys of 40 longest requests, or unpacks the latents of five."""
    if not (shape.indexed_layers and shape.q_lora_rank):
        return 0
    keys = 40 * index_key_bytes(shape) / (4 if shape.compress_ratios else 1)
    latents = 5 * 2 * (shape.kv_lora_rank + shape.qk_rope_head_dim) * packs_latents(shape, gpu, cache_bytes)
    return flags.max_model_len * max(keys, latents)
