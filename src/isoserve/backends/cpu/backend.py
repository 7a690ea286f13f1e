"""The `Backend` protocol on the native kernels."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import (
    Activation,
    Adapter,
    Array,
    Batch,
    CacheShape,
    Dtype,
    Format,
    Linear,
    Operations,
    Report,
    Rows,
)
from isoserve.backends.cpu import kernels
from isoserve.backends.cpu.packing import Packer
from isoserve.backends.cpu.recorder import Recorder
from isoserve.backends.stored import Stored
from isoserve.config import LogprobsMode, pages_for
from isoserve.request import Sampling


@dataclass(frozen=True)
class _Adapter:
    native: Any
    matrices: list[Any]


class _Batch:
    def __init__(self, native: Any, slots: int, max_length: int) -> None:
        self.tokens = np.zeros((slots, max_length), np.int32)
        self.pages = np.zeros((slots, pages_for(max_length)), np.int32)
        self.slots = native.Slots(self.tokens, self.pages)
        # Weak, so that an idle slot doesn't hold an unloaded adapter.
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


@dataclass(frozen=True)
class _Program:
    native: Any
    cache: Any
    matrices: list[Any]

    def run(self, batch: Batch, rows: list[Rows]) -> tuple[list[int], dict[int, Report]]:
        own = cast(_Batch, batch)
        adapters = [own.adapters.get(span[0]) for span in rows] if own.adapters else []
        tokens, reports = self.native.run(own.slots, rows, [each and each.native for each in adapters])
        return tokens, reports

    def spoil(self, page: int) -> None:
        self.cache.fill(page, 0xFF)


class CpuBackend:
    arithmetic = "cpu-1"

    def __init__(self, instruction_set: str, threads: int) -> None:
        self.instruction_set, self.threads = instruction_set, threads
        # Larger steps push the activations out of the cache, unless there are many cores to hold them.
        self.step_rows = max(512, 64 * threads)
        self._native = kernels.load(instruction_set)
        self._device = self._native.Device(threads)
        compresses = instruction_set != "portable" and os.environ.get("ISOSERVE_COMPRESS") != "0"
        self._packer = Packer(self._native, self._device, compresses, self._native.Arena())

    def linear(
        self,
        parts: Sequence[Stored],
        format: Format,
        *,
        bias: NDArray[np.float32] | None,
        gated: bool,
        activation: Activation = "silu",
    ) -> Linear:
        return cast(Linear, self._packer.pack(parts, format, bias, activation if gated else "none"))

    def adapter(self, factors: Iterable[tuple[Linear, Array, Array]], dtype: Dtype) -> Adapter:
        # An arena of its own goes when the adapter does. Stacked factors are part zeros, which don't compress.
        packer = replace(self._packer, compresses=False, arena=self._native.Arena())
        adapter = _Adapter(self._native.Adapter(), [])
        for matrix, *pair in factors:
            adapter.matrices.extend(packer.pack([factor], dtype) for factor in pair)
            adapter.native.add(matrix, *adapter.matrices[-2:])
        return adapter

    def rows_per_read(self, format: Format) -> float:
        return {"float32": 20.0, "int8": 6.0, "fp8": 5.0, "int4": 4.0, "nf4": 2.0}.get(format, 10.0)

    def _cache_shape(self, shape: CacheShape) -> Any:
        dtype = self._native.Dtype[shape.dtype]
        return self._native.CacheShape(shape.layers, shape.heads, shape.head_size, dtype, shape.latent)

    def page_bytes(self, shape: CacheShape) -> int:
        return shape.layers * shape.heads * int(self._cache_shape(shape).page_bytes())

    def batch(self, slots: int, max_length: int) -> Batch:
        return _Batch(self._native, slots, max_length)

    def record(
        self, forward: Callable[[Operations], None], shape: CacheShape, *, pages: int, max_rows: int
    ) -> _Program:
        cache = self._native.Cache(self._cache_shape(shape), pages)
        program = self._native.Program(self._device, max_rows)
        recorder = Recorder(self._native, program, cache, shape)
        forward(recorder)
        return _Program(program, cache, recorder.matrices)
