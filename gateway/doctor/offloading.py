"""Whether a cache tier in the host's memory would help a server, judged by its counters since it started."""

from gateway.doctor.findings import Examined, Finding
from gateway.fleet.offloading import ASSUMED_TOKEN_BYTES, LOAD_BYTES_PER_S, host_tier
from gateway.fleet.scrape import Scrape

AGENT_HITS = 0.95  # of prompt tokens, while coding agents' sessions fit in the cache
POOR_HITS = 0.8
LONG_PROMPT = 8192  # tokens, on average
TURNOVERS = 2  # cachefuls computed, before misses can be blamed on eviction
CAUTIONS = (
    "Leave the host ample memory, and load-test it first: on vLLM 0.26, 80 GiB of a 128 GiB host did not start, "
    "and with 48 GiB the engine died once when all its clients left together."
)
SIZING = 'The tier copies what the GPU holds, so give it twice or more the "Available KV cache memory" in vLLM\'s log.'


def check_offloading(server: Examined) -> list[Finding]:
    page = server.page
    if not page.kv_tokens or page.cache_config.get("enable_prefix_caching") != "True":
        return []
    if page.offload_gib:
        return [_judge_tier(page, page.kv_tokens)]
    return _estimate_gain(page, page.kv_tokens) if page.cache_config.get("kv_offloading_size") == "None" else []


def _judge_tier(page: Scrape, kv_tokens: float) -> Finding:
    tier = host_tier(page)
    if tier.guessed:
        return Finding("ok", "offloading", f"{page.offload_gib:g} GiB; too little traffic yet to tell how many tokens")
    found = f"{page.offload_gib:g} GiB, an estimated {tier.tokens:,} tokens"
    if tier.tokens <= kv_tokens:
        change = f"Raise --kv-offloading-size. {SIZING} {CAUTIONS}"
        return Finding("warn", "offloading", f"{found}: no more than the GPU's cache", change)
    return Finding("ok", "offloading", f"{found}; 100,000 load in {tier.reload_s * 1e5:.2f} s")


def _estimate_gain(page: Scrape, kv_tokens: float) -> list[Finding]:
    """Counters cannot tell an evicted prefix from a new one, so the gain is conditional."""
    if not page.requests or not page.prompt_tokens or page.computed_tokens < TURNOVERS * kv_tokens:
        return []
    prompt, computed = page.prompt_tokens / page.requests, page.computed_tokens / page.requests
    hits, least = 1 - computed / prompt, (1 - AGENT_HITS) * prompt
    if prompt < LONG_PROMPT or hits >= POOR_HITS:
        return []
    load_s = (computed - least) * ASSUMED_TOKEN_BYTES / LOAD_BYTES_PER_S
    found = (
        f"off; prompts average {prompt:,.0f} tokens, {hits:.0%} of them cached, and the cache has turned over "
        f"{page.computed_tokens / kv_tokens:,.0f} times. Estimate, if these are agents' sessions and the host holds "
        f"them all: a request would prefill {least:,.0f} tokens, not {computed:,.0f} ({computed / least:.0f} times "
        f"fewer), and load the rest in {load_s:.2f} s or less. Prompts that never repeat gain nothing"
    )
    change = f"Start vLLM with --kv-offloading-size GIB --kv-offloading-backend native. {SIZING} {CAUTIONS}"
    return [Finding("warn", "offloading", found, change)]
