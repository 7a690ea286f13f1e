"""One rank's KV cache and recurrent states, and the operations that write to it and attend over it."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from isoserve.backends.cache_layout import CacheLayout, CacheShape
from isoserve.backends.cuda.attention import (
    NO_WINDOW,
    AttentionLauncher,
    AttentionRows,
    LayerArguments,
    merge_stripes,
)
from isoserve.backends.cuda.device import DTYPES, Launch, cdiv, power_of_two
from isoserve.backends.cuda.kernels import attention as kernels
from isoserve.backends.cuda.step import AttentionTiling, Step
from isoserve.backends.cuda.workspace import Operation, Workspace
from isoserve.backends.graph_builder import Attention, Heads
from isoserve.backends.images import AHEAD
from isoserve.backends.operations import Norm
from isoserve.backends.shards import Shard
from isoserve.config import PAGE_SIZE


def _rows_of(step: Step) -> AttentionRows:
    return AttentionRows(step.count, step.is_split, step.split_tiles, step.fused_tiles)


def _layer_page(shape: CacheShape, shard: Shard) -> tuple[int, ...]:
    """Return the shape of one page of one layer."""
    return len(shard.kv_heads(shape.heads)), PAGE_SIZE, shape.head_size * (1 if shape.latent else 2)


def page_bytes(shape: CacheShape, shard: Shard) -> int:
    """Return what a rank needs for each page that it holds, with the index keys of other ranks' pages."""
    own = shape.layers * math.prod(_layer_page(shape, shard)) * DTYPES[shape.dtype].itemsize
    return own + (shard.parts * page_bytes(shape.index_shape, shard) if shape.index_size else 0)


