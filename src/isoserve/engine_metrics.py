"""One engine's Prometheus metrics, under vLLM's names, for `/metrics` and `LLM.get_metrics`."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from isoserve.client.job import Choice
from isoserve.client.stats import AuditResult, StatLogger
from isoserve.config import PAGE_SIZE, Config
from isoserve.request import EngineInfo, Output, Stats

# Dashboards name these edges in their queries, so they are vLLM's.
_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40]
_FIRST_TOKEN += [80, 160, 640, 2560]
_NEXT_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80]
_REQUEST = [0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680]
_COUNTS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

Family = TypeVar("Family", Counter, Gauge, Histogram)


class Families:
    """Registers each metric's name once, so that every replica can add its own labels to it."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self.registry = registry
        self._made: dict[str, Any] = {}

    def get(self, kind: type[Family], name: str, text: str, labels: Iterable[str], **more: Any) -> Family:
        if name not in self._made:
            self._made[name] = kind(name, text, labels, registry=self.registry, **more)
        family: Family = self._made[name]
        return family


class EngineMetrics(StatLogger):
    """Turns what the engine client reports about one replica into metrics."""

    def __init__(self, config: Config, families: Families, labels: dict[str, str]) -> None:
        self._config, self._families, self._labels = config, families, labels
        self._stats = Stats()
        self._num_states = self._state_bytes = 0
        self._cache_labels: dict[str, str] = {}
        # Tokens since the last log line.
        self._recent_prompt_tokens = self._recent_cached_tokens = self._recent_generated_tokens = 0

        def counter(name: str, text: str) -> Counter:
            return families.get(Counter, f"vllm:{name}", text, labels).labels(**labels)

        def histogram(name: str, text: str, buckets: Sequence[float]) -> Histogram:
            return families.get(Histogram, f"vllm:{name}", text, labels, buckets=buckets).labels(**labels)

        for name, text, read in (
            ("num_requests_running", "Requests in the current step.", lambda: self._stats.running),
            ("num_requests_waiting", "Requests in the engine's queue.", lambda: self._stats.waiting),
            ("kv_cache_usage_perc", "The share of pages in use, 0 to 1.", lambda: self._stats.cache_usage),
        ):
            families.get(Gauge, f"vllm:{name}", text, labels).labels(**labels).set_function(read)
        for name, text, read in (
            (
                "recurrent_states_held",
                "Recurrent states that requests hold.",
                lambda: self._stats.held_states,
            ),
            (
                "recurrent_snapshots",
                "Idle snapshots of states in the prefix cache.",
                lambda: self._stats.snapshots,
            ),
            ("recurrent_states", "Recurrent states that the cache has room for.", lambda: self._num_states),
            ("recurrent_state_bytes", "The cache's memory for those states.", lambda: self._state_bytes),
        ):
            families.get(Gauge, f"isoserve:{name}", text, labels).labels(**labels).set_function(read)

        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cached = counter("prompt_tokens_cached", "Prompt tokens that came from the cache.")
        self._queries = counter("prefix_cache_queries", "Tokens looked for in the prefix cache.")
        self._hits = counter("prefix_cache_hits", "Tokens found in the prefix cache.")
        self._preemptions = counter("num_preemptions", "Times that a request lost its pages.")
        self._drafts = counter("spec_decode_num_drafts", "Drafts checked.")
        self._draft_tokens = counter("spec_decode_num_draft_tokens", "Tokens in those drafts.")
        self._accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.")
        self._success = families.get(
            Counter, "vllm:request_success", "Choices that ended.", [*labels, "finished_reason"]
        )
        for reason in ("stop", "length", "abort", "error", "repetition"):
            self._success.labels(**labels, finished_reason=reason)
        self._restarts = families.get(
            Counter, "isoserve:engine_restarts", "Engines that were replaced.", labels
        ).labels(**labels)

        self._audits = families.get(
            Counter, "isoserve:audits", "Replies picked to be computed again.", [*labels, "result"]
        )
        for result in ("equal", "mismatch", "skipped"):
            self._audits.labels(**labels, result=result)

        self._time_to_first_token = histogram(
            "time_to_first_token_seconds", "From arrival to the first token.", _FIRST_TOKEN
        )
        self._inter_token_latency = histogram(
            "inter_token_latency_seconds", "Between a choice's outputs.", _NEXT_TOKEN
        )
        self._per_token = histogram(
            "request_time_per_output_token_seconds", "A choice's mean time for a later token.", _NEXT_TOKEN
        )
        self._e2e_latency = histogram(
            "e2e_request_latency_seconds", "From arrival to the last token.", _REQUEST
        )
        self._queue = histogram("request_queue_time_seconds", "Waiting for a first step.", _REQUEST)
        self._inference = histogram("request_inference_time_seconds", "Prefill and decode.", _REQUEST)
        self._prefill = histogram("request_prefill_time_seconds", "Reading the prompt.", _REQUEST)
        self._decode = histogram("request_decode_time_seconds", "From the first token to the last.", _REQUEST)
        self._prompt_size = histogram("request_prompt_tokens", "Tokens in a prompt.", _COUNTS)
        self._reply_size = histogram("request_generation_tokens", "Tokens in a choice.", _COUNTS)
        self._longest = histogram(
            "request_max_num_generation_tokens", "Tokens in the longest choice.", _COUNTS
        )
        self._n = histogram("request_params_n", "Requests' n.", [1, 2, 5, 10, 20])
        self._max_tokens = histogram("request_params_max_tokens", "Requests' max_tokens.", _COUNTS)
        self._rows = histogram(
            "iteration_tokens_total", "Tokens in a step.", [1, *(2**k for k in range(3, 15))]
        )

    def engine_started(self, info: EngineInfo) -> None:
        self._num_states, self._state_bytes = info.states, info.state_bytes
        labels = self._labels | {
            "block_size": str(PAGE_SIZE),
            "num_gpu_blocks": str(info.pages),
            "cache_dtype": self._config.kv_cache_dtype,
            "enable_prefix_caching": str(self._config.enable_prefix_caching),
        }
        gauge = self._families.get(Gauge, "vllm:cache_config_info", "The cache's settings.", labels)
        # A new engine may be on a node of another size.
        if self._cache_labels:
            gauge.remove(*self._cache_labels.values())
        self._cache_labels = labels
        gauge.labels(**labels).set(1)

    def record_output(self, choice: Choice, output: Output, now: float) -> None:
        if choice.first_output_at:
            self._inter_token_latency.observe(now - choice.last_output_at)
        else:
            self._time_to_first_token.observe(now - choice.job.arrived)
            size, cached = len(choice.reply.request.prompt), choice.reply.cached_tokens
            self._recent_prompt_tokens += size
            self._recent_cached_tokens += cached
            self._prompt_tokens.inc(size)
            self._cached.inc(cached)
            if self._config.enable_prefix_caching:
                self._queries.inc(size)
                self._hits.inc(cached)

    def record_step(self, stats: Stats, generated_tokens: int) -> None:
        self._stats = stats
        if stats.rows:
            self._rows.observe(stats.rows)
        if generated_tokens:
            self._recent_generated_tokens += generated_tokens
            self._generation_tokens.inc(generated_tokens)
        if stats.preemptions:
            self._preemptions.inc(stats.preemptions)
        if stats.drafts:
            self._drafts.inc(stats.drafts)
            self._draft_tokens.inc(stats.draft_tokens)
            self._accepted.inc(stats.accepted_tokens)

    def record_finished(self, choice: Choice, reason: str) -> None:
        self._success.labels(**self._labels, finished_reason=reason).inc()
        if reason in ("abort", "error"):
            return
        job, request, size = choice.job, choice.reply.request, len(choice.reply.token_ids)
        decode = choice.last_output_at - choice.first_output_at
        prefill = max(choice.first_output_at - job.arrived - choice.queued_seconds, 0)
        self._e2e_latency.observe(choice.last_output_at - job.arrived)
        self._queue.observe(choice.queued_seconds)
        self._prefill.observe(prefill)
        self._decode.observe(decode)
        self._inference.observe(prefill + decode)
        if size > 1:
            self._per_token.observe(decode / (size - 1))
        self._prompt_size.observe(len(request.prompt))
        self._reply_size.observe(size)
        self._max_tokens.observe(request.sampling.max_tokens)
        if job.unfinished == 1:
            self._n.observe(job.n)
            self._longest.observe(max(len(other.reply.token_ids) for other in job.choices))

    def engine_lost(self) -> None:
        self._stats = Stats()
        self._restarts.inc()

    def record_audit(self, result: AuditResult) -> None:
        self._audits.labels(**self._labels, result=result).inc()

    def recent(self) -> tuple[int, int, int, Stats]:
        """The prompt, cached and generated tokens since the last call, and the present load."""
        tokens = self._recent_prompt_tokens, self._recent_cached_tokens, self._recent_generated_tokens
        self._recent_prompt_tokens = self._recent_cached_tokens = self._recent_generated_tokens = 0
        return *tokens, self._stats
