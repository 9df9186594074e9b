"""A simulated replica's /metrics page, under vLLM's names."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from loadtest.twin.engine import Engine

LABELS = ("engine", "model_name")
BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)


class EngineMetrics(Collector):
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._labels = ("0", model)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._successes = Counter(
            "vllm:request_success", "Finished requests.", (*LABELS, "finished_reason"), registry=self._registry
        )
        self._ttft = self._histogram("time_to_first_token")
        self._tpot = self._histogram("request_time_per_output_token")
        self._e2e = self._histogram("e2e_request_latency")

    def finished(self, reason: str, tokens: int, ttft: float, e2e: float) -> None:
        self._successes.labels(*self._labels, reason).inc()
        self._ttft.observe(ttft)
        self._e2e.observe(e2e)
        if tokens > 1:
            self._tpot.observe((e2e - ttft) / (tokens - 1))

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._engine.scheduler
        counters = scheduler.counters
        for kind, name, value in (
            (GaugeMetricFamily, "num_requests_running", scheduler.running),
            (GaugeMetricFamily, "num_requests_waiting", scheduler.queued),
            (GaugeMetricFamily, "kv_cache_usage_perc", self._engine.kv_usage),
            (CounterMetricFamily, "prompt_tokens", counters.prompt_tokens),
            (CounterMetricFamily, "prompt_tokens_cached", counters.cached_tokens),
            (CounterMetricFamily, "generation_tokens", counters.generation_tokens),
            (CounterMetricFamily, "prefix_cache_queries", counters.prompt_tokens),
            (CounterMetricFamily, "prefix_cache_hits", counters.cached_tokens - counters.host_tokens),
            (CounterMetricFamily, "external_prefix_cache_hits", counters.host_tokens),
            (CounterMetricFamily, "num_preemptions", counters.preemptions),
            *((CounterMetricFamily, name, value) for name, value in self._transfers().items()),
        ):
            family = kind(f"vllm:{name}", "Simulated.", labels=LABELS)
            family.add_metric(self._labels, value)
            yield family
        yield self._sources()
        yield self._cache_config()

    def _transfers(self) -> dict[str, float]:
        scheduler, size = self._engine.scheduler, self._engine.profile.kv_bytes_per_token or 0
        if not scheduler.cache.host:
            return {}
        return {
            "kv_offload_load_bytes": scheduler.counters.loaded_tokens * size,
            "kv_offload_load_time": scheduler.counters.load_s,
            "kv_offload_store_bytes": scheduler.cache.host.stored * size,
        }

    def _sources(self) -> Metric:
        counters = self._engine.scheduler.counters
        family = CounterMetricFamily("vllm:prompt_tokens_by_source", "Simulated.", labels=(*LABELS, "source"))
        family.add_metric((*self._labels, "local_compute"), counters.prompt_tokens - counters.cached_tokens)
        family.add_metric((*self._labels, "local_cache_hit"), counters.cached_tokens - counters.host_tokens)
        family.add_metric((*self._labels, "external_kv_transfer"), counters.host_tokens)
        return family

    def _cache_config(self) -> Metric:
        profile = self._engine.profile
        config = {
            "block_size": profile.block_tokens,
            "cache_dtype": "auto",
            "enable_prefix_caching": profile.prefix_caching,
            "engine": 0,
            "kv_cache_size_tokens": profile.kv_tokens,
            "kv_offloading_backend": "native",
            "kv_offloading_size": profile.kv_offloading_size or None,
            "num_gpu_blocks": profile.kv_tokens // profile.block_tokens,
        }
        family = GaugeMetricFamily("vllm:cache_config_info", "Simulated.", labels=list(config))
        family.add_metric([str(value) for value in config.values()], 1)
        return family

    def _histogram(self, name: str) -> Histogram:
        histogram = Histogram(f"vllm:{name}_seconds", "Simulated.", LABELS, buckets=BUCKETS, registry=self._registry)
        return histogram.labels(*self._labels)
