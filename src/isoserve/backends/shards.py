"""Which part of a model each rank holds. Ranks divide outputs, heads and stripes, and never a sum."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

# Columns are dealt in runs that are whole panels on every instruction set.
_RUN = 32


@dataclass(frozen=True)
class ByHeads:
    """For queries alone, or queries, keys and values."""

    heads: int
    kv_heads: int


Split = Literal["columns", "whole"] | ByHeads


@dataclass(frozen=True)
class Rows:
    """A rank's rows of a stack of matrices."""

    slices: list[slice]
    # Where each rank's outputs begin in the whole result, then its width. None if they don't line up in
    # one: the rank has the whole result, or its own queries, keys and values side by side.
    bounds: list[int] | None


def deal(items: range, index: int, count: int) -> range:
    """One of `count` nearly equal runs. The first is never the longer, as its rank also samples."""
    return items[len(items) * index // count : len(items) * (index + 1) // count]


@dataclass(frozen=True)
class Shard:
    """Each run of `parts` ranks is a group, which has some of the heads and divides their cache by stripe."""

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
        """With more groups than KV heads, several groups hold a copy of each."""
        group, groups = self.rank // self.parts, self.ranks // self.parts
        if groups <= count:
            return deal(range(count), group, groups)
        return range(count)[group * count // groups :][:1]

    def group_heads(self, heads: ByHeads) -> range:
        own, per_kv = self.kv_heads(heads.kv_heads), heads.heads // heads.kv_heads
        firsts = range(0, self.ranks, self.parts)
        sharers = [rank for rank in firsts if self.of(rank).kv_heads(heads.kv_heads) == own]
        return deal(
            range(own.start * per_kv, own.stop * per_kv), sharers.index(self.group.start), len(sharers)
        )

    def own_heads(self, heads: ByHeads) -> range:
        return deal(self.group_heads(heads), self.part, self.parts)

    def head_bounds(self, heads: ByHeads, size: int) -> list[int]:
        return list(_head_bounds(self.of(0), heads, size))

    def rows(self, sizes: Sequence[int], split: Split, gated: bool = False) -> Rows:
        if split == "whole" or self.ranks == 1:
            return Rows([slice(0, size) for size in sizes], None)
        if isinstance(split, ByHeads):
            head_size = sizes[0] // split.heads
            bounds = self.head_bounds(split, head_size)
            queries, keys = slice(*bounds[self.rank : self.rank + 2]), self.kv_heads(split.kv_heads)
            if len(sizes) == 1:
                return Rows([queries], bounds)
            # Each rank of a larger group needs all of its heads, so they are gathered like any columns.
            if self.parts == 1:
                return Rows([queries, *[slice(keys.start * head_size, keys.stop * head_size)] * 2], None)
        total = sizes[0] if gated else sum(sizes)
        runs = -(-total // _RUN)
        bounds = [min(total, runs * rank // self.ranks * _RUN) for rank in range(self.ranks + 1)]
        own = bounds[self.rank : self.rank + 2]
        starts = [0] * len(sizes) if gated else itertools.accumulate(sizes, initial=0)
        slices = [
            slice(*(min(max(edge - start, 0), size) for edge in own))
            for start, size in zip(starts, sizes, strict=False)
        ]
        return Rows(slices, bounds)


ALONE = Shard()


@functools.cache
def _head_bounds(first: Shard, heads: ByHeads, size: int) -> tuple[int, ...]:
    counts = (len(first.of(rank).own_heads(heads)) * size for rank in range(first.ranks))
    return tuple(itertools.accumulate(counts, initial=0))