class Cache:
    """One rank's KV cache. The graph builder asks it for the operations of each attention layer."""

    def __init__(self, space: Workspace, layout: CacheLayout, shard: Shard, pages: int, states: int) -> None:
        self._space, self._shard, self.pages = space, shard, pages
        first, own_pages, zeros = layout.page_shapes[0], cdiv(pages, shard.parts), space.device.zeros
        dtype = DTYPES[first.dtype]
        # By the shape of a page: `[layer, page, head, token, entry]`.
        self.by_shape: dict[CacheShape, torch.Tensor] = {}
        if len(layout.page_shapes) == 1:
            self._memory = self.by_shape[first] = zeros(
                first.layers, own_pages, *_layer_page(first, shard), dtype=dtype
            )
        else:
            # Each page lies in one piece, so that any shape can use it.
            size = max(page_bytes(shape, shard) for shape in layout.page_shapes) // dtype.itemsize
            self._memory = zeros(1, own_pages, size, dtype=dtype)
            for shape in layout.page_shapes:
                sizes = shape.layers, *_layer_page(shape, shard)
                self.by_shape[shape] = torch.unflatten(
                    self._memory[0, :, : math.prod(sizes)], 1, sizes
                ).transpose(0, 1)
        self.index_keys = None
        if first.index_size:
            self.index_keys = zeros(
                first.layers, pages, PAGE_SIZE, first.index_size, dtype=DTYPES[first.index_shape.dtype]
            )
        self.states = zeros(states, layout.state_floats(shard), dtype=torch.float32)
        # A rank that has none of a shape's heads has no launcher for it.
        self.launchers: dict[CacheShape, AttentionLauncher] = {}

    @property
    def tiling(self) -> AttentionTiling:
        """All the launchers have the same."""
        return next((launcher.tiling for launcher in self.launchers.values()), AttentionTiling())

    def _own_bytes(self, pages: list[int]) -> list[torch.Tensor]:
        """Return views of this rank's bytes of these pages. Higher numbers stand for states."""
        part, parts = self._shard.part, self._shard.parts
        views = [self.states[page - self.pages] for page in pages if page >= self.pages]
        pages = [page for page in pages if page < self.pages]
        views += [self._memory[:, page // parts] for page in pages if page % parts == part]
        if self.index_keys is not None:
            views += [self.index_keys[:, page] for page in pages]
        return [view.view(torch.uint8) for view in views if view.numel()]

    def read_pages(self, pages: list[int]) -> bytes:
        return b"".join(page.cpu().numpy().tobytes() for page in self._own_bytes(pages))

    def write_pages(self, pages: list[int], data: bytes | memoryview) -> None:
        if own := self._own_bytes(pages):
            sources = torch.split(torch.tensor(np.frombuffer(data, np.uint8)), [page.numel() for page in own])
            for page, source in zip(own, sources, strict=True):
                page.copy_(source.view(page.shape))

    def poison(self, page: int) -> None:
        for own in self._own_bytes([page]):
            own.fill_(0xFF)

    def _norm(self, norm: Norm | None) -> tuple[torch.Tensor | None, float]:
        return (self._space.device.upload(norm.weight), float(norm.epsilon)) if norm else (None, 0.0)

    def write(self, spec: Attention, heads: Heads, dtype: torch.dtype) -> tuple[Operation, torch.Tensor]:
        """Return the operation that caches keys and values, and the tensor where it leaves the queries."""
        space, shape, layer = self._space, spec.shape, self.by_shape[spec.shape][spec.layer]
        dtype, kv_heads = dtype if shape.dtype == "fp8" else layer.dtype, layer.shape[1]
        prepared = space.scratch("queries", space.max_rows, heads.count, shape.head_size, dtype=dtype)
        (query_norm, query_epsilon), (key_norm, key_epsilon) = map(
            self._norm, (spec.query_norm, spec.key_norm)
        )
        inputs = heads.queries, heads.keys, heads.values, heads.absorbed, heads.cos_sin
        queries, keys, values, absorbed, cos_sin = (each and each.values for each in inputs)
        pairs, rotated = space.device.rows_per_program * (2 if shape.latent else 8), cos_sin.shape[1] // 2
        fixed = (
            *(heads.count, kv_heads, queries.stride(0), queries.shape[1] // heads.count),
            *(0 if each is None else each.stride(0) for each in (keys, values, absorbed, layer)),
            *(query_epsilon, key_epsilon, float(spec.key_scale), float(spec.value_scale), self._shard.part),
        )

        def plan(step: Step) -> Iterator[Launch]:
            query_blocks = cdiv(step.count * heads.count, pairs)
            yield Launch(
                kernels.prepare,
                (query_blocks + (0 if keys is None else cdiv(step.count * kv_heads, pairs)),),
                # Without RoPE nothing reads the cosines, but the kernel still needs an address for them.
                *(queries, keys, values, absorbed, cos_sin if rotated else queries, query_norm, key_norm),
                *(step.positions, step.page_table_offsets, step.page_tables, spec.table),
                *(prepared, layer, step.count, query_blocks, *fixed),
                PARTS=self._shard.parts,
                SIZE=shape.head_size,
                LATENT=shape.latent,
                INTERLEAVED=spec.interleaved,
                ROTATED=rotated,
                PAIRS=pairs,
                HALF=power_of_two((shape.head_size - shape.latent) // 2),
                VALUE=power_of_two(shape.latent or shape.head_size),
            )

        return Operation(plan, spec.selected), prepared

    def _arguments(self, spec: Attention, masks: torch.Tensor | None = None) -> LayerArguments:
        key_scale, value_scale = (spec.key_scale, spec.value_scale) if spec.shape.dtype == "fp8" else (1, 1)
        scale = spec.scale * math.log2(math.e) * key_scale
        return LayerArguments(
            *(spec.window or NO_WINDOW, float(scale), float(value_scale), spec.table),
            sinks=None if spec.sinks is None else self._space.device.upload(spec.sinks),
            masks=masks,
            mask_stride=0 if masks is None else masks.stride(0),
            selected=int(spec.selected),
            ahead=self._space.image_table[:, AHEAD] if spec.sees_ahead else None,
        )

    def _launcher(self, shape: CacheShape, queries: torch.Tensor) -> AttentionLauncher:
        if shape not in self.launchers:
            heads = queries.shape[1], self.by_shape[shape].shape[2]
            self.launchers[shape] = AttentionLauncher(
                self._space, shape, self._shard.parts, *heads, queries.dtype
            )
        return self.launchers[shape]

    def share_tiles(self) -> None:
        """Give heads of different shapes one tiling, since a step has one table of tiles.

        Call it after tracing.
        """
        if len(self.launchers) > 1:
            tilings = [launcher.tiling for launcher in self.launchers.values()]
            shared = AttentionTiling(max(each.group for each in tilings), min(each.pairs for each in tilings))
            for launcher in self.launchers.values():
                launcher.tiling = shared

    def attend(
        self,
        spec: Attention,
        queries: torch.Tensor,
        masks: torch.Tensor | None,
        out: torch.Tensor,
        logits_rows_only: bool,
    ) -> Operation:
        """Return the operation that attends. Where ranks divide the cache, `out` gets this rank's pieces."""
        space, parts, launcher = self._space, self._shard.parts, self._launcher(spec.shape, queries)
        layer, layer_arguments = self.by_shape[spec.shape][spec.layer], self._arguments(spec, masks)
        pieces = (
            space.scratch("pieces", space.max_rows, launcher.heads * launcher.piece_width)
            if parts == 1
            else out
        )
        results = pieces, out if parts == 1 else None

        def plan(step: Step) -> Iterator[Launch]:
            rows = _rows_of(step)
            yield from launcher.launches(
                rows,
                queries,
                layer,
                step.page_tables,
                *results,
                layer_arguments,
                self._shard.part,
                launcher.workers(rows),
            )

        return Operation(plan, logits_rows_only)

    def join(
        self, spec: Attention, pieces: torch.Tensor, out: torch.Tensor, logits_rows_only: bool
    ) -> Operation:
        """Return the operation that merges the pieces from all the ranks that divide the cache."""
        shape = self._space.device, self._shard.parts, spec.shape.latent or spec.shape.head_size
        layer = self._arguments(spec)

        def plan(step: Step) -> Iterator[Launch]:
            yield merge_stripes(*shape, _rows_of(step), pieces, out, layer.value_scale, sinks=layer.sinks)

        return Operation(plan, logits_rows_only)
