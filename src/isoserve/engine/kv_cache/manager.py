"""The cache manager, which owns every page of one model's KV cache."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.cache_layout import CacheLayout
from isoserve.config import PAGE_SIZE, pages_for
from isoserve.engine.kv_cache.layer_specs import max_blocks_held, num_lookback_blocks
from isoserve.engine.kv_cache.page_pool import PagePool
from isoserve.engine.kv_cache.prefix_tree import Block, Key, Node, PrefixTree
from isoserve.engine.kv_cache.prompt_logprobs import load_prompt_logprobs, store_prompt_logprobs
from isoserve.engine.kv_cache.states import Snapshot, StateManager, shared_blocks
from isoserve.engine.sequence import Sequence

# A chat template may rewrite the last few tokens of a prompt on the next turn.
_REWRITTEN_BLOCKS = 2


@dataclass(slots=True)
class Allocation:
    """What one sequence holds in the cache."""

    # By group, the blocks by their index in the sequence. Blocks that a window has passed are absent.
    blocks: list[dict[int, Block]]
    # The index after the last allocated block, which is the same in every group.
    num_blocks: int = 0
    num_computed_tokens: int = 0
    # The prefix tree's node for each full block, if the sequence uses the prefix cache.
    nodes: list[Node] = field(default_factory=list)
    # How many blocks of its tokens other sequences had put in the tree, whether or not it could use them.
    num_matched_blocks: int = 0
    # How many leading entries of the batch's page tables are up to date.
    num_copied_blocks: int = 0


class CacheManager:
    """Allocates, shares and frees the blocks of each sequence, for every group of layers.

    The scheduler asks it how much of a prompt is cached and whether a step fits, and the runner has it fill
    the batch's page tables. In each step a sequence goes through `attach_cached_prefix` (while it is in its
    prompt), `allocate`, `copy_page_tables`, `plan_states` and `commit`. A draft model has a manager of its
    own.

    A sliding-window group gives back each block that its window has passed. The other blocks keep their
    indices, so attention's stripes don't move. Block `i` lies in shard `i mod num_shards`.
    """

    def __init__(
        self,
        layout: CacheLayout,
        num_blocks: int,
        max_step_tokens: int,
        num_shards: int = 1,
        num_states: int = 0,
    ) -> None:
        """The pool has the memory of `num_blocks` blocks for every group, and the groups share it freely."""
        self.layout, self.num_pages = layout, num_blocks * layout.num_tables
        self._num_shards, self._num_states = num_shards, num_states
        # These three are by group.
        self._pages_per_block = [len(group.tables) for group in layout.groups]
        self._lookbacks = [num_lookback_blocks(group.spec) for group in layout.groups]
        self._max_blocks = [max_blocks_held(group.spec, max_step_tokens) for group in layout.groups]
        self._shortest_lookback = min(self._lookbacks)
        self.clear()

    def clear(self) -> None:
        """Forget every sequence and cached block. This is safe even after an interrupted call."""
        shards = self._num_shards
        num_groups, recurrent = len(self.layout.groups), bool(self.layout.recurrent)
        self.tree = PrefixTree(num_groups + recurrent)
        self.states = StateManager(self.tree, num_groups, self._num_states) if recurrent else None
        self.pools = [PagePool(self.tree, self.num_pages // shards, shard, shards) for shard in range(shards)]
        self.allocations: dict[Sequence, Allocation] = {}

    def reset_prefix_cache(self) -> None:
        """Evict every cached block. The caller has freed all sequences."""
        for pool in self.pools:
            pool.evict_all()
        if self.states:
            self.states.pool.evict_all()

    @property
    def num_free_pages(self) -> int:
        """The pages that no sequence holds, including those that hold cached blocks."""
        return sum([pool.num_free_pages for pool in self.pools])

    @property
    def usage(self) -> float:
        return 1 - self.num_free_pages / self.num_pages

    def attach_cached_prefix(self, sequence: Sequence, max_tokens: int) -> int:
        """Attach the cached blocks that continue this sequence, up to `max_tokens` tokens in all.

        Return how many of its tokens are in the cache afterwards. This is the first call for a sequence, and
        later calls pick up what other sequences have computed since.
        """
        allocation = self.allocations.get(sequence)
        if allocation is None:
            allocation = self.allocations[sequence] = Allocation([{} for _ in self._lookbacks])
        if not self.can_attach(sequence, max_tokens):
            return allocation.num_computed_tokens
        nodes = self._find_hit(sequence, max_tokens)
        start, end = allocation.num_blocks, allocation.num_blocks + len(nodes)
        if self.states:
            if nodes and (snapshot := nodes[-1].blocks[-1]):
                self.states.resume(sequence, snapshot, end * PAGE_SIZE)
            self.states.expect_later_branch(sequence, allocation.num_matched_blocks)
        if not nodes:
            return allocation.num_computed_tokens
        allocation.nodes += nodes
        allocation.num_blocks, allocation.num_computed_tokens = end, end * PAGE_SIZE
        for group, blocks in enumerate(allocation.blocks):
            for index in range(max(start, end - self._lookbacks[group]), end):
                block = allocation.nodes[index].blocks[group]
                assert block is not None
                self.pools[index % self._num_shards].hold(block)
                blocks[index] = block
        self._release_passed_blocks(sequence, start, end)
        return allocation.num_computed_tokens

    def can_attach(self, sequence: Sequence, max_tokens: int) -> bool:
        """Return whether the sequence could take its next block from the prefix cache, were it there."""
        allocation = self.allocations[sequence]
        return (
            sequence.uses_prefix_cache
            and allocation.num_blocks == len(allocation.nodes)
            and (allocation.num_blocks + 1) * PAGE_SIZE <= max_tokens
        )

    def next_block_key(self, sequence: Sequence) -> Key:
        """Return the key of the sequence's first unpublished block."""
        nodes = self.allocations[sequence].nodes
        return sequence.block_key(nodes[-1] if nodes else sequence.root, len(nodes))

    def awaited_block_keys(self, sequence: Sequence, max_tokens: int) -> Iterator[Key]:
        """Yield the keys of the blocks that the sequence should wait for if another is computing one of them.

        That is its next block. With recurrent layers it can't follow the other block by block, but only
        jump to a snapshot, so it also waits for each later block that they are known to share.
        """
        if not self.can_attach(sequence, max_tokens):
            return
        yield (key := self.next_block_key(sequence))
        for index in range(
            self.allocations[sequence].num_blocks + 1, max_tokens // PAGE_SIZE if self.states else 0
        ):
            if (node := self.tree.find(key)) is None:
                return
            yield (key := sequence.block_key(node, index))

    def expect_branches(self, sequence: Sequence, num_tokens: int, others: Iterable[Sequence]) -> None:
        """Ask for a snapshot wherever one of the `others` branches off the sequence's next `num_tokens`."""
        computed = self.allocations[sequence].num_computed_tokens
        start, end = computed // PAGE_SIZE, (computed + num_tokens) // PAGE_SIZE
        if not (self.states and sequence.uses_prefix_cache and start < end):
            return
        for other in others:
            is_behind = other is not sequence and other.num_computed_tokens < end * PAGE_SIZE
            if is_behind and other.uses_prefix_cache and other.root == sequence.root:
                # Only this chunk is compared. At worst that wastes a snapshot.
                branch = shared_blocks(sequence, other, start, end + 1)
                if max(start, other.num_computed_tokens // PAGE_SIZE) < branch <= end:
                    self.states.expect_branch(sequence, branch)

    def attach_cached_prompt_logprobs(self, sequence: Sequence) -> Key | None:
        """Extend the sequence's prompt logprobs from the cache. Return the first block that lacks them."""
        return load_prompt_logprobs(sequence, self.tree) if sequence.uses_prefix_cache else None

    def can_admit(self, sequence: Sequence) -> bool:
        """Return whether the free pages are enough to compute all the tokens that the sequence has now."""
        allocation, shards = self.allocations[sequence], self._num_shards
        start, num_full_blocks = allocation.num_blocks, allocation.num_computed_tokens // PAGE_SIZE
        ends = [
            min(pages_for(len(sequence.token_ids)), max(0, num_full_blocks - lookback) + max_blocks)
            for lookback, max_blocks in zip(self._lookbacks, self._max_blocks, strict=True)
        ]
        for shard, pool in enumerate(self.pools):
            first, num_pages = start + (shard - start) % shards, 0
            for end, pages_per_block in zip(ends, self._pages_per_block, strict=True):
                num_pages += pages_per_block * len(range(first, end, shards))
            if num_pages > pool.num_free_pages:
                return False
        return True

    def max_allocatable_tokens(self, sequence: Sequence) -> int:
        """Return the largest `num_tokens` for which `allocate` would succeed."""
        start, shards = self.allocations[sequence].num_blocks, self._num_shards
        num_new_blocks = min(
            [
                (shard - start) % shards + pool.num_free_pages // self.layout.num_tables * shards
                for shard, pool in enumerate(self.pools)
            ]
        )
        return (start + num_new_blocks) * PAGE_SIZE

    def allocate(self, sequence: Sequence, num_tokens: int) -> bool:
        """Make room for the sequence to reach `num_tokens` tokens, or return False and change nothing."""
        allocation = self.allocations[sequence]
        fits_already = num_tokens <= allocation.num_blocks * PAGE_SIZE
        if not fits_already and num_tokens > self.max_allocatable_tokens(sequence):
            return False
        if self.states:
            self.states.allocate(sequence)
        if fits_already:
            return True
        start, allocation.num_blocks = allocation.num_blocks, pages_for(num_tokens)
        for group, blocks in enumerate(allocation.blocks):
            num_pages = self._pages_per_block[group]
            for index in range(start, allocation.num_blocks):
                blocks[index] = self.pools[index % self._num_shards].allocate(group, num_pages)
        return True

    def copy_page_tables(self, sequence: Sequence, page_tables: NDArray[np.int32]) -> None:
        """Bring the sequence's slot of `Batch.page_tables` up to date.

        The entries of blocks that a window has passed are left as they are, since no kernel reads them.
        """
        allocation = self.allocations[sequence]
        end = allocation.num_blocks
        if allocation.num_copied_blocks == end:
            return
        for group, blocks in zip(self.layout.groups, allocation.blocks, strict=True):
            start, tables = max(allocation.num_copied_blocks, end - len(blocks)), group.tables
            entries = page_tables[sequence.slot, tables.start : tables.stop, start:end]
            entries.T[:] = [blocks[index].pages for index in range(start, end)]
        allocation.num_copied_blocks = end

    def plan_states(
        self, sequence: Sequence, start: int, known_end: int, end: int, page_tables: NDArray[np.int32]
    ) -> None:
        """Fill in the slot's state table for a span whose tokens from `known_end` on are drafts."""
        if self.states:
            plan = self.states.plan(sequence, start, known_end, end)
            page_tables[sequence.slot, self.layout.state_table, : len(plan)] = plan

    def page_of_state(self, state: Block) -> int:
        """Return the number by which a program's `read_pages` and `write_pages` know a state."""
        return self.num_pages + state.pages[0]

    def pages_of(self, sequence: Sequence, index: int) -> list[int]:
        """Return the pages of the sequence's block `index` in all groups, or none if a window has left it."""
        groups = self.allocations[sequence].blocks
        if any(index not in blocks for blocks in groups):
            return []
        return [page for blocks in groups for page in blocks[index].pages]

    def commit(self, sequence: Sequence, num_computed_tokens: int) -> list[Snapshot]:
        """Record that this many accepted tokens are in the cache. Rejected draft tokens must not count.

        Publish the blocks that have become full, and give back those that a window has passed. Return
        the new snapshots that are worth keeping on disk.
        """
        allocation = self.allocations[sequence]
        start, end = allocation.num_computed_tokens // PAGE_SIZE, num_computed_tokens // PAGE_SIZE
        allocation.num_computed_tokens = num_computed_tokens
        if start < end:
            if sequence.uses_prefix_cache:
                self._publish(sequence, start, end)
                if sequence.prompt_logprobs:
                    store_prompt_logprobs(sequence, allocation.nodes, start)
            self._release_passed_blocks(sequence, start, end)
        return self.states.commit(sequence, allocation.nodes) if self.states else []

    def free(self, sequence: Sequence) -> None:
        """Give back all that the sequence holds. Its published blocks stay in the prefix cache."""
        allocation = self.allocations.pop(sequence, None)
        if allocation is None:
            return
        if self.states:
            self.states.free(sequence)
        # The last block goes first, so that a prefix outlives its continuations.
        for index in reversed(range(allocation.num_blocks)):
            for blocks in allocation.blocks:
                if index in blocks:
                    self.pools[index % self._num_shards].release(blocks[index])

    def _find_hit(self, sequence: Sequence, max_tokens: int) -> list[Node]:
        """Return the longest run of nodes after the sequence's own that every group can continue from."""
        allocation, max_blocks = self.allocations[sequence], max_tokens // PAGE_SIZE
        parent = allocation.nodes[-1] if allocation.nodes else sequence.root
        nodes: list[Node] = []
        num_usable = earliest_end = 0
        for index in range(allocation.num_blocks, max_blocks):
            node = self.tree.find(sequence.block_key(parent, index))
            if node is None:
                break
            nodes.append(parent := node)
            if None in node.blocks[: len(self._lookbacks)]:
                # A hit must end so far past an evicted block that its group doesn't look back to it.
                for block, lookback in zip(node.blocks, self._lookbacks, strict=False):
                    if block is None:
                        earliest_end = max(earliest_end, index + 1 + lookback)
            elif index + 1 >= earliest_end and (not self.states or node.blocks[-1]):
                num_usable = len(nodes)
        if nodes:
            allocation.num_matched_blocks = allocation.num_blocks + len(nodes)
        return nodes[:num_usable]

    def _publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Put these full blocks in the prefix tree. Where an equal block is there, switch to that one."""
        allocation = self.allocations[sequence]
        nodes = allocation.nodes
        for index in range(start, end):
            nodes.append(
                self.tree.find_or_add(sequence.block_key(nodes[-1] if nodes else sequence.root, index))
            )
        for group, blocks in enumerate(allocation.blocks):
            for index in range(start, end):
                node, own = nodes[index], blocks[index]
                if cached := node.blocks[group]:
                    pool = self.pools[index % self._num_shards]
                    pool.hold(cached)
                    pool.release(own)
                    blocks[index] = cached
                    allocation.num_copied_blocks = min(allocation.num_copied_blocks, index)
                else:
                    node.blocks[group], own.node = own, node

    def _release_passed_blocks(self, sequence: Sequence, start: int, end: int) -> None:
        """Give back the blocks that the windows left as the sequence went from block `start` to block `end`.

        Later requests are likely to resume where this one left the tree (after a shared system prompt) and
        near the end of its prompt (the next turn of a chat). Blocks that serve neither are evicted early.
        """
        if end <= self._shortest_lookback:
            return
        allocation = self.allocations[sequence]
        branch, prompt_end = allocation.num_matched_blocks, sequence.num_prompt_tokens // PAGE_SIZE
        for blocks, lookback in zip(allocation.blocks, self._lookbacks, strict=True):
            for index in range(max(0, start - lookback), end - lookback):
                if block := blocks.pop(index, None):
                    likely_reused = (
                        branch - lookback <= index < branch
                        or prompt_end - _REWRITTEN_BLOCKS - lookback <= index < prompt_end
                    )
                    self.pools[index % self._num_shards].release(block, evict_early=not likely_reused)
