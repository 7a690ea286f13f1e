"""Builds a step's tables on the host, with a number of numpy calls that doesn't grow with the rows.

Every step is padded to one of a few shapes. The shape alone decides where each table lies and how long it is,
so one CUDA graph serves all the steps of a shape.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from isoserve.backends.base import StepSpan
from isoserve.backends.cache_layout import CacheLayout
from isoserve.backends.cuda.device import cdiv, power_of_two
from isoserve.backends.cuda.kernels.attention import TILE
from isoserve.backends.cuda.runtime.batch import CudaBatch
from isoserve.backends.cuda.runtime.staging import StagingBuffer
from isoserve.backends.cuda.step import AttentionTiling, Step
from isoserve.backends.images import EMBEDDING, StepImages
from isoserve.backends.recurrent import PLAN_SIZE
from isoserve.config import PAGE_SIZE

SHORT_SPAN = 32
"""A span with more rows is a prompt chunk, which has enough attention tiles to fill the GPU unsplit."""

# The attention kernel skips a tile whose last pair comes before its first.
_EMPTY_TILE = np.array([0, 0, 0, 0, -1, 0], np.int32)
_TILE_POSITION = 2
# Tables start at multiples of 16 bytes, since Triton compiles a kernel again for an unaligned pointer.
_ALIGNMENT_WORDS = 4
# Larger steps seldom repeat their row counts, and their templates would take much memory.
_MAX_CACHED_ROWS = 256

Integers = NDArray[np.int64]
Counts = tuple[int, ...]


class StepShape(NamedTuple):
    """The padded sizes of a step, which are the key of its CUDA graph.

    They follow from the scheduler's spans alone. All ranks therefore capture and replay at the same steps,
    as NCCL requires, even where their attention tiles differ.
    """

    rows: int
    # Room for the rows of short spans.
    short_rows: int
    has_long_spans: bool = False
    # Room for distinct adapters.
    adapters: int = 0

    @classmethod
    def holding(cls, short_rows: int, long_rows: int, adapters: int, max_rows: int) -> "StepShape":
        """Returns the shape of a step that has this many rows in short spans and in long ones."""
        rows, adapters = short_rows + long_rows, adapters and power_of_two(adapters)
        multiple = 64 if rows <= 1024 else 128
        if rows <= 256 and not long_rows:
            multiple = min(16, power_of_two(rows))
        padded = min(max_rows, cdiv(rows, multiple) * multiple)
        if not long_rows:
            return cls(padded, padded, False, adapters)
        return cls(padded, short_rows and min(padded, power_of_two(short_rows, 16)), True, adapters)


class Spans:
    """A step's spans, as columns with an entry for each. `CudaProgram` makes it once for each step."""

    def __init__(self, batch: CudaBatch, spans: Sequence[StepSpan], images: StepImages | None = None) -> None:
        self.batch, self.images = batch, images
        self._slots: tuple[int, ...]
        self._slots, starts, counts, logits_counts = zip(*spans, strict=True) if spans else ((),) * 4
        # Indexed by whether only the logits rows count. Those are the last rows of their span.
        self.counts: tuple[Counts, Counts] = counts, logits_counts
        self.slots, self.starts, lengths = np.array((self._slots, starts, counts), np.int64)
        self._ends = self.starts + lengths
        self.attention_pairs = int(lengths.dot(self._ends))
        self.adapters = batch.adapter_addresses(self._slots)

    def distinct_adapters(self, logits_rows_only: bool) -> list[int]:
        if self.adapters is None:
            return []
        used = zip(self.adapters.tolist(), self.counts[logits_rows_only], strict=True)
        return list(dict.fromkeys(address for address, count in used if address and count))

    def shape(self, logits_rows_only: bool, max_rows: int) -> StepShape:
        counts, adapters = self.counts[logits_rows_only], len(self.distinct_adapters(logits_rows_only))
        long_rows = sum([count for count in counts if count > SHORT_SPAN])
        return StepShape.holding(sum(counts) - long_rows, long_rows, adapters, max_rows)

    def page_tables(self, layout: CacheLayout) -> NDArray[np.int32]:
        """Returns the contents of `Step.page_tables`. Only this method reads `batch.page_tables`."""
        page_tables, end_pages = self.batch.page_tables, (self._ends + PAGE_SIZE - 1) // PAGE_SIZE
        directory = np.zeros((len(self._slots), page_tables.shape[1]), np.int32)
        entries, used = [], directory.size
        for group in layout.groups:
            tables, window = slice(group.tables.start, group.tables.stop), group.spec.window
            first_pages = np.maximum(self.starts + 1 - window, 0) // PAGE_SIZE if window else 0 * self.starts
            # A span's entries for the group's tables lie end to end.
            counts = (end_pages - first_pages).repeat(len(group.tables))
            ends = used + counts.cumsum()
            directory[:, tables] = ends.reshape(len(directory), -1) - end_pages[:, None]
            visible = zip(self._slots, first_pages.tolist(), end_pages.tolist(), strict=True)
            entries += [page_tables[slot, tables, first:end].tobytes() for slot, first, end in visible]
            used = int(ends[-1])
        if layout.state_table is not None:
            directory[:, layout.state_table] = used + PLAN_SIZE * np.arange(len(directory))
            entries.append(page_tables[self.slots, layout.state_table, :PLAN_SIZE].tobytes())
        return np.frombuffer(b"".join([directory.tobytes(), *entries]), np.int32)


