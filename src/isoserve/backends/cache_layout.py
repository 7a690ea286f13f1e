"""What each layer keeps in the KV cache, and where in the cache's pages it lies.

A model declares a `LayerSpec` for each layer. `CacheLayout` puts layers with equal specs in one group, and
cuts the cache into pages of one size, so that any group can use any page. Gemma 3 1B has 22 sliding-window
layers and 4 full-attention layers. Each of its pages holds 16 tokens of 2 layers, so the first group has 11
page tables and the second has 2. A model whose layers are all alike has one group and one page table.
Recurrent layers have states in place of pages, which `recurrent.py` describes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from isoserve.backends.recurrent import PLAN_SIZE, RecurrentShard, RecurrentSpec
from isoserve.backends.shards import Shard
from isoserve.backends.stored import Dtype
from isoserve.config import PAGE_SIZE, pages_for

CacheDtype = Dtype | Literal["fp8"]


@dataclass(frozen=True)
class CacheShape:
    """The shape of one page: it holds `PAGE_SIZE` tokens of this many layers."""

    layers: int
    heads: int
    head_size: int
    dtype: CacheDtype
    # In a latent cache, how much of each key is also its value. Otherwise 0.
    latent: int = 0
    # The size of the sparse indexer's key, if there is one. Every rank holds these keys for all the pages.
    index_size: int = 0

    @property
    def index_shape(self) -> "CacheShape":
        dtype = "bfloat16" if self.dtype == "fp8" else self.dtype
        return CacheShape(self.layers, 1, self.index_size, dtype, self.index_size)


@dataclass(frozen=True)
class AttentionSpec:
    """A layer that keeps keys and values: those of every token, or of a sliding window."""

    num_kv_heads: int
    head_size: int
    # How many positions a token attends to, its own included, or 0 for all of them.
    window: int = 0
    # Whether a token of an image also attends to the rest of that image.
    sees_ahead: bool = False

    def page_shape(self, layers: int, dtype: CacheDtype) -> CacheShape:
        return CacheShape(layers, self.num_kv_heads, self.head_size, dtype)


@dataclass(frozen=True)
class LatentAttentionSpec:
    """A layer that keeps one key per token for all heads (MLA). The key's latent part is also the value."""

    latent_size: int
    rope_size: int
    index_size: int = 0
    window = 0
    sees_ahead = False

    def page_shape(self, layers: int, dtype: CacheDtype) -> CacheShape:
        return CacheShape(
            layers, 1, self.latent_size + self.rope_size, dtype, self.latent_size, self.index_size
        )


@dataclass(frozen=True)
class SharedSpec:
    """A layer that attends to the keys and values of an earlier layer."""

    layer: int


PagedSpec = AttentionSpec | LatentAttentionSpec
LayerSpec = PagedSpec | SharedSpec | RecurrentSpec | None
"""What a layer keeps. A layer that has only an MLP keeps nothing."""


@dataclass(frozen=True)
class CacheGroup:
    """The layers that have one spec. They take and give back their pages together."""

    spec: PagedSpec
    shape: CacheShape
    num_layers: int
    # The group's page tables, as indices into `Batch.page_tables[slot]`.
    tables: range


class LayerAddress(NamedTuple):
    """The page table that lists a layer's pages, and the layer's index within each of those pages."""

    table: int
    layer_in_page: int


def _layers_per_page(counts: dict[PagedSpec, int], dtype: CacheDtype) -> dict[PagedSpec, int]:
    """Return how many layers of each spec share a page, for the largest page that holds the least padding."""
    shapes = {spec: spec.page_shape(1, dtype) for spec in counts}
    sizes = {spec: each.heads * each.head_size * (1 if each.latent else 2) for spec, each in shapes.items()}

    def cost(page: int) -> tuple[int, int]:
        tables = {spec: -(-count // (page // sizes[spec])) for spec, count in counts.items()}
        # Padding matters less in a window, whose pages don't grow with the context.
        return sum(count * page * (1 if spec.window else 8) for spec, count in tables.items()), -page

    candidates = {sizes[spec] * layers for spec, count in counts.items() for layers in range(1, count + 1)}
    page = min((page for page in candidates if page >= max(sizes.values())), key=cost)
    return {spec: min(count, page // sizes[spec]) for spec, count in counts.items()}


class CacheLayout:
    """Assigns a model's layers to groups and page tables.

    The back ends allocate and address the cache by it, and the engine's cache manager fills its page tables.
    `first_table` lets a draft model's page tables follow the target model's in the same batch.
    """

    def __init__(self, specs: Sequence[LayerSpec], dtype: CacheDtype, first_table: int = 0) -> None:
        self.specs, self.dtype = tuple(specs), dtype
        layers_by_spec: defaultdict[PagedSpec, list[int]] = defaultdict(list)
        for layer, spec in enumerate(specs):
            if isinstance(spec, PagedSpec):
                layers_by_spec[spec].append(layer)
        # The scheduler counts tokens in pages, so an encoder, which keeps nothing, gets the smallest there
        # are.
        if not layers_by_spec:
            layers_by_spec[AttentionSpec(1, 2)].append(0)
        layers_per_page = _layers_per_page({spec: len(each) for spec, each in layers_by_spec.items()}, dtype)

        self.groups: list[CacheGroup] = []
        self.addresses: dict[int, LayerAddress] = {}
        self.group_of: dict[int, CacheGroup] = {}
        for spec, layers in layers_by_spec.items():
            per_page = layers_per_page[spec]
            tables = range(first_table, first_table + -(-len(layers) // per_page))
            self.groups.append(CacheGroup(spec, spec.page_shape(per_page, dtype), len(layers), tables))
            for index, layer in enumerate(layers):
                self.addresses[layer] = LayerAddress(tables[index // per_page], index % per_page)
                self.group_of[layer] = self.groups[-1]
            first_table = tables.stop
        for layer, spec in enumerate(specs):
            if isinstance(spec, SharedSpec):
                self.addresses[layer], self.group_of[layer] = (
                    self.addresses[spec.layer],
                    self.group_of[spec.layer],
                )
        self.num_tables = sum(len(group.tables) for group in self.groups)
        # A page is as large as the largest of these, and holds any one of them.
        self.page_shapes = list(dict.fromkeys(group.shape for group in self.groups))

        self.recurrent = {layer: spec for layer, spec in enumerate(specs) if isinstance(spec, RecurrentSpec)}
        # With recurrent layers, one more table follows the page tables. It holds each step's `state_plan`.
        self.state_table = first_table if self.recurrent else None
        self.end_table = first_table + bool(self.recurrent)

    def state_floats(self, shard: Shard) -> int:
        """Return the size of one rank's part of a state."""
        return sum(RecurrentShard(spec, shard).floats for spec in self.recurrent.values())

    def visible_entries(self, start: int, end: int) -> list[tuple[slice, slice]]:
        """Return the page-table entries that the positions from `start` to `end` read or write.

        There is one index into `Batch.page_tables[slot]` for each group, and one for any state table.
        Other entries may name any page.
        """
        entries = []
        for group in self.groups:
            first = max(0, start + 1 - group.spec.window) // PAGE_SIZE if group.spec.window else 0
            entries.append((slice(group.tables.start, group.tables.stop), slice(first, pages_for(end))))
        if self.state_table is not None:
            entries.append((slice(self.state_table, self.state_table + 1), slice(PLAN_SIZE)))
        return entries
