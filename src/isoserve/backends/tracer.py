"""Traces a model's forward pass into a back end's graph builder, and adds the collectives between ranks.

A rank computes only its own columns of a tensor. The others are gathered when an operation first needs them.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheLayout
from isoserve.backends.graph_builder import (
    Attention,
    Buffer,
    Collective,
    EncoderAttention,
    GraphBuilder,
    Heads,
    Recurrence,
    Route,
    ShardedLinear,
)
from isoserve.backends.operations import Activation, Concatenated, Linear, Norm, Routing, Tensor
from isoserve.backends.recurrent import RecurrentShard, RecurrentWeights
from isoserve.backends.shards import ByHeads, Shard


@dataclass(eq=False)
class _Tensor:
    buffer: Buffer
    width: int
    logits_rows_only: bool
    # Where each rank's columns begin, or None if this rank has them all.
    bounds: list[int] | None
    # A view keeps the tensor that it is part of from being reused.
    base: "_Tensor | None" = None


def _traced(x: Tensor) -> _Tensor:
    return cast(_Tensor, x)


def _columns_of(bounds: Sequence[int], rank: int) -> tuple[int, int]:
    """Return a rank's first column and its number of columns."""
    return bounds[rank], bounds[rank + 1] - bounds[rank]


def _collective(sends: Iterable[Route], receives: Iterable[Route], widest: int) -> Collective:
    sent, received = ([route for route in routes if route[2]] for routes in (sends, receives))
    return Collective(sent, received, widest)