def _layout(shape: StepShape, tiling: AttentionTiling) -> tuple[dict[str, slice], int]:
    """Returns where each table of `Step` lies in a buffer of int32, and the words that they take in all."""
    rows, tiles_per_row = shape.rows, cdiv(tiling.group, tiling.pairs)
    split_tiles, fused_tiles = shape.short_rows * tiles_per_row, 0
    if shape.has_long_spans and tiling.group:
        # Every long span may end in a partial tile.
        long_tiles = cdiv(rows * tiling.group, tiling.pairs) + rows // (SHORT_SPAN + 1)
        if tiling.fuses:
            fused_tiles = long_tiles
        else:
            split_tiles = min(split_tiles + long_tiles, rows * tiles_per_row)
    sizes = dict.fromkeys(("tokens", "positions", "source_rows", "page_table_offsets", "is_split"), rows) | {
        "num_real_rows": 1,
        "adapters": 2 * shape.adapters,
        "row_adapters": 2 * rows,
        "split_tiles": split_tiles * TILE.value,
        "fused_tiles": fused_tiles * TILE.value,
    }
    places, words = {}, 0
    for name, size in sizes.items():
        places[name] = slice(words, words + size)
        words += cdiv(size, _ALIGNMENT_WORDS) * _ALIGNMENT_WORDS
    return places, words


def max_table_words(max_rows: int, tiling: AttentionTiling) -> int:
    """Returns the size of a buffer that holds the tables of any step."""
    # No step has more adapters than rows, and padding their count at most doubles it.
    return _layout(StepShape(max_rows, max_rows, True, 2 * max_rows), tiling)[1]


