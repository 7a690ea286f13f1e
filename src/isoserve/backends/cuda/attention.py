"""The launches that attend over the KV cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from isoserve.backends.cache_layout import CacheShape
from isoserve.backends.cuda.device import REGISTERS, Device, Launch, cdiv, power_of_two
from isoserve.backends.cuda.kernels import attention as kernels
from isoserve.backends.cuda.step import AttentionTiling
from isoserve.backends.cuda.workspace import Workspace

SEGMENT_SIZE = 4096
"""Attention's sums are split at the multiples of this position. It is part of the arithmetic.

Every block of keys must lie in one segment, so it is a multiple of 512.
"""
NO_WINDOW = 2**30

# Segments get programs of their own only while a launch stays within this many for each processor.
_PROGRAMS_PER_PROCESSOR = 4
_SEGMENT_PIECES_BYTES = 2**26


class LayerArguments(NamedTuple):
    """The numbers that a layer gives the attention kernel."""

    window: int
    # Of the scores, including log2(e) and the scale of FP8 keys.
    scale: float
    value_scale: float
    # Which of a sequence's page tables the layer uses.
    table_index: int
    sinks: torch.Tensor | None = None
    # For sparse attention: each row's bits, and the distance between two rows.
    masks: torch.Tensor | None = None
    mask_stride: int = 0
    # 1 if the queries are only those of the logits rows.
    selected: int = 0
    # In a layer that sees whole images: the column `AHEAD` of the images' table.
    ahead: torch.Tensor | None = None


class AttentionRows(NamedTuple):
    """Which rows attend, and in which tiles. The fields are those of `Step`."""

    num_rows: int
    is_split: torch.Tensor
    split_tiles: torch.Tensor
    fused_tiles: torch.Tensor


def piece_width(shape: CacheShape, parts: int) -> int:
    """Return the width of the pieces of one head on one rank."""
    return int(kernels.STRIPES.value) // parts * _piece_size(shape.latent or shape.head_size)


def _piece_size(value_size: int) -> int:
    """A piece has the weighted values and three more numbers, and is padded to stay aligned."""
    return cdiv(value_size + 3, 16) * 16


def _merge_shape(device: Device, parts: int, value_size: int, with_segments: bool) -> tuple[int, ...]:
    """Return the compile-time arguments of the two kernels that merge pieces."""
    value = power_of_two(value_size)
    pairs = device.rows_per_program * (1 if with_segments else max(1, 512 // max(128, value)))
    return parts, value_size, _piece_size(value_size), pairs, value


def merge_stripes(
    device: Device,
    parts: int,
    value_size: int,
    rows: AttentionRows,
    pieces: torch.Tensor,
    out: torch.Tensor,
    value_scale: float,
    segment_pieces: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> Launch:
    heads, shape = (
        out.shape[1] // value_size,
        _merge_shape(device, parts, value_size, segment_pieces is not None),
    )
    arguments = (
        pieces,
        segment_pieces,
        rows.is_split,
        out,
        out.stride(0),
        rows.num_rows,
        heads,
        value_scale,
        sinks,
    )
    return Launch(
        kernels.merge_stripes, (cdiv(rows.num_rows * heads, shape[3]),), *arguments, *shape, maxnreg=REGISTERS
    )


class AttentionLauncher:
    """Makes attention's launches for one shape of heads. `Cache` calls it, and `check` tests it."""

    def __init__(
        self, space: Workspace, shape: CacheShape, parts: int, heads: int, kv_heads: int, dtype: torch.dtype
    ) -> None:
        self.device, self.shape, self.parts, self.dtype = space.device, shape, parts, dtype
        self.heads, self.kv_heads, self.segment_size = heads, kv_heads, SEGMENT_SIZE
        self.value_size, self._stripes = shape.latent or shape.head_size, kernels.STRIPES.value // parts
        self.piece_width = piece_width(shape, parts)
        value = power_of_two(self.value_size, 16)
        # The block of keys is part of the arithmetic, so the tile follows from the model's shape alone.
        if dtype == torch.float32:
            pairs, keys = 16, 16 if value > 64 else 32
        elif value > 128:
            pairs, keys = 16, 32
        else:
            pairs, keys = 64, 32 if shape.dtype == "fp8" else 64
        self._options: dict[str, Any] = {
            "GROUP": heads // kv_heads,
            "KV_HEADS": kv_heads,
            "PARTS": parts,
            "SIZE": shape.head_size,
            "LATENT": shape.latent,
            "PIECE": _piece_size(self.value_size),
            "KEYS": keys,
            "SEGMENT": self.segment_size,
            "VALUE": value,
            "ROPE": power_of_two(shape.head_size - shape.latent, 16),
            "num_warps": 8 if value > 256 else 4,
            "num_stages": 2,
            "maxnreg": REGISTERS,
        }
        # Registers must hold the merged stripes' sums beside those of the running one, and mma's queries.
        fuses = parts == 1 and pairs == 64 and value <= (128 if self.device.wgmma else 64)
        self.tiling = AttentionTiling(heads // kv_heads, pairs, fuses)
        row_size = heads * self.piece_width * kernels.MAX_SEGMENTS.value
        programs_per_row = cdiv(heads // kv_heads, pairs) * kv_heads * self._stripes
        # The most rows of a step whose segments get programs of their own.
        self.max_parallel_rows = min(
            _PROGRAMS_PER_PROCESSOR * self.device.sm_count // (2 * programs_per_row),
            _SEGMENT_PIECES_BYTES // (4 * row_size),
        )
        self._segment_pieces = space.scratch("segment pieces", self.max_parallel_rows, row_size)

    def workers(self, rows: AttentionRows) -> int:
        """Return how many programs share the segments of a stripe. It depends only on padded sizes."""
        programs = len(rows.split_tiles) // kernels.TILE.value * self.kv_heads * self._stripes
        if not programs or rows.num_rows > self.max_parallel_rows:
            return 1
        spare = _PROGRAMS_PER_PROCESSOR * self.device.sm_count // programs
        return int(min(max(spare, 1), kernels.MAX_SEGMENTS.value))

    def launches(
        self,
        rows: AttentionRows,
        queries: torch.Tensor,
        cache: torch.Tensor,
        page_tables: torch.Tensor,
        pieces: torch.Tensor,
        out: torch.Tensor | None,
        layer_arguments: LayerArguments,
        part: int,
        workers: int,
    ) -> Iterator[Launch]:
        """Attend over one layer's cache. Where ranks divide it, `pieces` is the result and `out` is None."""

        def attend(
            tiles: torch.Tensor, depth: int, target: torch.Tensor | None, segments: torch.Tensor | None
        ) -> Launch:
            grid = len(tiles) // kernels.TILE.value, self.kv_heads, depth
            results = target, 0 if target is None else target.stride(0), pieces, pieces.stride(0), segments
            return Launch(
                kernels.attend,
                grid,
                queries,
                cache,
                tiles,
                page_tables,
                *results,
                *layer_arguments,
                part,
                PAGE_STRIDE=cache.stride(0),
                TILE_GROUP=self.tiling.group,
                PAIRS=self.tiling.pairs,
                **self._options,
            )

        if len(rows.fused_tiles):
            yield attend(rows.fused_tiles, 1, out, None)
        if not len(rows.split_tiles):
            return
        segments = self._segment_pieces if workers > 1 else None
        yield attend(rows.split_tiles, workers * self._stripes, None, segments)
        if out is not None:
            yield merge_stripes(
                self.device,
                1,
                self.value_size,
                rows,
                pieces,
                out,
                layer_arguments.value_scale,
                segments,
                layer_arguments.sinks,
            )
        elif segments is not None:
            shape = _merge_shape(self.device, self.parts, self.value_size, True)
            arguments = pieces, pieces.stride(0), segments, rows.is_split, rows.num_rows, self.heads
            grid = (cdiv(rows.num_rows * self.heads, shape[3]),)
            yield Launch(kernels.merge_segments, grid, *arguments, *shape, maxnreg=REGISTERS)
