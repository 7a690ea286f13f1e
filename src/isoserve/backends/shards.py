"""Says which part of a model each rank holds.

Ranks divide a matrix's outputs, the attention heads and the cache's stripes. They never divide a sum, so the
number of ranks can't change a bit.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

# Ranks get columns in multiples of this, which is a whole number of panels on every instruction set.
_COLUMN_MULTIPLE = 32


@dataclass(frozen=True)
class ByHeads:
    """Divides a matrix by attention heads. It holds queries alone, or queries, keys and values."""

    heads: int
    kv_heads: int


Split = Literal["columns", "whole"] | ByHeads
"""How ranks divide a matrix's outputs: evenly, not at all, or by attention heads."""


@dataclass(frozen=True)
class RowSlices:
    """The rows that a rank holds of each part of a fused matrix."""

    slices: list[slice]
    # Where each rank's outputs begin in the whole result, and then its width. It is None if there is nothing
    # to gather: the rank has the whole result, or its own queries, keys and values side by side.
    bounds: list[int] | None


def even_part(items: range, index: int, count: int) -> range:
    """Return one of `count` nearly equal parts. The first is a shorter one, as its rank also samples."""
    return items[len(items) * index // count : len(items) * (index + 1) // count]


@dataclass(frozen=True)
class Shard:
    """A rank's place among the ranks. The loader, the tracer and the back ends ask it what the rank holds.

    `ranks` is the tensor-parallel size, and `parts` is the decode-context-parallel size. Each `parts`
    consecutive ranks form a group, which has some of the heads and divides their cache by stripe.
    """

    rank: int = 0
    ranks: int = 1
    parts: int = 1

    @property
    def part(self) -> int:
        return self.rank % self.parts

    @property
    def group(self) -> range:
        return range(self.rank - self.part, self.rank - self.part + self.parts)

    def of(self, rank: int) -> "Shard":
        return replace(self, rank=rank)

    def kv_heads(self, count: int) -> range:
        """Return this group's KV heads. With more groups than KV heads, several groups copy each."""
        group, groups = self.rank // self.parts, self.ranks // self.parts
        if groups <= count:
            return even_part(range(count), group, groups)
        return range(count)[group * count // groups :][:1]

    def group_heads(self, heads: ByHeads) -> range:
        """Return the query heads for which this group attends."""
        own, per_kv = self.kv_heads(heads.kv_heads), heads.heads // heads.kv_heads
        firsts = range(0, self.ranks, self.parts)
        sharers = [rank for rank in firsts if self.of(rank).kv_heads(heads.kv_heads) == own]
        return even_part(
            range(own.start * per_kv, own.stop * per_kv), sharers.index(self.group.start), len(sharers)
        )

    def own_heads(self, heads: ByHeads) -> range:
        """Return the query heads whose results end up on this rank."""
        return even_part(self.group_heads(heads), self.part, self.parts)

    def head_bounds(self, heads: ByHeads, size: int) -> list[int]:
        """Return the first column of each rank's own heads, and then the total width."""
        return list(_head_bounds(self.of(0), heads, size))

    def rows(self, sizes: Sequence[int], split: Split, gated: bool = False) -> RowSlices:
        """Return this rank's rows of a fused matrix whose parts have these numbers of rows."""
        if split == "whole" or self.ranks == 1:
            return RowSlices([slice(0, size) for size in sizes], None)
        if isinstance(split, ByHeads):
            head_size = sizes[0] // split.heads
            bounds = self.head_bounds(split, head_size)
            queries, keys = slice(*bounds[self.rank : self.rank + 2]), self.kv_heads(split.kv_heads)
            if len(sizes) == 1:
                return RowSlices([queries], bounds)
            # Each rank of a larger group needs all of its heads, so they are gathered like any columns.
            if self.parts == 1:
                return RowSlices([queries, *[slice(keys.start * head_size, keys.stop * head_size)] * 2], None)
        total = sizes[0] if gated else sum(sizes)
        runs = -(-total // _COLUMN_MULTIPLE)
        bounds = [min(total, runs * rank // self.ranks * _COLUMN_MULTIPLE) for rank in range(self.ranks + 1)]
        own = bounds[self.rank : self.rank + 2]
        starts = [0] * len(sizes) if gated else itertools.accumulate(sizes, initial=0)
        slices = [
            slice(*(min(max(edge - start, 0), size) for edge in own))
            for start, size in zip(starts, sizes, strict=False)
        ]
        return RowSlices(slices, bounds)


ALONE = Shard()


@functools.cache
def _head_bounds(first: Shard, heads: ByHeads, size: int) -> tuple[int, ...]:
    counts = (len(first.of(rank).own_heads(heads)) * size for rank in range(first.ranks))
    return tuple(itertools.accumulate(counts, initial=0))