class Tracer:
    """Implements `Operations` for every back end, whose `record` passes one to the model's `forward`.

    It allocates and reuses the buffers, and cuts each operation down to this rank's columns and heads.
    """

    def __init__(self, builder: GraphBuilder, layout: CacheLayout, shard: Shard) -> None:
        self._builder, self._shard, self._ranks = builder, shard, range(shard.ranks)
        self._layout, self._state_floats = layout, 0
        self._free_buffers: defaultdict[tuple[int, bool], list[Buffer]] = defaultdict(list)
        # The program must keep these alive, because a builder may hold only pointers to them.
        self.matrices: list[ShardedLinear] = []

    def _new_tensor(
        self, width: int, logits_rows_only: bool, bounds: list[int] | None = None, narrow: bool = False
    ) -> _Tensor:
        free = self._free_buffers[width, narrow]
        buffer = free.pop() if free else self._builder.tensor(width, narrow)
        tensor = _Tensor(buffer, width, logits_rows_only, bounds if self._shard.ranks > 1 else None)
        # Once the model drops a tensor, no later operation can name it, so its buffer is free.
        weakref.finalize(tensor, free.append, tensor.buffer)
        return tensor

    def _keep_alive(self, weights: Linear) -> ShardedLinear:
        self.matrices.append(cast(ShardedLinear, weights))
        return self.matrices[-1]

    def _plan_gather(
        self, bounds: list[int] | None, senders: Sequence[int], receivers: Sequence[int]
    ) -> Collective | None:
        if bounds is None or self._shard.ranks == 1:
            return None
        me = self._shard.rank
        return _collective(
            [(peer, *_columns_of(bounds, me)) for peer in receivers if peer != me and me in senders],
            [(peer, *_columns_of(bounds, peer)) for peer in senders if peer != me and me in receivers],
            max(_columns_of(bounds, rank)[1] for rank in self._ranks),
        )

    def _all_gather(self, x: _Tensor, ranks: Sequence[int]) -> None:
        if gather := self._plan_gather(x.bounds, ranks, ranks):
            self._builder.collective(gather, x.buffer, x.buffer, x.logits_rows_only)

    def _gathered(self, tensor: Tensor) -> Buffer:
        """Return a tensor's buffer with every column, after an all-gather if it needs one."""
        x = _traced(tensor)
        self._all_gather(x, self._ranks)
        x.bounds = None
        return x.buffer

    def _own_columns(self, buffer: Buffer, bounds: list[int] | None) -> Buffer:
        return buffer.columns(*_columns_of(bounds, self._shard.rank)) if bounds else buffer

    def embed(
        self, table: Linear, scale: float = 1.0, *, token_types: NDArray[np.float32] | None = None
    ) -> Tensor:
        packed = self._keep_alive(table)
        out = self._new_tensor(packed.inputs, False)
        self._builder.embed(packed, scale, token_types, out.buffer)
        if routes := [(peer, 0, out.width) for peer in self._ranks if peer != self._shard.rank]:
            self._builder.collective(
                Collective(routes, routes, out.width, overlays=True), out.buffer, out.buffer, False
            )
        return out

    def embed_positions(self, table: NDArray[np.float32], period: int = 1) -> Tensor:
        out = self._new_tensor(table.shape[1], False)
        self._builder.embed_positions(table, period, out.buffer)
        return out

    def place_images(self, x: Tensor, level: int) -> None:
        assert not _traced(x).logits_rows_only
        self._builder.place_images(self._gathered(x), level * x.width, level > 0)

    def rope_cos_sin(
        self, frequencies: NDArray[np.float32], scale: float = 1.0, axes: Sequence[int] = ()
    ) -> Tensor:
        out = self._new_tensor(2 * len(frequencies), False)
        self._builder.rope_cos_sin(frequencies, scale, axes, out.buffer)
        return out

    def linear(
        self, x: Tensor, weights: Linear, *, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if isinstance(weights, Concatenated):
            assert residual is None
            return self._concatenated(_traced(x), weights, norm)
        packed, source = self._keep_alive(weights), self._gathered(x)
        out = self._new_tensor(packed.outputs, _traced(x).logits_rows_only, packed.rows.bounds, packed.gated)
        assert residual is None or _traced(residual).logits_rows_only == out.logits_rows_only
        added = self._own_columns(self._gathered(residual), out.bounds) if residual else None
        if packed.matrix:
            self._builder.linear(
                packed.matrix,
                source,
                self._own_columns(out.buffer, out.bounds),
                added,
                norm,
                out.logits_rows_only,
            )
        return out

    def _concatenated(self, x: _Tensor, weights: Concatenated, norm: Norm | None) -> Tensor:
        parts, source = [self._keep_alive(part) for part in weights.parts], self._gathered(x)
        out, start = self._new_tensor(sum(part.outputs for part in parts), x.logits_rows_only), 0
        for part in parts:
            view = out.buffer.columns(start, part.outputs)
            if part.matrix:
                own = self._own_columns(view, part.rows.bounds)
                self._builder.linear(part.matrix, source, own, None, norm, x.logits_rows_only)
            bounds = part.rows.bounds and [start + bound for bound in part.rows.bounds]
            self._all_gather(_Tensor(out.buffer, out.width, x.logits_rows_only, bounds), self._ranks)
            start += part.outputs
        if not weights.gate:
            return out
        gate, up = self.columns(out, start // 2, start // 2)
        return self.combine(up, gate=gate, activation=weights.gate)

    def per_head(self, x: Tensor, weights: Sequence[Linear | None], size: int) -> Tensor:
        heads = ByHeads(len(weights), 1)
        out = self._new_tensor(
            len(weights) * size,
            _traced(x).logits_rows_only,
            self._shard.head_bounds(heads, size),
            narrow=True,
        )
        bounds = self._shard.head_bounds(heads, x.width // len(weights))
        assert _traced(x).bounds in (None, bounds)
        if matrices := [self._keep_alive(head).matrix for head in weights if head]:
            self._builder.per_head(
                matrices,
                self._own_columns(_traced(x).buffer, bounds),
                self._own_columns(out.buffer, out.bounds),
                out.logits_rows_only,
            )
        return out

    def add_normed(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        out = self._new_tensor(x.width, _traced(x).logits_rows_only)
        self._builder.add_normed(
            self._gathered(x), out.buffer, self._gathered(residual), norm, out.logits_rows_only
        )
        return out

    def columns(self, x: Tensor, *widths: int) -> list[Tensor]:
        whole, base = self._gathered(x), _traced(x)
        return [
            _Tensor(whole.columns(start, width), width, base.logits_rows_only, None, base)
            for start, width in zip(itertools.accumulate(widths, initial=0), widths, strict=False)
        ]

    def normalize(self, x: Tensor, *norms: Norm) -> Tensor:
        out = self._new_tensor(x.width, _traced(x).logits_rows_only)
        self._builder.normalize(self._gathered(x), norms, out.buffer, out.logits_rows_only)
        return out

    def combine(
        self,
        x: Tensor,
        *,
        gate: Tensor | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        residual: Tensor | None = None,
    ) -> Tensor:
        out = self._new_tensor(x.width, _traced(x).logits_rows_only)
        assert all(
            _traced(each).logits_rows_only == out.logits_rows_only for each in (gate, residual) if each
        )
        source, gates, added = (each and self._gathered(each) for each in (x, gate, residual))
        self._builder.combine(source, gates, activation, scale, added, out.buffer, out.logits_rows_only)
        return out

    def recurrence(self, x: Tensor, weights: RecurrentWeights, *, layer: int) -> Tensor:
        spec, table = self._layout.recurrent[layer], self._layout.state_table
        assert table is not None and not _traced(x).logits_rows_only
        shards = [RecurrentShard(spec, self._shard.of(rank)) for rank in self._ranks]
        bounds = [0, *(each.heads.stop * spec.value_size for each in shards)]
        own, source, out = (
            shards[self._shard.rank],
            self._gathered(x),
            self._new_tensor(bounds[-1], False, bounds),
        )
        if own.heads:
            recurrence = Recurrence(own, own.cut(weights), table, self._state_floats)
            self._builder.recurrence(recurrence, source, self._own_columns(out.buffer, out.bounds))
        self._state_floats += own.floats
        return out

    def experts(
        self,
        x: Tensor,
        logits: Tensor,
        experts: Sequence[tuple[Linear, Linear]],
        routing: Routing,
        *,
        norm: Norm | None,
        residual: Tensor | None,
    ) -> Tensor:
        gate_ups, downs = (
            [self._keep_alive(matrix) for matrix in side] for side in zip(*experts, strict=True)
        )
        out = self._new_tensor(downs[0].outputs, _traced(x).logits_rows_only, downs[0].rows.bounds)
        added = None
        if residual:
            # The residual's own columns are all that is read, so a shared expert's needn't be gathered.
            aligned = _traced(residual).bounds == out.bounds
            added = self._own_columns(
                _traced(residual).buffer if aligned else self._gathered(residual), out.bounds
            )
        self._builder.experts(
            gate_ups,
            downs,
            routing,
            self._gathered(x),
            self._gathered(logits),
            self._own_columns(out.buffer, out.bounds),
            added,
            norm,
            self._plan_gather(gate_ups[0].rows.bounds, self._ranks, self._ranks),
            out.logits_rows_only,
        )
        return out

    def attention(
        self,
        qkv: Tensor | Sequence[Tensor],
        cos_sin: Tensor,
        *,
        layer: int,
        heads: int,
        scale: float,
        logits_rows_only: bool,
        norms: tuple[Norm, Norm | None] | None = None,
        cache_scales: tuple[float, float] = (1.0, 1.0),
        sinks: NDArray[np.float32] | None = None,
    ) -> Tensor:
        group, shard = self._layout.group_of[layer], self._shard
        split, size = ByHeads(heads, group.shape.heads), group.shape.head_size
        queries, keys = shard.group_heads(split), shard.kv_heads(split.kv_heads)
        if isinstance(qkv, _Tensor) and qkv.width == (heads + 2 * split.kv_heads) * size:
            qkv = self.columns(qkv, heads * size, split.kv_heads * size, split.kv_heads * size)
        if isinstance(qkv, Sequence):
            parts = [
                self._gathered(x).columns(own.start * size, len(own) * size)
                for x, own in zip(qkv, (queries, keys, keys), strict=False)
            ]
        else:
            # The matrix was divided by heads, so the tensor has only this rank's.
            qkv = self.columns(qkv, len(queries) * size, len(keys) * size, len(keys) * size)
            parts = [_traced(x).buffer for x in qkv]
        finished, (query_norm, key_norm) = shard.own_heads(split), norms or (None, None)
        spec = Attention(
            *self._layout.addresses[layer],
            scale,
            group.spec.window,
            query_norm,
            key_norm,
            False,
            *cache_scales,
            group.shape,
            None if sinks is None else sinks[finished.start : finished.stop],
            _traced(qkv[0]).logits_rows_only,
            group.spec.sees_ahead,
        )
        inputs = [*parts, *[None] * (4 - len(parts)), _traced(cos_sin).buffer]
        return self._attend(spec, heads, inputs, logits_rows_only)

    def latent_attention(
        self,
        queries: Tensor,
        absorbed: Tensor,
        keys: Tensor,
        cos_sin: Tensor,
        *,
        layer: int,
        heads: int,
        scale: float,
        logits_rows_only: bool,
        norm: Norm,
        interleaved: bool,
        cache_scale: float,
        mask: Tensor | None = None,
    ) -> Tensor:
        own, group, views = self._shard.group_heads(ByHeads(heads, 1)), self._shard.group, []
        for x in map(_traced, (queries, absorbed)):
            if len(group) > 1:
                self._all_gather(x, group)
            views.append(x.buffer.columns(own.start * x.width // heads, len(own) * x.width // heads))
        parts = [
            views[0],
            self._gathered(keys),
            None,
            views[1],
            _traced(cos_sin).buffer,
            mask and _traced(mask).buffer,
        ]
        address, shape = self._layout.addresses[layer], self._layout.group_of[layer].shape
        spec = Attention(*address, scale, 0, None, norm, interleaved, cache_scale, cache_scale, shape)
        return self._attend(spec, heads, parts, logits_rows_only)

    def encoder_attention(
        self,
        qkv: Tensor,
        cos_sin: Tensor | None,
        *,
        heads: int,
        scale: float,
        reach: int,
        biases: NDArray[np.float32] | None,
    ) -> Tensor:
        split, size, whole = ByHeads(heads, heads), qkv.width // (3 * heads), self._gathered(qkv)
        out = self._new_tensor(heads * size, False, self._shard.head_bounds(split, size), narrow=True)
        if own := self._shard.own_heads(split):
            queries, keys, values = (
                whole.columns((part * heads + own.start) * size, len(own) * size) for part in range(3)
            )
            self._builder.encoder_attention(
                EncoderAttention(scale, reach, None if biases is None else biases[own.start : own.stop]),
                Heads(len(own), queries, keys, values, None, cos_sin and _traced(cos_sin).buffer),
                self._own_columns(out.buffer, out.bounds),
            )
        return out

    def sparse_mask(
        self,
        queries: Tensor,
        keys: Tensor,
        head_weights: Tensor,
        cos_sin: Tensor,
        *,
        layer: int,
        top: int,
        norm: Norm,
        interleaved: bool,
        max_length: int,
    ) -> Tensor:
        address, shape = self._layout.addresses[layer], self._layout.group_of[layer].shape.index_shape
        spec = Attention(*address, 1.0, 0, None, norm, interleaved, 1.0, 1.0, shape)
        heads = Heads(
            head_weights.width,
            self._gathered(queries),
            self._gathered(keys),
            None,
            None,
            _traced(cos_sin).buffer,
        )
        out = self._new_tensor(-(-max_length // 32), False)
        self._builder.sparse_mask(spec, heads, self._gathered(head_weights), top, out.buffer)
        return out

    def _attend(self, spec: Attention, count: int, inputs: list[Any], logits_rows_only: bool) -> Tensor:
        """Attend for the group's heads over this rank's stripes. Each head's owner then joins its pieces."""
        shard, heads = self._shard, ByHeads(count, spec.shape.heads)
        size = spec.shape.latent or spec.shape.head_size
        out = self._new_tensor(count * size, logits_rows_only, shard.head_bounds(heads, size), narrow=True)
        shared = shard.group_heads(heads)
        own = self._own_columns(out.buffer, out.bounds)
        if shard.parts == 1:
            if shared:
                self._builder.attention(spec, Heads(len(shared), *inputs), own, logits_rows_only)
            return out
        piece = self._builder.piece_width(spec.shape)
        bounds = shard.head_bounds(heads, piece)
        width = _columns_of(bounds, shard.rank)[1]
        sent = self._new_tensor(count * piece, logits_rows_only)
        received = self._new_tensor(shard.parts * width, logits_rows_only)
        if shared:
            pieces = sent.buffer.columns(shared.start * piece, len(shared) * piece)
            self._builder.attention(
                replace(spec, sinks=None), Heads(len(shared), *inputs), pieces, logits_rows_only
            )
        collective = _collective(
            [(peer, *_columns_of(bounds, peer)) for peer in shard.group],
            [(peer, part * width, width) for part, peer in enumerate(shard.group)],
            sent.width,
        )
        self._builder.collective(collective, sent.buffer, received.buffer, logits_rows_only)
        self._builder.join_pieces(spec, received.buffer, own, logits_rows_only)
        return out

    def select_logits_rows(self, x: Tensor) -> Tensor:
        if _traced(x).logits_rows_only:
            return x
        out = self._new_tensor(x.width, True)
        self._builder.select_logits_rows(self._gathered(x), out.buffer)
        return out

    def return_rows(self, x: Tensor) -> None:
        self._builder.return_rows(self._gathered(self.select_logits_rows(x)))

    def sample(self, x: Tensor, head: Linear, *, norm: Norm, logit_cap: float = 0.0) -> None:
        assert _traced(x).logits_rows_only
        packed, source = self._keep_alive(head), self._gathered(x)
        gather = self._plan_gather(packed.rows.bounds, self._ranks, [0])
        self._builder.sample(packed, source, norm, gather, logit_cap)
