"""The `Backend` protocol on the native kernels."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import (
    Array,
    Batch,
    CacheShape,
    Format,
    Linear,
    Norm,
    Operations,
    Report,
    Rows,
    Tensor,
)
from isoserve.backends.cpu import kernels
from isoserve.config import PAGE_SIZE, LogprobsMode
from isoserve.request import Sampling


@dataclass(frozen=True)
class _Tensor:
    buffer: Any
    width: int
    wanted: bool


def _own(x: Tensor) -> _Tensor:
    return cast(_Tensor, x)


class _Recorder:
    def __init__(self, program: Any, cache: Any, shape: CacheShape) -> None:
        self._program, self._cache, self._shape = program, cache, shape
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)

    def _new(self, width: int, wanted: bool) -> _Tensor:
        spare = self._spare[width]
        tensor = _Tensor(spare.pop() if spare else self._program.tensor(width), width, wanted)
        # Once the model drops a tensor no later operation can name it, so its buffer is free.
        weakref.finalize(tensor, spare.append, tensor.buffer)
        return tensor

    def embed(self, table: Linear) -> Tensor:
        out = self._new(cast(Any, table).inputs, False)
        self._program.embed(table, out.buffer)
        return out

    def angles(self, frequencies: NDArray[np.float32]) -> Tensor:
        out = self._new(2 * len(frequencies), False)
        self._program.angles(frequencies.tolist(), out.buffer)
        return out

    def linear(
        self, x: Tensor, weights: Linear, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        out = self._new(cast(Any, weights).outputs, _own(x).wanted)
        assert residual is None or _own(residual).wanted == out.wanted
        added = _own(residual).buffer if residual else None
        scale, epsilon = (norm.weight, norm.epsilon) if norm else (None, 0.0)
        self._program.linear(weights, _own(x).buffer, out.buffer, added, scale, epsilon, out.wanted)
        return out

    def attention(
        self, qkv: Tensor, angles: Tensor, *, layer: int, heads: int, scale: float, wanted_only: bool
    ) -> Tensor:
        out = self._new(heads * self._shape.head_size, wanted_only)
        buffers = _own(qkv).buffer, _own(angles).buffer, out.buffer
        self._program.attention(self._cache, layer, heads, scale, *buffers, wanted_only)
        return out

    def wanted(self, x: Tensor) -> Tensor:
        if _own(x).wanted:
            return x
        out = self._new(x.width, True)
        self._program.select_wanted(_own(x).buffer, out.buffer)
        return out

    def sample(self, x: Tensor, head: Linear, *, norm: Norm) -> None:
        assert _own(x).wanted
        self._program.sample(head, _own(x).buffer, norm.weight, norm.epsilon)


class _Batch:
    def __init__(self, native: Any, slots: int, max_length: int) -> None:
        self.tokens = np.zeros((slots, max_length), np.int32)
        self.pages = np.zeros((slots, -(-max_length // PAGE_SIZE)), np.int32)
        self.slots = native.Slots(self.tokens, self.pages)

    def bind(self, slot: int, sampling: Sampling, prompt_length: int, mode: LogprobsMode) -> None:
        self.slots.bind(slot, sampling, prompt_length, mode.startswith("processed"), mode.endswith("logits"))


@dataclass(frozen=True)
class _Program:
    native: Any
    cache: Any

    def run(self, batch: Batch, rows: list[Rows]) -> tuple[list[int], dict[int, Report]]:
        tokens, reports = self.native.run(cast(_Batch, batch).slots, rows)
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
        self._compresses = instruction_set != "portable" and os.environ.get("ISOSERVE_COMPRESS") != "0"

    def linear(
        self, parts: Sequence[Array], format: Format, *, bias: NDArray[np.float32] | None, gated: bool
    ) -> Linear:
        sources = [(part.values.view(np.uint8), self._native.Dtype[part.dtype]) for part in parts]
        packed = self._native.Format["compressed" if format == "bfloat16" and self._compresses else format]
        return cast(
            Linear, self._native.Matrix(self._device, sources, parts[0].values.shape[1], packed, gated, bias)
        )

    def rows_per_read(self, format: Format) -> float:
        return {"float32": 20.0, "int8": 6.0, "int4": 4.0}.get(format, 10.0)

    def page_bytes(self, shape: CacheShape) -> int:
        head: int = self._native.Cache.page_bytes(shape.head_size, self._native.Dtype[shape.dtype])
        return shape.layers * shape.heads * head

    def batch(self, slots: int, max_length: int) -> Batch:
        return _Batch(self._native, slots, max_length)

    def record(
        self, forward: Callable[[Operations], None], shape: CacheShape, *, pages: int, max_rows: int
    ) -> _Program:
        dtype = self._native.Dtype[shape.dtype]
        cache = self._native.Cache(shape.layers, shape.heads, shape.head_size, dtype, pages)
        program = self._native.Program(self._device, max_rows)
        forward(_Recorder(program, cache, shape))
        return _Program(program, cache)
