"""Builds an engine's parts from a config."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from isoserve.backends.base import Backend
from isoserve.backends.devices import UNPROVEN
from isoserve.config import PAGE_SIZE, Config, pages_for
from isoserve.config.layout import checked
from isoserve.distributed.executor import Executor, choose_device
from isoserve.distributed.messages import Needs, Sizes
from isoserve.distributed.rank import Rank, find_sources
from isoserve.engine.adapters import Adapters
from isoserve.engine.images import ImageEncoder
from isoserve.engine.kv_cache.disk_cache import DiskCache
from isoserve.engine.kv_cache.disk_store import DiskStore, open_folder
from isoserve.engine.kv_cache.manager import CacheManager
from isoserve.engine.kv_cache.sizing import blocks_per_request, context_length, size_cache
from isoserve.engine.kv_cache.states import STATES_PER_SEQUENCE
from isoserve.engine.runner import Runner
from isoserve.engine.scheduler import Scheduler, SchedulerConfig
from isoserve.engine.sequence_images import ImageRules
from isoserve.engine.speculation import Drafter, ModelDrafter, NgramDrafter
from isoserve.errors import SetupError
from isoserve.models.pooling.model import PoolingModel
from isoserve.models.source import ModelSource
from isoserve.models.vision.source import IMAGE_CACHE_BYTES
from isoserve.request import EngineInfo

logger = logging.getLogger("isoserve")


@dataclass(frozen=True)
class EngineParts:
    """What `build` makes for an `Engine`. The model is loaded and the cache is allocated."""

    info: EngineInfo
    scheduler: Scheduler
    runner: Runner
    drafter: Drafter | None
    rows_per_read: float
    adapters: Adapters
    ranks: Executor | None
    backend: Backend
    pooler: PoolingModel | None
    images: ImageEncoder | None
    plan: "EnginePlan"


@dataclass(frozen=True)
class EnginePlan:
    """What is decided at start. `assemble` makes the parts from it, again after a sleep or an update."""

    config: Config
    sources: Sequence[ModelSource]
    device: Executor | Rank
    scheduling: SchedulerConfig
    sizes: Sizes
    disk_folder: Path | None

    @property
    def fingerprint(self) -> str:
        """The fingerprint of the weights that the device last loaded."""
        return f"{self.device.backend.arithmetic}-{self.device.digest}"


def _for_encoder(config: Config, length: int, efficient_step_tokens: int) -> Config:
    """An encoder reads each input in one step, and needs only the pages by which that step is counted."""
    if config.decode_context_parallel_size > 1 or config.disk_cache_dir:
        raise SetupError(
            "An encoder has no cache; remove --decode-context-parallel-size and --disk-cache-dir."
        )
    step_tokens = min(config.max_num_batched_tokens, 2 * efficient_step_tokens)
    return msgspec.structs.replace(
        config,
        enable_prefix_caching=False,
        enable_chunked_prefill=False,
        max_num_batched_tokens=step_tokens,
        num_gpu_blocks_override=2 * (pages_for(max(step_tokens, length)) + config.max_num_seqs),
        block_size=PAGE_SIZE,
    )


def scheduler_config(config: Config, length: int, efficient_step_tokens: int) -> SchedulerConfig:
    """Fit the flags to a back end whose steps get no more efficient past `efficient_step_tokens`."""
    max_num_seqs = min(config.max_num_seqs, config.max_num_batched_tokens)
    if config.enable_chunked_prefill:
        max_step_tokens = min(config.max_num_batched_tokens, efficient_step_tokens + max_num_seqs)
    else:
        max_step_tokens = max(config.max_num_batched_tokens, length)
    return SchedulerConfig(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_step_tokens,
        long_prefill_token_threshold=config.long_prefill_token_threshold
        if config.enable_chunked_prefill
        else 0,
        enable_chunked_prefill=config.enable_chunked_prefill,
        enable_prefix_caching=config.enable_prefix_caching,
        by_priority=config.scheduling_policy == "priority",
    )


def _sees_ahead(source: ModelSource) -> bool:
    return any(group.spec.sees_ahead for group in source.cache_layout.groups)


def plan_sizes(
    config: Config, sources: Sequence[ModelSource], needs: Sequence[Needs]
) -> tuple[SchedulerConfig, Sizes]:
    """Size the steps and the cache. The rank with the least room sets the size of the cache."""
    if config.long_prefill_token_threshold and not config.enable_chunked_prefill:
        logger.warning("--long-prefill-token-threshold does nothing while chunked prefill is off.")
    length = context_length(config, sources[0].model.max_length)
    if is_encoder := sources[0].is_encoder:
        config = _for_encoder(config, length, needs[0].step_rows)
    scheduling = replace(scheduler_config(config, length, needs[0].step_rows), whole_inputs=is_encoder)
    max_step_tokens, layouts = scheduling.max_num_batched_tokens, [source.cache_layout for source in sources]
    if (vision := sources[0].vision) and _sees_ahead(sources[0]):
        # A step's last chunk may grow to the end of an image.
        max_step_tokens += vision.tower.max_tokens

    def request_blocks(num_tokens: int) -> int:
        return blocks_per_request(layouts, num_tokens, max_step_tokens, config.decode_context_parallel_size)

    by_rank = [
        size_cache(
            config,
            length,
            block_bytes=rank.page_bytes,
            request_blocks=request_blocks,
            weight_bytes=rank.weight_bytes,
            step_bytes=rank.step_bytes + max_step_tokens * rank.row_bytes,
            memory=rank.memory,
            gpu=rank.gpu,
            state_bytes=rank.state_bytes,
        )
        for rank in needs
    ]
    num_blocks, length, _ = min(by_rank)
    # A rank that has none of the recurrent heads sets no limit on the states.
    if num_states := min((states for _, _, states in by_rank if states), default=0):
        scheduling = replace(
            scheduling, max_num_seqs=min(scheduling.max_num_seqs, num_states // STATES_PER_SEQUENCE)
        )
    return scheduling, Sizes(
        pages=num_blocks,
        rows=max_step_tokens,
        slots=scheduling.max_num_seqs,
        length=length,
        states=num_states,
    )


def _disk_cache(config: Config, folder: Path, info: EngineInfo, runner: Runner) -> DiskCache:
    # Equal fingerprints give equal keys and values, but each rank arranges its part for its own kernels.
    layout = [rank.instruction_set for rank in info.ranks], config.decode_context_parallel_size
    store = DiskStore(folder, config.disk_cache_bytes, f"{info.fingerprint} {layout}")
    block_bytes = (info.cache_bytes - info.state_bytes) // info.pages
    if block_bytes >= config.disk_cache_bytes:
        logger.warning(
            "--disk-cache-bytes is too small to keep anything: a block takes %d bytes.", block_bytes
        )
    return DiskCache(
        store, runner.cache, runner.program, block_bytes, info.state_bytes // max(1, info.states)
    )


def build(config: Config) -> EngineParts:
    config, cluster = choose_device(checked(config))
    if config.device == "cuda":
        logger.warning(UNPROVEN)
    disk_folder = open_folder(config.disk_cache_dir) if config.disk_cache_dir else None
    sources = find_sources(config)
    ranks = Executor(config, sources, cluster) if config.tensor_parallel_size > 1 else None
    device = ranks or Rank(config, sources)
    try:
        scheduling, sizes = plan_sizes(config, sources, device.needs())
        return assemble(EnginePlan(config, sources, device, scheduling, sizes, disk_folder))
    except BaseException:
        if ranks:
            ranks.close()
        raise


def assemble(plan: EnginePlan) -> EngineParts:
    """Load the weights that aren't on the device, allocate an empty cache, and make all that uses them."""
    config, sources, device, sizes = plan.config, plan.sources, plan.device, plan.sizes
    infos = device.load(sizes)
    device.capture_graphs(sizes.slots)
    caches = [
        CacheManager(
            source.cache_layout, sizes.pages, sizes.rows, config.decode_context_parallel_size, sizes.states
        )
        for source in sources
    ]
    runners = [
        Runner(device.batch, program, cache, config.logprobs_mode)
        for program, cache in zip(device.programs, caches, strict=True)
    ]
    target, backend = sources[0], device.backend
    drafter: Drafter | None = None
    if len(sources) > 1:
        cost = sources[1].weight_bytes / max(1, target.weight_bytes)
        drafter = ModelDrafter(config.speculation, runners[1], cost, sizes.rows)
    elif config.speculation.method == "ngram" and not target.pooler:
        drafter = NgramDrafter(config.speculation)
    images, scheduling = None, plan.scheduling
    if (vision := target.vision) and vision.info:
        images, tower = ImageEncoder(vision.encode, IMAGE_CACHE_BYTES), vision.tower
        rope_token_size = tower.shape.token_size if tower.inputs.rope_sections else 0
        rules = ImageRules(images.find, _sees_ahead(target), rope_token_size, vision.info.digest)
        scheduling = replace(scheduling, image_rules=rules)
    info = EngineInfo(
        fingerprint=plan.fingerprint,
        vocab_size=target.model.vocab_size,
        max_model_len=sizes.length,
        eos_token_ids=target.eos_token_ids,
        dtype=target.dtype,
        arithmetic=backend.arithmetic,
        instruction_set=backend.instruction_set,
        threads=sum(rank.threads for rank in infos),
        weight_bytes=sum(rank.weight_bytes for rank in infos),
        cache_bytes=sum(rank.cache_bytes for rank in infos),
        pages=sizes.pages,
        states=sizes.states,
        state_bytes=sum(rank.state_bytes for rank in infos),
        max_num_seqs=sizes.slots,
        ranks=tuple(infos),
        pooling=target.pooler.info if target.pooler else None,
        vision=vision.info if vision else None,
        folders={source.name: source.folder for source in sources},
    )
    disk_cache = _disk_cache(config, plan.disk_folder, info, runners[0]) if plan.disk_folder else None
    return EngineParts(
        info,
        Scheduler(scheduling, *caches, disk_cache=disk_cache),
        runners[0],
        drafter,
        backend.rows_per_read(target.kernels),
        Adapters(config, device.attach, target),
        device if isinstance(device, Executor) else None,
        backend,
        target.pooler,
        images,
        plan,
    )
