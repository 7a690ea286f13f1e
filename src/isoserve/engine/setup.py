"""Builds an engine's parts from a config."""

import logging
from dataclasses import dataclass

from isoserve.backends.cpu.machine import total_memory
from isoserve.backends.cpu.start import start_backend
from isoserve.config import Config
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


def _find_draft(config: Config, target: ModelSource) -> ModelSource | None:
    if config.speculation.method != "draft_model":
        return None
    if not config.speculation.model:
        raise SetupError(
            "Speculation with a draft model needs its name; set `model` in --speculative-config."
        )
    draft = ModelSource(config.speculation.model, None, {}, config)
    if draft.model.vocab_size != target.model.vocab_size:
        raise SetupError(
            f"The draft model has {draft.model.vocab_size} tokens and the model {target.model.vocab_size}; "
            "choose a draft model with the same vocabulary."
        )
    return draft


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


def build(config: Config) -> Parts:
    target = ModelSource(config.model, config.revision, config.hf_overrides, config)
    draft = _find_draft(config, target)
    sources = [target, draft] if draft else [target]
    backend = start_backend(config, target.format)
    page_bytes = sum(backend.page_bytes(source.cache_shape) for source in sources)
    length = context_length(config, target.model.max_length)
    limits = _limits(config, length, backend.step_rows)
    pages, length = size_cache(
        config,
        length,
        page_bytes=page_bytes,
        weight_bytes=sum(source.weight_bytes for source in sources),
        step_bytes=4 * limits.rows * sum(source.model.row_width for source in sources),
        memory=total_memory(),
    )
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
        cache_bytes=pages * page_bytes,
        pages=pages,
    )
    return Parts(
        info, Scheduler(limits, PagePool(pages)), runner, drafter, backend.rows_per_read(target.format)
    )
