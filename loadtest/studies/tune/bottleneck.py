"""What limits a deployment, read from its run just above capacity."""

from loadtest.studies.offloading import LOST_HITS
from loadtest.studies.tune.heat import Heat
from loadtest.twin.api_server import MERGING
from loadtest.twin.fleet import ReplicaSpec

FULL = 0.03  # of the cache still free
SATURATED = 0.85  # of the API server's time
MISSES = {"ttft": "miss the TTFT limit", "tpot": "miss the TPOT limit", "e2e": "miss the E2E limit"}


def bottleneck(above: Heat, replica: ReplicaSpec, replicas: int) -> str:
    point, profile = above.point, replica.profile
    if not point:
        return ""
    miss = max(point.misses, key=lambda name: point.misses[name], default="")
    symptom = f"most requests that are not good {MISSES.get(miss) or f'are {miss}'}"
    if (point.waiting_share or 0.0) > 1 - point.attainment:
        symptom = f"agents are held for {point.waiting_share:.0%} of their time"
    writing = point.output_tokens_per_s / replicas * profile.costs.output_us * 1e-6 / replica.speed
    if point.engine.kv_headroom is not None and point.engine.kv_headroom < FULL:
        cause = f"The KV cache ({profile.kv_tokens:,} tokens a replica)"
    elif above.streams > MERGING and writing > SATURATED:
        cause = "vLLM's API server, which streams tokens on one core"
    elif above.streams >= profile.max_num_seqs and miss != "tpot":
        cause = f"--max-num-seqs {profile.max_num_seqs}"
    elif _lost_hits(above):
        cause = f"The KV cache ({profile.kv_tokens:,} tokens a replica), which loses prefixes before their next turn"
    elif _mostly_launching(above, replica, replicas):
        cause = "The host's CPU, which takes longer to launch a prompt's step than the GPU takes to run it"
    else:
        cause = f"The GPU's time, which goes mostly to {'prefill' if _mostly_prefill(above, replica) else 'decoding'}"
    return f"{cause}. Just above capacity, {symptom}."


def _lost_hits(above: Heat) -> bool:
    tally, point = above.run and above.run.tally, above.point
    return bool(tally and point and tally.reusable - (point.cache_hit_rate or 0.0) > LOST_HITS)


def _mostly_launching(above: Heat, replica: ReplicaSpec, replicas: int) -> bool:
    point, profile, costs = above.point, replica.profile, replica.profile.costs
    assert point
    uncached = (point.engine.prompt_tokens_per_s or 0.0) * (1 - (point.cache_hit_rate or 0.0))
    tokens = round(uncached / (point.offered_rps or 1.0))
    launch_s = (
        (costs.graph_launch_ms if tokens <= profile.graph_tokens else costs.launch_ms) + costs.mixed_launch_ms
    ) / 1000
    return launch_s > costs.step_s(tokens, 0, 0, 0) and launch_s * point.offered_rps / replicas > replica.speed / 2


def _mostly_prefill(above: Heat, replica: ReplicaSpec) -> bool:
    """Whether prefill's arithmetic exceeds what the streams add to the steps, which read the weights in any case."""
    point, costs = above.point, replica.profile.costs
    assert point
    prompts = point.engine.prompt_tokens_per_s or 0.0
    length = prompts / (point.offered_rps or 1.0)
    prefill_us = prompts * (1 - (point.cache_hit_rate or 0.0)) * (costs.token_us + costs.attention_ns * length / 2000)
    decode_us = point.output_tokens_per_s * (costs.token_us + costs.sequence_us + costs.context_ns * length / 1000)
    return prefill_us > decode_us
