"""Prometheus metrics under vLLM's names, and the periodic log line."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from isoserve.config import Config
from isoserve.engine_metrics import EngineMetrics, Families

logger = logging.getLogger("isoserve")

_SECONDS_BETWEEN_WARNINGS = 60

_OLD_NAMES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
}


class Metrics:
    """All that `/metrics` serves: an `EngineMetrics` for each replica, and the HTTP server's own."""

    _families: Families

    def __init__(self, config: Config, model_name: str, first: "Metrics | None" = None) -> None:
        """A server's other models pass the `first` one's metrics, which then renders theirs too."""
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._config = config
        families = first._families if first else Families(CollectorRegistry())
        self._families, self._registry = families, families.registry
        self._labels = [
            {"model_name": model_name, "engine": str(i)} for i in range(config.data_parallel_size)
        ]
        self._adapter_names: Callable[[int, bool], set[str]] | None = None
        if not first:
            ProcessCollector(registry=self._registry)
        self.engines = [EngineMetrics(config, families, labels) for labels in self._labels]

        self._repeats = families.get(
            Counter,
            "isoserve:repeated_replies",
            "Choices that nearly copied an earlier reply in their chat.",
            ["model_name"],
        ).labels(model_name)
        self._warned_at = -math.inf
        self._http_requests = families.get(
            Counter, "http_requests", "HTTP requests.", ["handler", "method", "status"]
        )
        self._http_seconds = families.get(
            Histogram,
            "http_request_duration_seconds",
            "Time to answer an HTTP request.",
            ["handler", "method"],
            buckets=[0.1, 0.5, 1, 2.5, 5, 10, 30, 60],
        )

    def follow_adapters(self, names: Callable[[int, bool], set[str]]) -> None:
        """`names` gives a replica's adapters that run, or else those that wait."""
        self._adapter_names = names

    def answered(self, handler: str, method: str, status: int, seconds: float) -> None:
        self._http_requests.labels(handler, method, f"{status // 100}xx").inc()
        self._http_seconds.labels(handler, method).observe(seconds)

    def repeated(self, request_id: str) -> None:
        self._repeats.inc()
        if (now := time.monotonic()) - self._warned_at >= _SECONDS_BETWEEN_WARNINGS:
            self._warned_at = now
            logger.warning(
                "The reply to %r nearly copies an earlier one in its chat. If the model is stuck, send "
                "history_penalty 1, or set it with --override-generation-config.",
                request_id,
            )

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            yield metric
            if old := _OLD_NAMES.get(metric.name):
                alias = Metric(old, f"The old name of {metric.name}.", metric.type)
                alias.samples = [s._replace(name=s.name.replace(metric.name, old)) for s in metric.samples]
                yield alias
        if names := self._adapter_names:
            metric = Metric("vllm:lora_requests_info", "The adapters in use, at the time given.", "gauge")
            for engine, labels in enumerate(self._labels):
                adapters = {
                    # Each request in a step may have its own.
                    "max_lora": str(self._config.max_num_seqs),
                    "running_lora_adapters": ",".join(sorted(names(engine, True))),
                    "waiting_lora_adapters": ",".join(sorted(names(engine, False))),
                }
                metric.add_sample(metric.name, labels | adapters, time.time())
            yield metric

    def render(self) -> bytes:
        return generate_latest(self)

    async def log_forever(self) -> None:
        while True:
            start = time.monotonic()
            await asyncio.sleep(10)
            self.log_recent(time.monotonic() - start)

    def log_recent(self, seconds: float) -> None:
        """Logs the work of the last `seconds`, unless there was none."""
        prompt, cached, generated, stats = zip(*(engine.recent() for engine in self.engines), strict=True)
        running = sum(load.running for load in stats)
        if not (any(prompt) or any(generated) or running):
            return
        has_queries = any(prompt) and self._config.enable_prefix_caching
        logger.info(
            "%.0f prompt and %.1f generated tokens/s, %d running, %d waiting, cache %.0f%% in use%s.",
            sum(prompt) / seconds,
            sum(generated) / seconds,
            running,
            sum(load.waiting for load in stats),
            100 * sum(load.cache_usage for load in stats) / len(stats),
            f", prefix cache hit rate {sum(cached) / sum(prompt):.1%}" if has_queries else "",
        )
