"""Which blocks a sequence must hold for each kind of layer.

Models declare their layers' specs with the classes in `backends/cache_layout.py`. This file turns a spec into
the rule that the cache manager and the start-up sizing both follow.
"""

import sys

from isoserve.backends.cache_layout import CacheLayout, PagedSpec
from isoserve.config import PAGE_SIZE, pages_for

EVERY_BLOCK = sys.maxsize


def num_lookback_blocks(spec: PagedSpec) -> int:
    """Return how many full blocks a layer needs before the block that is being written.

    A sequence holds these blocks, and a prefix-cache hit must find them. It holds at least one, because that
    block keeps the sequence's last node in the prefix tree.
    """
    return max(1, pages_for(spec.window - 1)) if spec.window else EVERY_BLOCK


def max_blocks_held(spec: PagedSpec, max_step_tokens: int) -> int:
    """Return the most blocks that one sequence holds for a layer during a step, however long it is."""
    # The step may start at the last position of a block.
    return num_lookback_blocks(spec) + pages_for(PAGE_SIZE - 1 + max_step_tokens)


def max_pages_held(layout: CacheLayout, num_tokens: int, max_step_tokens: int, num_shards: int = 1) -> int:
    """Return the most pages that a sequence of this length holds in one shard of the cache."""
    num_pages = 0
    for group in layout.groups:
        num_blocks = min(pages_for(num_tokens), max_blocks_held(group.spec, max_step_tokens))
        num_pages += len(group.tables) * -(-num_blocks // num_shards)
    return num_pages
