"""Settings, resolved once from flags or from `LLM`'s arguments."""

from typing import Any, Literal

import msgspec

PAGE_SIZE = 16
"""Tokens in a page of the KV cache. The arithmetic depends on it, so it is no setting."""

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


class Speculation(msgspec.Struct, frozen=True):
    method: Literal["none", "ngram", "draft_model"] = "ngram"
    model: str | None = None
    # The longest draft. The engine shortens it as acceptance falls or the load rises.
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None


class Config(msgspec.Struct, frozen=True, kw_only=True):
    # Where the model comes from.
    model: str
    revision: str | None = None
    download_dir: str | None = None
    hf_token: str | None = None
    hf_overrides: dict[str, Any] = {}
    load_format: Literal["auto", "dummy"] = "auto"

    # What it computes in. The cache has the model's dtype unless told otherwise.
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    kv_cache_dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["int8", "int4"] | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"

    # Limits. A `max_model_len` of None is the model's own, and -1 the largest that fits.
    max_model_len: int | None = None
    allow_long_max_model_len: bool = False
    max_num_seqs: int = 128
    max_num_batched_tokens: int = 2048

    # Scheduling.
    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    long_prefill_token_threshold: int = 0
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    speculation: Speculation = Speculation()

    # The size of the cache. Each later setting overrides the ones above it.
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    block_size: int = PAGE_SIZE

    # Processors. The default is one thread for each core that affinity and quotas allow.
    threads: int | None = None
    cores: tuple[int, ...] | None = None
