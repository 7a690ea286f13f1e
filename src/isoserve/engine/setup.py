"""Builds an engine's parts from a config."""

import logging
from dataclasses import dataclass

import msgspec

from isoserve.backends.base import Backend
from isoserve.backends.cpu.machine import total_memory
from isoserve.backends.cpu.start import start_backend
from isoserve.config import Config
from isoserve.engine.adapters import Adapters
from isoserve.engine.pages import PagePool
from isoserve.engine.runner import Runner
from isoserve.engine.scheduler import Limits, Scheduler
from isoserve.engine.sizing import context_length, size_cache
from isoserve.engine.speculation import Drafter, ModelDrafter, NgramDrafter
from isoserve.errors import SetupError
from isoserve.models.source import ModelSource
from isoserve.request import EngineInfo

logger = logging.getLogger("isoserve")


@dataclass(frozen=True)
class Parts:
    info: EngineInfo
    scheduler: Scheduler
    runner: Runner
    drafter: Drafter | None
    rows_per_read: float
    adapters: Adapters


def find_sources(config: Config, *, fetch: bool = True) -> list[ModelSource]:
    """The model, and then its draft model if it has one."""
    target = ModelSource(config.model, config.revision, config.hf_overrides, config, fetch=fetch)
    if config.speculation.method != "draft_model":
        return [target]
    if not config.speculation.model:
        raise SetupError(
            "Speculation with a draft model needs its name; set `model` in --speculative-config."
        )
    # Flags that describe the model's checkpoint say nothing of the draft's.
    own = msgspec.structs.replace(
        config,
        quantization=None if target.scheme else config.quantization,
        load_format="dummy" if config.load_format == "dummy" else "auto",
        config_format="auto",
    )
    draft = ModelSource(config.speculation.model, None, {}, own, fetch=fetch)
    if draft.model.vocab_size != target.model.vocab_size:
        raise SetupError(
            f"The draft model has {draft.model.vocab_size} tokens and the model {target.model.vocab_size}; "
            "choose a draft model with the same vocabulary."
        )
    return [target, draft]


def _limits(config: Config, length: int, step_rows: int) -> Limits:
    sequences = min(config.max_num_seqs, config.max_num_batched_tokens)
    if config.enable_chunked_prefill:
        rows = min(config.max_num_batched_tokens, step_rows + sequences)
    else:
        rows = max(config.max_num_batched_tokens, length)
        if config.long_prefill_token_threshold:
            logger.warning("--long-prefill-token-threshold does nothing while chunked prefill is off.")
    return Limits(
        sequences=sequences,
        rows=rows,
        chunk=config.long_prefill_token_threshold if config.enable_chunked_prefill else 0,
        chunked=config.enable_chunked_prefill,
        prefix_caching=config.enable_prefix_caching,
        by_priority=config.scheduling_policy == "priority",
    )


def plan(config: Config, sources: list[ModelSource], backend: Backend) -> tuple[Limits, int, int]:
    """The limits of a step, the number of pages and the context length."""
    length = context_length(config, sources[0].model.max_length)
    limits = _limits(config, length, backend.step_rows)
    pages, length = size_cache(
        config,
        length,
        page_bytes=sum(backend.page_bytes(source.cache_shape) for source in sources),
        weight_bytes=sum(source.weight_bytes for source in sources),
        step_bytes=4 * limits.rows * sum(source.model.row_width for source in sources),
        memory=total_memory(),
    )
    return limits, pages, length


def build(config: Config) -> Parts:
    sources = find_sources(config)
    target, draft = sources[0], sources[1] if len(sources) > 1 else None
    backend = start_backend(config, target.kernels)
    limits, pages, length = plan(config, sources, backend)
    try:
        digests = [source.load(backend) for source in sources]
        programs = [
            backend.record(source.model.forward, source.cache_shape, pages=pages, max_rows=limits.rows)
            for source in sources
        ]
        runner = Runner(backend.batch(limits.sequences, length), programs[0], config.logprobs_mode)
    except MemoryError as error:
        raise SetupError(
            "The system refused to reserve memory; lower --kv-cache-memory-bytes, --max-model-len or "
            "--max-num-seqs, or use a smaller model."
        ) from error

    drafter: Drafter | None = None
    if draft:
        cost = draft.weight_bytes / target.weight_bytes
        drafter = ModelDrafter(config.speculation, runner, programs[1], cost, limits.rows)
    elif config.speculation.method == "ngram":
        drafter = NgramDrafter(config.speculation)
    info = EngineInfo(
        fingerprint=f"{backend.arithmetic}-{digests[0]}",
        vocab_size=target.model.vocab_size,
        max_model_len=length,
        eos_token_ids=target.eos_token_ids,
        dtype=target.dtype,
        arithmetic=backend.arithmetic,
        instruction_set=backend.instruction_set,
        threads=backend.threads,
        weight_bytes=sum(source.weight_bytes for source in sources),
        cache_bytes=pages * sum(backend.page_bytes(source.cache_shape) for source in sources),
        pages=pages,
    )
    return Parts(
        info,
        Scheduler(limits, PagePool(pages)),
        runner,
        drafter,
        backend.rows_per_read(target.kernels),
        Adapters(config, target.attach),
    )
