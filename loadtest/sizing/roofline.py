"""A profile for the twin from a sized launch: its work, divided by what the GPU and its host achieve."""

from dataclasses import dataclass
from pathlib import Path

from gateway.core.errors import InputError
from loadtest.known_error import KnownError
from loadtest.sizing.estimate import MemoryEstimate, Model, dtype_bytes
from loadtest.sizing.gpus import EXAMPLE, PCIE_5, Gpu, Speeds
from loadtest.sizing.launch import Flags
from loadtest.sizing.versions import batch_limits
from loadtest.sizing.work import Work, count_work
from loadtest.twin.profile import Costs, Profile, largest_graph


@dataclass(frozen=True)
class Efficiency:
    """What a running vLLM adds to the kernels' own speed. `python -m benchmarks.estimate` finds these."""

    arithmetic: float = 0.815  # of what one large product reaches
    kernel_us: float = 4.06  # on the GPU, to start and drain one
    launch_us: float = 81.4  # on the host, to launch one kernel from compiled code
    python_launch_us: float = 204.0  # to launch one from Python, or a graph
    hybrid_launch: float = 0.88  # times both, with linear attention: between two hosts' 0.7 and 1.11
    launch_share: float = 0.47
    latency_ms: float = 2.11
    prompt_us: float = 1.05  # in the API server, for each prompt token
    output_us: float = 86.1


CALIBRATED = Efficiency()
ERROR_ALONE, ERROR_SHARDED = KnownError(ttft=0.5, tpot=0.3), KnownError(ttft=0.9, tpot=0.3)  # see docs/twin.md

# From published timings of vLLM's kernels, on seven GPUs.
OVERLAP = 2.5  # a product alone has about 5, but the kernels around it overlap with nothing
ATTENTION_SHARE = EXPERT_SHARE = 0.8  # of a large product's speed
NARROW_GAIN = 0.6  # a format with twice the arithmetic on the sheet is 2 ** 0.6 times as fast
FP8_CACHE_SHARE = 0.8  # of the bandwidth at which a 16-bit cache is read
LINK_SHARE = 0.6
REDUCE_S, PCIE_HOP_S = 5e-6, 4e-6  # the least time of an all-reduce; over PCIe, for each GPU

# Kernels in a layer, counted in vLLM 0.26. In a step that prefills, no graph holds those of the attention itself.
AROUND, ATTENTION = 8, 2
ROUTING, SHARED_EXPERT, LATENT, QUANTISING = 5, 4, 7, 4  # on top; the last narrows each product's input
LINEAR_AROUND, LINEAR_DECODE, LINEAR_PREFILL, LINEAR_MIXED = 11, 3, 9, 3

LOGIT_BYTES = 48  # moved for each logit: six passes that read and write it in FP32
SHORT_WINDOW = 2048  # most requests fill one this long


def estimate_profile(
    name: str, model: Model, gpu: Gpu, launch: MemoryEstimate, efficiency: Efficiency = CALIBRATED
) -> Profile:
    """One replica, started as `launch`, which is `estimate(model, gpu, flags)`."""
    flags, layout = launch.flags, launch.layout
    if gpu.speeds is None:
        raise InputError(f"a profile needs the GPU's speeds too: name it, or describe it as in --gpu {EXAMPLE}")
    if flags.gpus > flags.tensor_parallel_size:
        raise InputError(
            "a profile is of one engine, with no pipeline or data parallelism; "
            "size one rank, and simulate several as replicas, as in --sim FILE:4"
        )
    if not launch.fits:
        raise InputError("the model does not fit as given, so it has no profile")
    work = count_work(model, gpu, launch)
    budget, seqs = batch_limits(flags, gpu)
    kv_tokens, state_tokens, token_bytes = _cache(launch)
    weights = model.precision.name if model.precision else launch.dtype
    return Profile(
        name=name,
        description=f"Estimated for {flags.gpus} x {gpu.name}, with {weights} weights and a {launch.cache_dtype} cache",
        gpus=flags.gpus,
        estimated=ERROR_SHARDED if flags.gpus > 1 else ERROR_ALONE,
        costs=_costs(model, gpu.speeds, launch, work, efficiency),
        kv_tokens=kv_tokens,
        block_tokens=layout.block_tokens,
        state_tokens=state_tokens,
        max_model_len=flags.max_model_len,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        graph_tokens=1 if flags.enforce_eager else largest_graph(seqs),
        prefix_caching=layout.prefix_caching,
        kv_bytes_per_token=token_bytes * flags.gpus,
    )


def profile_name(source: str, gpu: Gpu, flags: Flags) -> str:
    """As in `qwen3-32b-h100-tp2`, from a config's path or a name on the hub."""
    path = Path(source).absolute()
    model = (path.parent if path.name == "config.json" else path).name.removesuffix(".json")
    parts = (model, gpu.name.removesuffix(" GPU").replace(" ", ""), f"tp{flags.gpus}" * (flags.gpus > 1))
    return "-".join(filter(None, parts)).lower()


def speed_of(profile: Profile) -> str:
    decode_s, prefill_s = profile.costs.step_s(0, 1, 1000, 0), profile.costs.step_s(4096, 0, 0, 4096**2 / 2)
    return f"A lone stream takes {decode_s * 1e3:.1f} ms a token, and prefill runs at {4096 / prefill_s:,.0f} tokens/s."


