"""The `Operations` protocol, recorded into a native program."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import CacheShape, Linear, Norm, Routing, Tensor


@dataclass(frozen=True)
class _Tensor:
    buffer: Any
    width: int
    wanted: bool


@dataclass(frozen=True)
class _Attention:
    """The kernels read these by name."""

    layer: int
    scale: float
    window: int
    query_norm: Norm | None
    key_norm: Norm | None
    interleaved: bool
    key_scale: float
    value_scale: float


def _own(x: Tensor) -> _Tensor:
    return cast(_Tensor, x)


class Recorder:
    def __init__(self, native: Any, program: Any, cache: Any, shape: CacheShape) -> None:
        self._program, self._cache, self._shape, self._none = program, cache, shape, native.Tensor()
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)
        # The program only points to these.
        self.matrices: list[Any] = []

    def _new(self, width: int, wanted: bool) -> _Tensor:
        spare = self._spare[width]
        tensor = _Tensor(spare.pop() if spare else self._program.tensor(width), width, wanted)
        # Once the model drops a tensor no later operation can name it, so its buffer is free.
        weakref.finalize(tensor, spare.append, tensor.buffer)
        return tensor

    def _keep(self, weights: Linear) -> Any:
        self.matrices.append(weights)
        return weights

    def embed(self, table: Linear, scale: float = 1.0) -> Tensor:
        out = self._new(self._keep(table).inputs, False)
        self._program.embed(table, scale, out.buffer)
        return out

    def angles(self, frequencies: NDArray[np.float32], scale: float = 1.0) -> Tensor:
        out = self._new(2 * len(frequencies), False)
        self._program.angles(frequencies.tolist(), scale, out.buffer)
        return out

    def linear(
        self, x: Tensor, weights: Linear, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        out = self._new(self._keep(weights).outputs, _own(x).wanted)
        assert residual is None or _own(residual).wanted == out.wanted
        added = _own(residual).buffer if residual else self._none
        self._program.linear(weights, _own(x).buffer, out.buffer, added, norm, out.wanted)
        return out

    def per_head(self, x: Tensor, weights: Sequence[Linear]) -> Tensor:
        out = self._new(sum(self._keep(head).outputs for head in weights), _own(x).wanted)
        self._program.per_head(weights, _own(x).buffer, out.buffer, out.wanted)
        return out

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        out = self._new(x.width, _own(x).wanted)
        self._program.add_normed(_own(x).buffer, out.buffer, _own(residual).buffer, norm, out.wanted)
        return out

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Sequence[tuple[Linear, Linear]],
        routing: Routing,
        *,
        norm: Norm,
        residual: Tensor,
    ) -> Tensor:
        out = self._new(residual.width, _own(x).wanted)
        gate_ups, downs = ([self._keep(matrix) for matrix in side] for side in zip(*experts, strict=True))
        buffers = (_own(tensor).buffer for tensor in (x, logits, out, residual))
        self._program.experts(gate_ups, downs, routing, *buffers, norm, out.wanted)
        return out

    def attention(
        self,
        qkv: Tensor,
        angles: Tensor,
        *,
        layer: int,
        heads: int,
        scale: float,
        wanted_only: bool,
        window: int = 0,
        norms: tuple[Norm, Norm] | None = None,
        cache_scales: tuple[float, float] = (1.0, 1.0),
    ) -> Tensor:
        queries, keys = heads * self._shape.head_size, self._shape.heads * self._shape.head_size
        out, columns = self._new(queries, wanted_only), _own(qkv).buffer.columns
        parts = columns(0, queries), columns(queries, keys), columns(queries + keys, keys), self._none
        query_norm, key_norm = norms or (None, None)
        spec = _Attention(layer, scale, window, query_norm, key_norm, False, *cache_scales)
        self._program.attention(
            self._cache, spec, heads, *parts, _own(angles).buffer, out.buffer, wanted_only
        )
        return out

    def latent_attention(
        self,
        queries: Tensor,
        absorbed: Tensor,
        keys: Tensor,
        angles: Tensor,
        *,
        layer: int,
        heads: int,
        scale: float,
        wanted_only: bool,
        norm: Norm,
        interleaved: bool,
        cache_scale: float,
    ) -> Tensor:
        out = self._new(absorbed.width, wanted_only)
        parts = _own(queries).buffer, _own(keys).buffer, self._none, _own(absorbed).buffer
        spec = _Attention(layer, scale, 0, None, norm, interleaved, cache_scale, cache_scale)
        self._program.attention(
            self._cache, spec, heads, *parts, _own(angles).buffer, out.buffer, wanted_only
        )
        return out

    def wanted(self, x: Tensor) -> Tensor:
        if _own(x).wanted:
            return x
        out = self._new(x.width, True)
        self._program.select_wanted(_own(x).buffer, out.buffer)
        return out

    def sample(self, x: Tensor, head: Linear, *, norm: Norm) -> None:
        assert _own(x).wanted
        self._program.sample(self._keep(head), _own(x).buffer, norm)
