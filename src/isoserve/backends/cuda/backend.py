"""The `Backend` protocol on Triton's kernels."""

import gc
import logging
import math
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from isoserve.backends.base import Adapter, Batch, Format
from isoserve.backends.cache_layout import CacheLayout, CacheShape
from isoserve.backends.cuda.cache import Cache, page_bytes
from isoserve.backends.cuda.check import check_kernels, tile_launches
from isoserve.backends.cuda.device import DTYPES, Device, allocating, cdiv
from isoserve.backends.cuda.graph_builder import TritonGraphBuilder
from isoserve.backends.cuda.kernels.matmul import FACTORS
from isoserve.backends.cuda.matrix import split_size, upload
from isoserve.backends.cuda.runtime.batch import CudaAdapter, CudaBatch
from isoserve.backends.cuda.runtime.graphs import Traffic
from isoserve.backends.cuda.runtime.program import CudaProgram
from isoserve.backends.cuda.step import SLICE_ROWS
from isoserve.backends.cuda.tiles import TileTable
from isoserve.backends.cuda.tower import CudaTowerOperations
from isoserve.backends.cuda.workspace import Workspace
from isoserve.backends.graph_builder import ShardedLinear
from isoserve.backends.images import TowerOperations
from isoserve.backends.links import GpuLink
from isoserve.backends.operations import Activation, Linear, Operations
from isoserve.backends.shards import ALONE, Shard, Split
from isoserve.backends.stored import Array, Dtype, MetaTensor, Stored, stackable
from isoserve.backends.tracer import Tracer
from isoserve.errors import SetupError

logger = logging.getLogger("isoserve")
# Queries, keys and values run as one matrix, so the LoRA factors of three modules may be stacked.
_MAX_STACKED_FACTORS = 3


class _NoCollectives:
    """Stands in for the link of a rank that is alone, or that only counts memory."""

    def exchange(self, *buffers: Any) -> None:
        raise RuntimeError("this rank has no link to the others")

    add_up = exchange

    def abort(self) -> None:
        pass


