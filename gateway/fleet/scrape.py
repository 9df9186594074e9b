"""What a replica says of itself: /v1/models, and the few lines of /metrics that matter.

A vLLM page is 55 KB and is read twice a second, so one regular expression picks out those lines.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from math import isfinite
from typing import Any

import msgspec

Card = dict[str, Any]  # one entry of /v1/models

# What each series measures. Of several spellings on one page, the first listed here is used.
SERIES = {
    "vllm:num_requests_running": "running",
    "sglang:num_running_reqs": "running",
    "llamacpp:requests_processing": "running",
    "vllm:num_requests_waiting": "waiting",
    "sglang:num_queue_reqs": "waiting",
    "llamacpp:requests_deferred": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:gpu_cache_usage_perc": "kv_usage",
    "sglang:token_usage": "kv_usage",
    "llamacpp:kv_cache_usage_ratio": "kv_usage",
    "vllm:cache_config_info": "kv_tokens",
    "sglang:max_total_num_tokens": "kv_tokens",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "sglang:prompt_tokens_total": "prompt_tokens",
    "llamacpp:prompt_tokens_total": "prompt_tokens",
    "vllm:prompt_tokens_cached_total": "prompt_tokens_cached",
    "vllm:generation_tokens_total": "generation_tokens",
    "sglang:generation_tokens_total": "generation_tokens",
    "llamacpp:tokens_predicted_total": "generation_tokens",
    "vllm:prefix_cache_queries_total": "cache_queries",
    "vllm:gpu_prefix_cache_queries_total": "cache_queries",
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:gpu_prefix_cache_hits_total": "cache_hits",
    "vllm:external_prefix_cache_hits_total": "host_hits",
    "vllm:kv_offload_config_info": "kv_host_tokens",
    "vllm:kv_offload_load_bytes_total": "load_bytes",
    "vllm:kv_offload_load_time_total": "load_s",
    "vllm:kv_offload_store_bytes_total": "store_bytes",
    "vllm:request_success_total": "requests",
    "vllm:iteration_tokens_total_count": "steps",
    "sglang:realtime_tokens_total": "steps",
    "llamacpp:n_decode_total": "steps",
}
_SAMPLE = re.compile(rb"\n(%b)(\{[^\n]*\})?[ \t]+(\S+)" % "|".join(SERIES).encode())
_LABEL = re.compile(r'\b(\w+)="([^"]*)"')
_RANK = re.compile(rb'[{,] ?(?:engine|dp_rank)="(\d{1,4})"')


@dataclass(frozen=True, slots=True)
class Scrape:
    """One engine's figures, or a whole server's. What the page lacks is None."""

    running: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    kv_tokens: float | None = None
    prompt_tokens: float | None = None
    generation_tokens: float | None = None
    cache_queries: float | None = None
    cache_hits: float | None = None
    host_hits: float | None = None
    kv_host_tokens: float | None = None
    prompt_tokens_cached: float | None = None
    load_bytes: float | None = None
    load_s: float | None = None
    store_bytes: float | None = None
    requests: float | None = None
    steps: float | None = None
    cache_config: dict[str, str] = field(default_factory=dict)
    ranks: dict[int, "Scrape"] = field(default_factory=dict)  # a server's data-parallel engines

    @property
    def has_load(self) -> bool:
        return self.running is not None or self.waiting is not None

    @property
    def idle(self) -> bool:
        return self.has_load and not self.running and not self.waiting

    @property
    def cached_tokens(self) -> float:
        """With offloading, vLLM counts a waiting request's hits again at each step, so those are the last resort."""
        hits = (self.cache_hits or 0.0) + (self.host_hits or 0.0)
        return hits if self.prompt_tokens_cached is None else self.prompt_tokens_cached

    @property
    def asked_tokens(self) -> float | None:
        """What `cached_tokens` is a share of."""
        return self.cache_queries if self.prompt_tokens_cached is None else self.prompt_tokens

    @property
    def computed_tokens(self) -> float:
        return (self.prompt_tokens or 0.0) - self.cached_tokens

    @property
    def offload_gib(self) -> float:
        """Each engine has a tier of the stated size. Other backends ignore that size."""
        if self.cache_config.get("kv_offloading_backend") != "native":
            return 0.0
        return (_number(self.cache_config.get("kv_offloading_size", "")) or 0.0) * (len(self.ranks) or 1)

    @property
    def progress(self) -> tuple[float | None, ...]:
        """Changes whenever the engine does any work."""
        return self.prompt_tokens, self.generation_tokens, self.steps


def read_page(body: bytes) -> Scrape:
    """Never fails: a page of anything else has no figures."""
    samples: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    cache_config: dict[str, str] = {}
    for name, labels, text in _SAMPLE.findall(b"\n" + body):
        if name == b"vllm:cache_config_info":
            cache_config = dict(_LABEL.findall(labels.decode(errors="replace")))
            value = _kv_tokens(cache_config)
        elif name == b"vllm:kv_offload_config_info":
            value = _number(dict(_LABEL.findall(labels.decode(errors="replace"))).get("cpu_kv_cache_size_tokens", ""))
        else:
            value = _number(text)
        if value is not None:
            rank = _RANK.search(labels)
            samples[int(rank[1]) if rank else 0][name.decode()].append(value)
    engines = {rank: _engine_figures(series) for rank, series in samples.items()}
    ranks = {rank: Scrape(**figures, cache_config=cache_config) for rank, figures in engines.items()}
    return Scrape(**_server_figures(list(engines.values())), cache_config=cache_config, ranks=ranks)


def _engine_figures(series: dict[str, list[float]]) -> dict[str, Any]:
    figures: dict[str, float] = {}
    for name, figure in SERIES.items():
        if name in series:
            # SGLang repeats a gauge for each tensor-parallel rank, and again in parts by priority.
            repeated = figure.startswith("kv_") or (name.startswith("sglang:") and not name.endswith("_total"))
            figures.setdefault(figure, max(series[name]) if repeated else sum(series[name]))
    return figures


def _server_figures(engines: list[dict[str, float]]) -> dict[str, Any]:
    figures: dict[str, float] = {}
    for figure in set().union(*engines):
        values = [engine[figure] for engine in engines if figure in engine]
        figures[figure] = sum(values) / len(values) if figure == "kv_usage" else sum(values)
    return figures


def _kv_tokens(cache_config: dict[str, str]) -> float | None:
    """Blocks times block size is only the fallback: it overstates hybrid and data-parallel servers."""
    tokens, blocks, size = (
        _number(cache_config.get(label, "")) for label in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return tokens or (blocks * size if blocks and size else None)


def _number(text: str | bytes) -> float | None:
    try:
        value = float(text)
    except ValueError:
        return None
    return value if isfinite(value) and 0 <= value < 1e18 else None


class _ModelList(msgspec.Struct):
    data: list[Card]


def read_models(body: bytes) -> list[Card]:
    """The cards that have a name. Empty if the body is not a model list."""
    try:
        cards = msgspec.json.decode(body, type=_ModelList).data
    except (ValueError, msgspec.MsgspecError, RecursionError):
        return []
    return [card for card in cards if isinstance(card.get("id"), str) and card["id"]]


def context_limit(cards: list[Card]) -> int | None:
    """An adapter's card has no limit of its own."""
    limits = [card.get("max_model_len") for card in cards]
    return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)
