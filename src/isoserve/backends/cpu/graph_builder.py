"""The `GraphBuilder` protocol on a native program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheShape
from isoserve.backends.cpu.cache import CpuCache
from isoserve.backends.graph_builder import (
    Attention,
    Collective,
    EncoderAttention,
    Heads,
    Recurrence,
    ShardedLinear,
)
from isoserve.backends.operations import Activation, Norm, Routing


class CpuGraphBuilder:
    """Passes the tracer's calls on to `csrc/program.h`. Only rank 0 `samples` tokens."""

    def __init__(self, native: Any, program: Any, cache: CpuCache, exchange: Any, samples: bool) -> None:
        self._native, self._program, self._cache = native, program, cache
        self._exchange, self._samples = exchange, samples
        self.per_head, self.add_normed = program.per_head, program.add_normed
        self.select_logits_rows, self.return_rows = program.select_logits_rows, program.return_rows
        self.place_images = program.place_images

    def piece_width(self, shape: CacheShape) -> int:
        return int(self._cache.by_shape[shape].piece_width)

    def _gather(self, collective: Collective | None) -> Any:
        return self._native.Gather(self._exchange, collective) if collective else self._native.Gather()

    def _or_empty(self, buffer: Any) -> Any:
        return self._native.Tensor() if buffer is None else buffer

    def tensor(self, width: int, narrow: bool) -> Any:
        return self._program.tensor(width)

    def collective(self, collective: Collective, source: Any, target: Any, logits_rows_only: bool) -> None:
        self._program.collective(self._gather(collective), source, target, logits_rows_only)

    def embed(
        self, table: ShardedLinear, scale: float, token_types: NDArray[np.float32] | None, out: Any
    ) -> None:
        types = None if token_types is None else token_types.ravel()
        self._program.embed(table.matrix, table.rows.slices[0].start, table.outputs, scale, out, types)

    def embed_positions(self, table: NDArray[np.float32], period: int, out: Any) -> None:
        self._program.embed_positions(table.ravel(), period, out)

    def rope_cos_sin(
        self, frequencies: NDArray[np.float32], scale: float, axes: Sequence[int], out: Any
    ) -> None:
        self._program.rope_cos_sin(frequencies.tolist(), scale, out, list(axes))

    def linear(
        self, matrix: Any, x: Any, out: Any, residual: Any, norm: Norm | None, logits_rows_only: bool
    ) -> None:
        self._program.linear(matrix, x, out, self._or_empty(residual), norm, logits_rows_only)

    def normalize(self, x: Any, norms: Sequence[Norm], out: Any, logits_rows_only: bool) -> None:
        self._program.normalize(x, list(norms), out, logits_rows_only)

    def combine(
        self,
        x: Any,
        gate: Any,
        activation: Activation,
        scale: float,
        residual: Any,
        out: Any,
        logits_rows_only: bool,
    ) -> None:
        gating = self._or_empty(gate), self._native.Activation[activation]
        self._program.combine(x, *gating, scale, self._or_empty(residual), out, logits_rows_only)

    def recurrence(self, layer: Recurrence, x: Any, out: Any) -> None:
        inputs = [x.columns(part.start, part.stop - part.start) for part in layer.shard.columns]
        self._program.recurrence(
            self._cache.states, layer, self._native.Rule[layer.shard.spec.rule], inputs, out
        )

    def sparse_mask(self, spec: Attention, heads: Heads, head_weights: Any, top: int, out: Any) -> None:
        inputs = heads.count, heads.queries, heads.keys, heads.cos_sin, head_weights
        self._program.indexer(self._cache.by_shape[spec.shape], spec, *inputs, top, out)

    def experts(
        self,
        gate_ups: Sequence[ShardedLinear],
        downs: Sequence[ShardedLinear],
        routing: Routing,
        x: Any,
        logits: Any,
        out: Any,
        residual: Any,
        norm: Norm | None,
        gather: Collective | None,
        logits_rows_only: bool,
    ) -> None:
        matrices = ([linear.matrix for linear in side if linear.matrix] for side in (gate_ups, downs))
        inner = downs[0].inputs, gate_ups[0].rows.slices[0].start, self._gather(gather)
        self._program.experts(
            *matrices, routing, x, logits, out, self._or_empty(residual), norm, *inner, logits_rows_only
        )

    def attention(self, spec: Attention, heads: Heads, out: Any, logits_rows_only: bool) -> None:
        inputs = map(self._or_empty, (heads.queries, heads.keys, heads.values, heads.absorbed, heads.cos_sin))
        cache, mask = self._cache.by_shape[spec.shape], self._or_empty(heads.mask)
        self._program.attention(cache, spec, heads.count, *inputs, out, logits_rows_only, mask)

    def encoder_attention(self, spec: EncoderAttention, heads: Heads, out: Any) -> None:
        inputs = heads.count, heads.queries, heads.keys, heads.values, self._or_empty(heads.cos_sin)
        biases = None if spec.biases is None else spec.biases.ravel()
        self._program.encoder_attention(*inputs, spec.scale, spec.reach, biases, out)

    def join_pieces(self, spec: Attention, pieces: Any, out: Any, logits_rows_only: bool) -> None:
        cache = self._cache.by_shape[spec.shape]
        self._program.join_pieces(
            cache, spec.window, spec.value_scale, pieces, out, logits_rows_only, spec.sinks, spec.sees_ahead
        )

    def sample(
        self, head: ShardedLinear, x: Any, norm: Norm, gather: Collective | None, logit_cap: float
    ) -> None:
        first = head.rows.slices[0].start
        self._program.sample(head.matrix, first, x, norm, self._gather(gather), self._samples, logit_cap)