def _cache(launch: MemoryEstimate) -> tuple[int, int, int]:
    """The twin's cache has a price for each token and one for each sequence: its size, the second, and a token's bytes.

    A short window is charged whole to each sequence, and a long one as if it were full attention.
    """
    layout, fixed, growing = launch.layout, 0.0, 0.0  # in blocks, for a sequence and for a token
    unbounded = any(not group.window and not group.states for group in layout.groups)
    for group in layout.groups:
        if group.states:
            fixed += group.count * group.states
        elif unbounded and 0 < group.window <= SHORT_WINDOW < launch.flags.max_model_len:
            fixed += group.count * (group.window / group.tokens + 1)
        else:
            growing += group.count / group.tokens
    return round(launch.blocks / growing), round(fixed / growing), round(growing * layout.block_bytes)


def _costs(model: Model, speeds: Speeds, launch: MemoryEstimate, work: Work, efficiency: Efficiency) -> Costs:
    shape, flags = model.shape, launch.flags
    read = speeds.bandwidth * 1e9 * speeds.read_share
    peak = speeds.tflops * 1e12 * speeds.matmul_share / (8 if launch.dtype == "float32" else 1)  # no tensor cores
    matmul, attention = peak * efficiency.arithmetic, peak * ATTENTION_SHARE
    narrow = {"fp8": speeds.fp8, "nvfp4": speeds.fp4}.get(model.precision.name if model.precision else "", 0)
    narrow_matmul = matmul * max(1, narrow / speeds.tflops) ** NARROW_GAIN  # other formats are unpacked to 16 bits
    token_s = work.plain.flops / matmul + work.quantised.flops / narrow_matmul + work.activation_bytes / read
    token_s += work.experts.flops / (matmul * EXPERT_SHARE)

    cache_read = read * (FP8_CACHE_SHARE if dtype_bytes(launch.cache_dtype) == 1 else 1)
    (context_s, pair_s), (window_context_s, window_pair_s) = (
        (max(each.bytes / cache_read, each.decode_flops / attention), each.prefill_flops / attention)
        for each in (work.attention, work.windowed)
    )
    sequence_s = work.head.flops / matmul + (2 * work.state_bytes + shape.vocab_size * LOGIT_BYTES) / read

    reduces = 2 * work.layers if flags.tensor_parallel_size > 1 else 0
    least_reduce_s, reduce_byte_s = _all_reduce(speeds, flags.tensor_parallel_size)
    attending, linear = work.full_layers + work.window_layers, work.linear_layers
    compiled = attending * AROUND + linear * LINEAR_AROUND + work.layers * QUANTISING * bool(narrow)
    shared = bool(shape.n_shared_experts or shape.shared_expert_intermediate_size)
    compiled += work.expert_layers * (ROUTING + SHARED_EXPERT * shared) + attending * LATENT * bool(shape.kv_lora_rank)
    in_decode, in_prefill = (attending * ATTENTION + linear * own for own in (LINEAR_DECODE, LINEAR_PREFILL))
    step_s = (work.plain.bytes + work.quantised.bytes + work.head.bytes) / read
    step_s += (compiled + in_decode) * efficiency.kernel_us * 1e-6 + reduces * least_reduce_s
    host = 1e-3 * (efficiency.hybrid_launch if linear else 1)
    compiled_ms, python_ms = (compiled + reduces) * efficiency.launch_us * host, efficiency.python_launch_us * host
    if flags.enforce_eager:  # the host then launches each kernel of each step
        step_s = max(step_s, (compiled_ms + in_decode * python_ms) * 1e-3)

    costs = {
        "weights_ms": step_s * 1e3,
        "token_us": token_s * 1e6,
        "overlap": OVERLAP,
        "sequence_us": sequence_s * 1e6,
        "context_ns": context_s * 1e9,
        "attention_ns": pair_s * 1e9,
        "launch_ms": compiled_ms + in_prefill * python_ms,
        "graph_launch_ms": (work.layers + in_prefill) * python_ms,
        "mixed_launch_ms": linear * LINEAR_MIXED * python_ms,
        "launch_share": efficiency.launch_share,
        "latency_ms": efficiency.latency_ms,
        "detokenize_us": efficiency.prompt_us,
        "output_us": efficiency.output_us,
        "experts_ms": work.experts.bytes / read * 1e3,
        "expert_share": shape.num_experts_per_tok / shape.experts if work.experts.bytes else 0,
        "reduce_us": reduces * work.reduced_bytes * reduce_byte_s * 1e6,
        "window_tokens": work.window,
        "window_context_ns": window_context_s * 1e9,
        "window_attention_ns": window_pair_s * 1e9,
    }
    return Costs(**{cost: float(f"{value:.5g}") for cost, value in costs.items()})


def _all_reduce(speeds: Speeds, gpus: int) -> tuple[float, float]:
    """Its least time, and the time for each byte, of which every GPU sends 2 (n - 1) / n."""
    link, least = speeds.link * 1e9 * LINK_SHARE, REDUCE_S
    if speeds.fabric == "mesh":
        link *= min(7, max(1, gpus - 1)) / 7
    elif speeds.link <= PCIE_5:  # more than a pair contend for the host's bridges
        link, least = link * (2 / gpus) ** 0.5, PCIE_HOP_S * gpus
    return least, 2 * (gpus - 1) / gpus / link
