"""The pool of KV cache pages that all groups of layers draw on."""

import itertools
from collections import OrderedDict

from isoserve.engine.kv_cache.prefix_tree import Block, PrefixTree


class PagePool:
    """Hands out pages as reference-counted blocks, and evicts cached blocks when it has no other pages.

    The cache manager has one pool for each shard of the cache. There is one shard unless decode context
    parallelism divides the cache, and a pool's pages are the numbers that equal `shard` modulo `num_shards`.

    Cached blocks that no sequence holds are evicted least recently used first, with one exception. A long
    sequence's sliding window passes over many blocks that are seldom used again. Those wait in a queue of
    their own, which goes first whenever it is the longer one, so they can't flush the whole cache.
    """

    def __init__(self, tree: PrefixTree, num_pages: int, shard: int = 0, num_shards: int = 1) -> None:
        self._tree = tree
        # Pages that no sequence holds, including those of cached blocks.
        self.num_free_pages = num_pages
        # Pages that have been used and hold nothing of value.
        self.empty_pages: list[int] = []
        self._untouched_pages = iter(range(shard, num_pages * num_shards, num_shards))
        # Both map a block to the time of its release, oldest first.
        self._evictable: OrderedDict[Block, int] = OrderedDict()
        self._evictable_early: OrderedDict[Block, int] = OrderedDict()
        self._clock = itertools.count()

    def allocate(self, group: int, num_pages: int) -> Block:
        """Return a block to write. The caller has checked `num_free_pages`."""
        empty = self.empty_pages
        # The system commits a page's memory when it is first touched, so used pages go first.
        if len(empty) < num_pages:
            empty += itertools.islice(self._untouched_pages, num_pages - len(empty))
        while len(empty) < num_pages:
            self._evict()
        block = Block(tuple(empty[-num_pages:]), group)
        del empty[-num_pages:]
        self.num_free_pages -= num_pages
        return block

    def hold(self, block: Block) -> None:
        """Add a reference to a published block, which protects it from eviction."""
        if not block.ref_count:
            self.num_free_pages -= len(block.pages)
            if self._evictable.pop(block, None) is None:
                del self._evictable_early[block]
        block.ref_count += 1

    def release(self, block: Block, evict_early: bool = False) -> None:
        """Drop a reference. A published block stays in the prefix cache until it is evicted."""
        block.ref_count -= 1
        if block.ref_count:
            return
        self.num_free_pages += len(block.pages)
        if block.node is None:
            self.empty_pages += block.pages
        else:
            (self._evictable_early if evict_early else self._evictable)[block] = next(self._clock)

    @property
    def num_evictable_blocks(self) -> int:
        return len(self._evictable) + len(self._evictable_early)

    def evict(self, block: Block) -> None:
        """Take a published block that no sequence holds out of the prefix cache."""
        if self._evictable.pop(block, None) is None:
            del self._evictable_early[block]
        self._tree.remove(block)
        self.empty_pages += block.pages

    def evict_all(self) -> None:
        while self._evictable or self._evictable_early:
            self._evict()

    def _evict(self) -> None:
        queue, early = self._evictable, self._evictable_early
        if early and (len(early) > len(queue) or next(iter(early.values())) < next(iter(queue.values()))):
            queue = early
        self.evict(next(iter(queue)))