class _Template:
    """The tables for the last `counts` rows of spans of these `lengths`, less tokens, positions and adapters.

    It depends on nothing else, so the steps that decode the same number of streams share one.
    """

    def __init__(
        self, shape: StepShape, tiling: AttentionTiling, num_page_tables: int, lengths: Counts, counts: Counts
    ) -> None:
        self.places, size = _layout(shape, tiling)
        self.words, self._tiling = np.zeros(size, np.int32), tiling
        self._tables = tables = {name: self.words[place] for name, place in self.places.items()}
        span_lengths, heights = np.array((lengths, counts), np.int64)
        end_rows = heights.cumsum()
        self.span_of_row = spans = np.arange(len(heights)).repeat(heights)
        tables["num_real_rows"][0] = real = len(spans)
        from_end = np.arange(real) - end_rows[spans]
        self.row_in_span = span_lengths[spans] + from_end
        tables["source_rows"][:real] = span_lengths.cumsum()[spans] + from_end
        tables["page_table_offsets"][:real] = spans * num_page_tables
        tables["page_table_offsets"][real:] = -1

        is_fused = (heights > SHORT_SPAN) & tiling.fuses
        tables["is_split"][:real] = ~is_fused[spans]
        split = self._write_tiles("split_tiles", end_rows - heights, heights * ~is_fused)
        fused = self._write_tiles("fused_tiles", end_rows - heights, heights * is_fused)
        # For each tile: where its position goes among the words, and the row that has that position.
        self.tile_position_words, self.tile_rows = np.concatenate((split, fused), axis=1)

    def _write_tiles(self, name: str, first_rows: Integers, heights: Integers) -> tuple[Integers, Integers]:
        """Covers each span's `heights` rows with attention tiles, and marks the remaining tiles as empty."""
        pairs, pairs_per_tile = heights * self._tiling.group, self._tiling.pairs
        tile_counts = (pairs + pairs_per_tile - 1) // pairs_per_tile
        spans = np.arange(len(pairs)).repeat(tile_counts)
        numbers, rows = np.arange(len(spans)), first_rows[spans]
        # A span's last rows see the most keys, so their tiles come first.
        first_pairs = (tile_counts.cumsum()[spans] - 1 - numbers) * pairs_per_tile
        tiles = self._tables[name].reshape(-1, TILE.value)
        tiles[len(spans) :] = _EMPTY_TILE
        tiles[: len(spans)].T[:] = (
            self._tables["source_rows"][rows],
            rows,
            np.zeros_like(rows),
            first_pairs,
            np.minimum(first_pairs + pairs_per_tile, pairs[spans]) - 1,
            self._tables["page_table_offsets"][rows],
        )
        return self.places[name].start + numbers * TILE.value + _TILE_POSITION, rows


_cached_template = functools.lru_cache(maxsize=256)(_Template)


class RowTables:
    """Writes the tables for all of a step's rows, or for its logits rows, into a staging buffer."""

    def __init__(
        self,
        buffer: StagingBuffer,
        spans: Spans,
        logits_rows_only: bool,
        shape: StepShape,
        tiling: AttentionTiling,
    ) -> None:
        batch, host, counts = spans.batch, buffer.host, spans.counts[logits_rows_only]
        make = _cached_template if shape.rows <= _MAX_CACHED_ROWS else _Template
        template = make(shape, tiling, batch.page_tables.shape[1], spans.counts[False], counts)
        self.shape, self.words, self._buffer, self._places = (
            shape,
            len(template.words),
            buffer,
            template.places,
        )
        host[: self.words] = template.words

        places, span_of_row, real = template.places, template.span_of_row, len(template.span_of_row)
        host[places["positions"]][:real] = positions = spans.starts[span_of_row] + template.row_in_span
        host[places["tokens"]][:real] = batch.tokens[spans.slots[span_of_row], positions]
        if spans.images and not logits_rows_only:
            host[places["tokens"]][:real][spans.images.table[:, EMBEDDING] > 0] = 0
        host[template.tile_position_words] = positions[template.tile_rows]
        if spans.adapters is not None:
            distinct = spans.distinct_adapters(logits_rows_only)
            host[places["adapters"]].view(np.int64)[: len(distinct)] = distinct
            host[places["row_adapters"]].view(np.int64)[:real] = spans.adapters[span_of_row]

    def on_device(self, page_tables: torch.Tensor) -> Step:
        """Returns views of the tables. Only planning needs them, so a replayed step never makes them."""
        views = {name: self._buffer.on_device[place] for name, place in self._places.items()}
        views |= {name: views[name].view(torch.int64) for name in ("adapters", "row_adapters")}
        return Step(self.shape.rows, page_tables=page_tables, **views)