class CudaBackend:
    """Puts one rank's weights on its GPU, and records the programs that run there. `Rank` calls it."""

    threads = 1
    step_rows = 8192

    def __init__(
        self,
        device: Device,
        arithmetic: str,
        name: str,
        shard: Shard = ALONE,
        link: GpuLink | None = None,
        lora_rank: int = 0,
        timeout: float = math.inf,
    ) -> None:
        """`timeout` is the seconds that the GPU gets for a small step. Larger steps get more."""
        self.device, self.arithmetic, self.instruction_set, self.shard = device, arithmetic, name, shard
        self._link: GpuLink = link or _NoCollectives()
        self._lora_rank, self._traffic, self._num_matrices = lora_rank, Traffic(), 0
        self._timeout = timeout
        self._free_numbers: list[int] = []
        # In the order of recording, which is the same on every rank.
        self._programs: weakref.WeakValueDictionary[int, CudaProgram] = weakref.WeakValueDictionary()

    def meta_backend(self) -> "CudaBackend":
        meta = replace(self.device, torch_device=torch.device("meta"))
        return CudaBackend(meta, self.arithmetic, self.instruction_set, self.shard, None, self._lora_rank)

    def gpu_memory(self) -> int:
        if not self.device.is_gpu:
            return 0
        return int(torch.cuda.get_device_properties(self.device.torch_device).total_memory)

    @allocating()
    def linear(
        self,
        parts: Sequence[Stored | MetaTensor],
        format: Format,
        *,
        bias: NDArray[np.float32] | None,
        gated: bool,
        activation: Activation = "none",
        split: Split = "columns",
        exact: bool = False,
        dtype: Dtype = "bfloat16",
    ) -> Linear:
        if format == "int8-hadamard":
            raise SetupError("--quantization int8-hadamard runs only on a CPU; use int8, or --device cpu.")
        self.device.make_current()
        sharded, own = ShardedLinear.cut(parts, self.shard, split, gated, dtype)
        # The unsharded parts decide this, so that every parallel layout computes in the same format.
        widens = not stackable(parts)
        if own:
            matrix = upload(self.device, own, format, dtype, widens)
            matrix.bias = None if bias is None else self.device.upload(sharded.own(bias))
            matrix.gate, matrix.number = activation if gated else "", self._next_number()
            weakref.finalize(matrix, self._free_numbers.append, matrix.number)
            matrix.activation = "none" if gated else activation
            matrix.split_size = split_size(sum(sharded.sizes), sharded.inputs, matrix.code != "plain", gated)
            sharded = replace(sharded, matrix=matrix)
        return sharded

    def _next_number(self) -> int:
        """An adapter has a record for each number, so a new matrix takes that of one which has been freed."""
        if self._free_numbers:
            return self._free_numbers.pop()
        self._num_matrices += 1
        return self._num_matrices - 1

    @allocating()
    def adapter(self, factors: Iterable[tuple[Linear, Array, Array]], dtype: Dtype) -> Adapter:
        self.device.make_current()
        records, tensors = np.zeros((self._num_matrices, FACTORS.value), np.int64), []
        for target, a, b in factors:
            if (sharded := cast(ShardedLinear, target)).matrix:
                padding = 0, -a.shape[0] % 16
                pair = (
                    np.pad(a.float32(), (padding, (0, 0))),
                    np.pad(sharded.own(b.float32()), ((0, 0), padding)),
                )
                assert len(pair[0]) <= self._stacked_rank
                tensors += [self.device.upload(factor).to(DTYPES[dtype]) for factor in pair]
                records[sharded.matrix.number] = tensors[-2].data_ptr(), tensors[-1].data_ptr(), len(pair[0])
        return CudaAdapter(self.device.upload(records), tensors)

    @property
    def _stacked_rank(self) -> int:
        return cdiv(_MAX_STACKED_FACTORS * self._lora_rank, 16) * 16

    def tower_operations(self) -> TowerOperations:
        tiles = TileTable(self.device)

        def new_builder(rows: int) -> TritonGraphBuilder:
            self.device.make_current()
            builder = TritonGraphBuilder(Workspace(self.device, rows), None, ALONE, _NoCollectives(), 0)
            builder.tiles = tiles
            return builder

        return CudaTowerOperations(new_builder)

    def rows_per_read(self, format: Format) -> float:
        # These are half the data sheets' ratios of arithmetic to bandwidth. Only speculation uses them.
        return {"float32": 10.0, "int8": 30.0, "fp8": 30.0, "int4": 16.0, "nf4": 16.0}.get(format, 64.0)

    def page_bytes(self, shape: CacheShape) -> int:
        return page_bytes(shape, self.shard)

    def traffic(self) -> tuple[int, int]:
        return self._traffic.collectives, self._traffic.sent_bytes

    def abort(self) -> None:
        for program in list(self._programs.values()):
            program.abort()
        self._link.abort()

    def release_unused(self) -> None:
        # A program's operations refer to each other, so only the collector frees them.
        gc.collect()
        if self.device.is_gpu:
            self.device.make_current()
            torch.cuda.empty_cache()

    def capture_graphs(self, max_sequences: int) -> None:
        # The interpreter has no graphs to gain from, and would take minutes.
        if self.device.enforce_eager or not self.device.is_gpu:
            return
        began, (free_before, _) = time.monotonic(), torch.cuda.mem_get_info(self.device.torch_device)
        for program in list(self._programs.values()):
            program.capture_graphs(max_sequences)
        taken = free_before - torch.cuda.mem_get_info(self.device.torch_device)[0]
        logger.info("Capturing CUDA graphs took %.0f s and %d MiB.", time.monotonic() - began, taken // 2**20)

    def batch(self, slots: int, max_length: int, num_tables: int = 1) -> Batch:
        return CudaBatch(slots, max_length, num_tables)

    @allocating()
    def record(
        self,
        forward: Callable[[Operations], None],
        layout: CacheLayout,
        *,
        pages: int,
        max_rows: int,
        states: int = 0,
    ) -> CudaProgram:
        self.device.make_current()
        if self.device.is_gpu:
            # Loading leaves freed blocks behind, which the cache couldn't use.
            torch.cuda.empty_cache()
        space = Workspace(self.device, max_rows)
        cache = Cache(space, layout, self.shard, pages, states)
        builder = TritonGraphBuilder(space, cache, self.shard, self._link, self._stacked_rank)
        forward(tracer := Tracer(builder, layout, self.shard))
        cache.share_tiles()
        program = CudaProgram(space, cache, layout, builder, tracer.matrices, self._traffic, self._timeout)
        self._programs[id(program)] = program
        if self.device.torch_device.type != "meta":
            builder.tiles.check_tuned(m.shape(bucket) for m in builder.matmuls for bucket in m.buckets)
        if self.device.is_gpu:
            self._compile_and_check(program)
        return program

    def _compile_and_check(self, program: CudaProgram) -> None:
        """Compiles every kernel that a step can launch, so that no rank waits for another's compiler."""
        began, matmuls = time.monotonic(), program.builder.matmuls
        self.device.compile([*program.every_launch(), *tile_launches(matmuls)])
        check_kernels(matmuls, *program.cache.launchers.values())
        for work in program.every_launch():
            work()
        self.device.wait()
        logger.info("Compiling and checking the GPU's kernels took %.0f s.", time.monotonic() - began)

    def step_bytes(self, forward: Callable[[Operations], None], layout: CacheLayout) -> tuple[int, int]:
        programs = [self.record(forward, layout, pages=0, max_rows=n * SLICE_ROWS) for n in (1, 2)]
        small, large = (sum(x.nbytes for x in program.space.tensors) for program in programs)
        return 2 * small - large + programs[0].graph_bytes(), cdiv(large - small, SLICE_ROWS)
