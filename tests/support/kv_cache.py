"""Builds cache managers that have no model, and checks their bookkeeping."""

from collections import Counter

from isoserve.backends.cache_layout import AttentionSpec, CacheLayout
from isoserve.backends.recurrent import RecurrentSpec
from isoserve.config import PAGE_SIZE
from isoserve.engine.kv_cache.prefix_tree import Node

# The window of each layer, where 0 is full attention. Windows lie on both sides of a page.
# None is a recurrent layer.
MODELS = {
    "full": [0, 0],
    "window": [17, 17],
    "mixed": [20, 20, 0],
    "three groups": [1, 1, 0, 0, 33, 33, 33, 33],
}
HYBRID_MODELS = {"hybrid": [None, 0], "hybrid with a window": [20, None, 0]}


def layout_of(windows, first_table=0):
    return CacheLayout(
        [
            RecurrentSpec("convolution", 2, 1) if window is None else AttentionSpec(1, 2, window)
            for window in windows
        ],
        "float32",
        first_table,
    )


def published_pages(cache):
    blocks = (
        block
        for node in cache.tree.nodes.values()
        for block in node.blocks[: len(cache.layout.groups)]
        if block
    )
    return {page for block in blocks for page in block.pages}


def check_states(states):
    """Checks the counts of the recurrent states, and returns all that are held or cached."""
    pool = states.pool
    held = Counter(state for each in states.holdings.values() for state in {each.own, each.source} if state)
    assert all(state.ref_count == count for state, count in held.items())
    assert pool.num_free_pages == states.num_states - len(held), "a state has leaked"
    known = [*held, *pool._evictable, *pool._evictable_early]
    numbers = [state.pages[0] for state in known] + pool.empty_pages
    assert len(set(numbers)) == len(numbers), "a state is in two places"
    return known


def check_bookkeeping(cache):
    """Checks that each page has one place, each count is right, and no window holds more than it needs."""
    held = Counter()
    for allocation in cache.allocations.values():
        for group, blocks in zip(cache.layout.groups, allocation.blocks, strict=True):
            held.update(blocks.values())
            if group.spec.window and blocks:
                oldest = allocation.num_computed_tokens - min(blocks) * PAGE_SIZE
                assert oldest < group.spec.window + 2 * PAGE_SIZE, "a window holds a block that it has passed"
    assert all(block.ref_count == count for block, count in held.items())
    assert all(count == 1 or block.node for block, count in held.items()), "an unpublished block is shared"

    evictable = [block for pool in cache.pools for block in (*pool._evictable, *pool._evictable_early)]
    assert not any(block.ref_count for block in evictable)
    pages = [page for block in (*held, *evictable) for page in block.pages]
    pages += [page for pool in cache.pools for page in pool.empty_pages]
    assert len(set(pages)) == len(pages), "a page is in two places"
    num_held_pages = sum(len(block.pages) for block in held)
    assert cache.num_free_pages == cache.num_pages - num_held_pages, "a page has leaked"

    nodes = cache.tree.nodes.values()
    in_tree = {block for node in nodes for block in node.blocks if block}
    states = check_states(cache.states) if cache.states else []
    assert in_tree == {block for block in (*held, *evictable, *states) if block.node}
    children = Counter(node.key[0] for node in nodes if isinstance(node.key[0], Node))
    assert children.keys() <= set(nodes), "a node has lost its parent"
    assert all(node.num_children == children[node] for node in nodes)
    assert all(node.num_children or any(node.blocks) for node in nodes), "a node leads to no block"
