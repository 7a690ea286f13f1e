"""One rank: its back end, its shard of the model, and the programs that run it."""

from collections.abc import Mapping, Sequence
from typing import cast

import msgspec

from isoserve.backends.base import Adapter, Backend, Program
from isoserve.backends.cache_layout import CacheLayout
from isoserve.backends.cpu.machine import total_memory
from isoserve.backends.cpu.start import start_backend
from isoserve.backends.links import CpuLink, GpuLink
from isoserve.backends.recurrent import PLAN_SIZE
from isoserve.backends.shards import Shard
from isoserve.config import PAGE_SIZE, Config
from isoserve.distributed.messages import Needs, Sizes
from isoserve.errors import SetupError
from isoserve.models.source import ModelSource
from isoserve.request import RankInfo
from isoserve.weights.lora import LowRank
from isoserve.weights.updates.inputs import NamedArrays


def find_sources(config: Config, *, fetch: bool = True) -> list[ModelSource]:
    """Finds the model, and then its draft model if it has one."""
    target = ModelSource(config.model, config.revision, config.hf_overrides, config, fetch=fetch)
    if config.speculation.method != "draft_model":
        return [target]
    if target.pooler:
        raise SetupError("A model that pools has no use for a draft model; remove --speculative-config.")
    if not config.speculation.model:
        raise SetupError(
            "Speculation with a draft model needs its name; set `model` in --speculative-config."
        )
    asked = config.max_model_len
    context_length = asked if asked and asked > 0 else target.model.max_length
    # Flags that describe the model's checkpoint say nothing of the draft's.
    own = msgspec.structs.replace(
        config,
        quantization=None if target.scheme else config.quantization,
        load_format="dummy" if config.load_format == "dummy" else "auto",
        config_format="auto",
        runner="generate",
        language_model_only=True,
        max_model_len=context_length,
    )
    draft = ModelSource(config.speculation.model, None, {}, own, fetch=fetch)
    if draft.model.vocab_size != target.model.vocab_size:
        raise SetupError(
            f"The draft model has {draft.model.vocab_size} tokens and the model {target.model.vocab_size}; "
            "choose a draft model with the same vocabulary."
        )
    # The two models share a batch, in which the draft model's page tables come last.
    layout = draft.cache_layout
    draft.cache_layout = CacheLayout(layout.specs, layout.dtype, target.cache_layout.end_table)
    return [target, draft]


class Rank:
    """One process's shard of the model, on its device. An engine without workers drives one directly.

    The caller first asks what it `needs`, sizes the cache from that, and then calls `load`.
    """

    def __init__(
        self,
        config: Config,
        sources: Sequence[ModelSource],
        rank: int = 0,
        link: CpuLink | GpuLink | None = None,
    ) -> None:
        shard = Shard(rank, config.tensor_parallel_size, config.decode_context_parallel_size)
        self._sources, self._local_world_size = sources, config.local_world_size
        self.programs: list[Program] = []
        self.backend: Backend
        if config.device == "cuda":
            from isoserve.backends.cuda import start

            self.backend = start.start_backend(config, shard, cast(GpuLink | None, link))
        else:
            self.backend = start_backend(config, sources[0].kernels, shard, cast(CpuLink | None, link))
        self.cache_layouts = [source.cache_layout for source in sources]
        self._page_bytes = sum(
            layout.num_tables * max(map(self.backend.page_bytes, layout.page_shapes))
            for layout in self.cache_layouts
        )
        self._state_bytes = sum(4 * layout.state_floats(shard) for layout in self.cache_layouts)

    def needs(self) -> list[Needs]:
        backend, counts = self.backend, []
        for source in self._sources:
            if meta := backend.meta_backend():
                model, weights = source.load_meta(meta)
                counts.append((weights, *meta.step_bytes(model.forward, source.cache_layout)))
            else:
                counts.append((source.estimate_memory(backend.shard).bytes, 0, 4 * source.model.row_width))
        weights, step_bytes, row_bytes = map(sum, zip(*counts, strict=True))
        if backend.shard.rank == 0:
            step_bytes += self._sources[0].tower_bytes()
        return [
            Needs(
                weight_bytes=weights,
                page_bytes=self._page_bytes,
                state_bytes=self._state_bytes,
                memory=backend.gpu_memory() or total_memory() // self._local_world_size,
                step_rows=backend.step_rows,
                step_bytes=step_bytes,
                row_bytes=row_bytes,
                gpu=bool(backend.gpu_memory()),
            )
        ]

    def load_to_device(self) -> None:
        """Puts on the device whatever weights aren't there, and sets `digest` and `partial_digest`."""
        digests = []
        for source in self._sources:
            if not source.loaded:
                self.backend.release_unused()
            digests.append(source.load(self.backend))
        self.digest = digests[0]
        partial_digests = (source.partial_digest for source in self._sources)
        self.partial_digest = " ".join([self.backend.arithmetic, *partial_digests])

    def update_weights(self, arrays: NamedArrays) -> None:
        """Takes all of these tensors or none. They apply after `release` and the next load."""
        self._sources[0].update(arrays)

    def release(self, weights: bool) -> None:
        """Drops the programs with their caches, and perhaps the weights. `load` brings them back."""
        self.programs = []
        for source in self._sources if weights else ():
            source.unload()
        self.backend.release_unused()

    def load(self, sizes: Sizes) -> list[RankInfo]:
        """Loads the weights, and sets `programs` and `batch`."""
        backend, sources = self.backend, self._sources
        try:
            self.load_to_device()
            self.programs = [
                backend.record(
                    source.model.forward,
                    source.cache_layout,
                    pages=sizes.pages * source.cache_layout.num_tables,
                    max_rows=sizes.rows,
                    states=sizes.states,
                )
                for source in sources
            ]
            # A state table is as long as a page table, and must have room for a plan.
            length = max(sizes.length, PLAN_SIZE * PAGE_SIZE if sizes.states else 0)
            self.batch = backend.batch(sizes.slots, length, self.cache_layouts[-1].end_table)
        except MemoryError as error:
            if backend.gpu_memory():
                raise SetupError(
                    "The GPU ran out of memory; end what else uses it, lower --gpu-memory-utilization, or "
                    "use a smaller model."
                ) from error
            raise SetupError(
                "The system refused to reserve memory; lower --kv-cache-memory-bytes, --max-model-len or "
                "--max-num-seqs, or use a smaller model."
            ) from error
        info = RankInfo(
            instruction_set=backend.instruction_set,
            threads=backend.threads,
            weight_bytes=sum(source.weight_bytes for source in sources),
            cache_bytes=sizes.pages // backend.shard.parts * self._page_bytes
            + sizes.states * self._state_bytes,
            state_bytes=sizes.states * self._state_bytes,
        )
        return [info]

    def capture_graphs(self, max_sequences: int) -> None:
        self.backend.capture_graphs(max_sequences)

    def attach(self, factors: Mapping[str, LowRank]) -> Adapter:
        return self._sources[0].attach(factors)
