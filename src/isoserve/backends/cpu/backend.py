"""The `Backend` protocol on the native kernels."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Adapter, Batch, Format, LogprobsReport, StepSpan
from isoserve.backends.cache_layout import CacheLayout, CacheShape
from isoserve.backends.cpu import kernels
from isoserve.backends.cpu.cache import CpuCache, page_bytes
from isoserve.backends.cpu.graph_builder import CpuGraphBuilder
from isoserve.backends.cpu.packing import Packer
from isoserve.backends.cpu.tower import CpuTowerOperations
from isoserve.backends.graph_builder import ShardedLinear
from isoserve.backends.images import StepImages, TowerOperations
from isoserve.backends.links import CpuLink
from isoserve.backends.operations import Activation, Linear, Operations
from isoserve.backends.shards import ALONE, Shard, Split
from isoserve.backends.stored import Array, Dtype, Stored
from isoserve.backends.tracer import Tracer
from isoserve.config import LogprobsMode, pages_for
from isoserve.request import Sampling


@dataclass(frozen=True)
class _Adapter:
    native: Any
    matrices: list[Any]


class _Batch:
    def __init__(self, native: Any, slots: int, max_length: int, num_tables: int) -> None:
        self.tokens = np.zeros((slots, max_length), np.int32)
        self.page_tables = np.zeros((slots, num_tables, pages_for(max_length)), np.int32)
        self.slots = native.Slots(self.tokens, self.page_tables)
        # The references are weak, so that an idle slot doesn't hold an unloaded adapter.
        self.adapters: WeakValueDictionary[int, _Adapter] = WeakValueDictionary()

    def bind(
        self,
        slot: int,
        sampling: Sampling,
        prompt_length: int,
        mode: LogprobsMode,
        adapter: Adapter | None = None,
    ) -> None:
        self.slots.bind(slot, sampling, prompt_length, mode.startswith("processed"), mode.endswith("logits"))
        self.adapters.pop(slot, None)
        if adapter:
            self.adapters[slot] = cast(_Adapter, adapter)

    def constrain(self, slot: int, position: int, masks: NDArray[np.uint32]) -> None:
        self.slots.constrain(slot, position, masks)


@dataclass(frozen=True)
class _Program:
    native: Any
    cache: CpuCache
    # The native program points to these objects, so they must stay alive.
    held: list[Any]

    def run(
        self, batch: Batch, rows: list[StepSpan], images: StepImages | None = None
    ) -> tuple[list[int], dict[int, LogprobsReport]]:
        own = cast(_Batch, batch)
        adapters = [own.adapters.get(span[0]) for span in rows] if own.adapters else []
        natives = [each and each.native for each in adapters]
        tokens, reports = self.native.run(own.slots, rows, natives, *images or ())
        return tokens, reports

    def rows(self) -> NDArray[np.float32]:
        data, width = self.native.result()
        return np.frombuffer(data, np.float32).reshape(-1, width)

    def read_pages(self, pages: list[int]) -> bytes:
        return self.cache.read(pages)

    def write_pages(self, pages: list[int], data: bytes | memoryview) -> None:
        self.cache.write(pages, np.frombuffer(data, np.uint8))

    def poison(self, page: int) -> None:
        self.cache.poison(page)


class CpuBackend:
    """A thread pool and the kernels of one instruction set. `start.start_backend` makes one for each rank."""

    arithmetic = "cpu-1"

    def __init__(
        self, instruction_set: str, threads: int, shard: Shard = ALONE, link: CpuLink | None = None
    ) -> None:
        self.instruction_set, self.threads, self.shard = instruction_set, threads, shard
        # Larger steps push the activations out of the cache, unless there are many cores to hold them.
        self.step_rows = max(512, 64 * threads)
        self._native = kernels.load(instruction_set)
        self.device = self._native.Device(threads)
        compresses = instruction_set != "portable" and os.environ.get("ISOSERVE_COMPRESS") != "0"
        self._packer = Packer(self._native, self.device, compresses, self._native.Arena())
        self._exchange = None
        if link:
            memory = link.memory(self._native.Exchange.bytes_needed(shard.ranks))
            self._exchange = self._native.Exchange(shard.rank, shard.ranks, memory, link.transport)

    def linear(
        self,
        parts: Sequence[Stored],
        format: Format,
        *,
        bias: NDArray[np.float32] | None,
        gated: bool,
        activation: Activation = "none",
        split: Split = "columns",
        exact: bool = False,
        dtype: Dtype = "bfloat16",
    ) -> Linear:
        return self._packer.pack_shard(parts, format, bias, gated, activation, self.shard, split, exact)

    def adapter(self, factors: Iterable[tuple[Linear, Array, Array]], dtype: Dtype) -> Adapter:
        # An adapter has its own arena, which is freed with it. Fused factors have zeros that don't compress.
        packer = replace(self._packer, compresses=False, arena=self._native.Arena())
        adapter = _Adapter(self._native.Adapter(), [])
        for target, a, b in factors:
            if (packed := cast(ShardedLinear, target)).matrix:
                pair = [packer.pack([factor], dtype) for factor in (a, Array(b.dtype, packed.own(b.values)))]
                adapter.matrices.extend(pair)
                adapter.native.add(packed.matrix, *pair)
        return adapter

    def tower_operations(self) -> TowerOperations:
        return CpuTowerOperations(self._native, self.device, self.threads)

    def gpu_memory(self) -> int:
        return 0

    def meta_backend(self) -> None:
        return None

    def traffic(self) -> tuple[int, int]:
        return (self._exchange.collectives, self._exchange.bytes) if self._exchange else (0, 0)

    def abort(self) -> None:
        if self._exchange:
            self._exchange.abort()

    def release_unused(self) -> None:
        # An arena is unmapped once the packer and all of its matrices have let go of it.
        self._packer = replace(self._packer, arena=self._native.Arena())

    def capture_graphs(self, max_sequences: int) -> None:
        """A CPU program replays any step as it is."""

    def rows_per_read(self, format: Format) -> float:
        rows = {"float32": 20.0, "int8-hadamard": 9.0, "int8": 6.0, "fp8": 5.0, "int4": 4.0, "nf4": 3.0}
        return rows.get(format, 10.0)

    def page_bytes(self, shape: CacheShape) -> int:
        return page_bytes(self._native, shape, self.shard)

    def batch(self, slots: int, max_length: int, num_tables: int = 1) -> Batch:
        return _Batch(self._native, slots, max_length, num_tables)

    def record(
        self,
        forward: Callable[[Operations], None],
        layout: CacheLayout,
        *,
        pages: int,
        max_rows: int,
        states: int = 0,
    ) -> _Program:
        cache = CpuCache(self._native, layout, self.shard, pages, states)
        program = self._native.Program(self.device, max_rows)
        builder = CpuGraphBuilder(self._native, program, cache, self._exchange, self.shard.rank == 0)
        tracer = Tracer(builder, layout, self.shard)
        forward(tracer)
        return _Program(program, cache, [self._exchange, *tracer.matrices])
