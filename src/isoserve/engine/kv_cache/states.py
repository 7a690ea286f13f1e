"""The states of a model's recurrent layers: one for each running sequence, and the rest for snapshots."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from isoserve.backends.recurrent import MAX_SNAPSHOTS, NO_STATE, StateAt, state_plan
from isoserve.config import PAGE_SIZE
from isoserve.engine.kv_cache.page_pool import PagePool
from isoserve.engine.kv_cache.prefix_tree import Block, Node, PrefixTree
from isoserve.engine.sequence import Sequence

STATES_PER_SEQUENCE = 2
"""Between steps a sequence holds at most its own state and the snapshot that it resumes from."""

# On the next turn a chat template may rewrite this many tokens at the end of a prompt, such as `<think>`.
_REWRITTEN_TOKENS = 8
# A long prompt leaves a snapshot after each such number of blocks, for requests that branch off it later.
_PERIODIC_BLOCKS = 16
# Where a prompt left the cached tree, a snapshot must save more than this many blocks.
_MIN_BRANCH_BLOCKS = 2


class Snapshot(NamedTuple):
    """A snapshot after the first `num_blocks` blocks of a sequence."""

    num_blocks: int
    state: Block


@dataclass(slots=True)
class _Holding:
    """The states of one sequence."""

    # The state that its next step starts from, and how many tokens that has seen. It is None at the start.
    source: Block | None = None
    position: int = 0
    own: Block | None = None
    # The numbers of blocks after which other requests are known to branch off.
    branches: set[int] = field(default_factory=set)
    # What the planned step will have written.
    planned_position: int = 0
    planned_snapshots: list[Snapshot] = field(default_factory=list)
    # The latest snapshot within the reply, which the next one replaces. The sequence doesn't hold it.
    reply_snapshot: Snapshot | None = None


def shared_blocks(sequence: Sequence, other: Sequence, start: int, end: int) -> int:
    """Return the first block from `start` to `end` that differs, or that `other` can't reuse."""
    end = min(end, other.first_logits_position // PAGE_SIZE, len(sequence.token_ids) // PAGE_SIZE)
    if end <= start or sequence.block_token_ids(start) != other.block_token_ids(start):
        return start
    window = slice(start * PAGE_SIZE, end * PAGE_SIZE)
    differences = np.flatnonzero(np.not_equal(sequence.token_ids[window], other.token_ids[window]))
    return start + int(differences[0]) // PAGE_SIZE if len(differences) else end


class StateManager:
    """Hands out states, and decides where a sequence leaves snapshots. Only `CacheManager` changes it.

    A snapshot is a block of one more group in the prefix tree, and a cache hit must end at one. It can weigh
    as much as thousands of tokens of pages, so there are few: where requests branch, near the end of a
    prompt, at the end of a reply, and now and then in a long prompt. No choice here can change a reply.

    The engine runs no more sequences than it has `STATES_PER_SEQUENCE` states for, so only snapshots can
    find the pool empty.
    """

    def __init__(self, tree: PrefixTree, group: int, num_states: int) -> None:
        self.group, self.num_states, self.pool = group, num_states, PagePool(tree, num_states)
        self.holdings: dict[Sequence, _Holding] = {}

    def _holding(self, sequence: Sequence) -> _Holding:
        if sequence not in self.holdings:
            self.holdings[sequence] = _Holding()
        return self.holdings[sequence]

    def position(self, sequence: Sequence) -> int:
        return self._holding(sequence).position

    def resume(self, sequence: Sequence, snapshot: Block, position: int) -> None:
        """Start the sequence's next step from a published snapshot."""
        self.pool.hold(snapshot)
        holding = self._holding(sequence)
        self._release_source(holding)
        holding.source, holding.position = snapshot, position

    def restore(self, sequence: Sequence, node: Node, position: int) -> Block | None:
        """Resume from the node's snapshot.

        If it has none, publish one and return it for the caller to fill.
        """
        if cached := node.blocks[self.group]:
            self.resume(sequence, cached, position)
            return None
        holding = self._holding(sequence)
        self._release_source(holding)
        state = node.blocks[self.group] = self.pool.allocate(self.group, 1)
        state.node, holding.source, holding.position = node, state, position
        return state

    def allocate(self, sequence: Sequence) -> None:
        holding = self._holding(sequence)
        holding.own = holding.own or self.pool.allocate(self.group, 1)

    def expect_branch(self, sequence: Sequence, num_blocks: int) -> None:
        """Note that another request is waiting to resume after the sequence's first `num_blocks` blocks."""
        self._holding(sequence).branches.add(num_blocks)

    def expect_later_branch(self, sequence: Sequence, num_blocks: int) -> None:
        """Note that the sequence leaves the cached tree there, so that later requests may well do too."""
        if num_blocks - self.position(sequence) // PAGE_SIZE > _MIN_BRANCH_BLOCKS:
            self.expect_branch(sequence, num_blocks)

    def plan(self, sequence: Sequence, start: int, known_end: int, end: int) -> list[int]:
        """Return the `state_plan` for a span whose tokens from `known_end` on are drafts.

        Call it once every sequence of the step has its own state, since it takes what is left for snapshots.
        """
        holding = self.holdings[sequence]
        assert holding.own and not holding.planned_snapshots
        holding.planned_position = known_end
        if sequence.uses_prefix_cache:
            wanted = self._wanted_snapshots(sequence, holding.position // PAGE_SIZE, known_end // PAGE_SIZE)
            for num_blocks in wanted[: min(MAX_SNAPSHOTS, self.pool.num_free_pages)]:
                holding.planned_snapshots.append(Snapshot(num_blocks, self.pool.allocate(self.group, 1)))
        return state_plan(
            start,
            end,
            StateAt(holding.source.pages[0] if holding.source else NO_STATE, holding.position),
            StateAt(holding.own.pages[0], known_end),
            [
                StateAt(state.pages[0], num_blocks * PAGE_SIZE)
                for num_blocks, state in holding.planned_snapshots
            ],
        )

    def commit(self, sequence: Sequence, nodes: list[Node]) -> list[Snapshot]:
        """Record that the planned step has run, and publish its snapshots. Return the ones of lasting use."""
        holding, lasting = self._holding(sequence), []
        if holding.planned_position <= holding.position:
            return []
        self._release_source(holding)
        holding.source, holding.position = holding.own, holding.planned_position
        for snapshot in holding.planned_snapshots:
            num_blocks, state = snapshot
            node, in_reply = nodes[num_blocks - 1], num_blocks * PAGE_SIZE > sequence.num_prompt_tokens
            is_lasting = num_blocks in (*holding.branches, *self._prompt_ends(sequence))
            if node.blocks[self.group] is None:
                node.blocks[self.group], state.node = state, node
                if is_lasting:
                    lasting.append(snapshot)
                elif in_reply:
                    self._replace_reply_snapshot(holding, snapshot)
            self.pool.release(state, evict_early=not (is_lasting or in_reply))
        holding.planned_snapshots = []
        return lasting

    def reply_snapshot(self, sequence: Sequence) -> Snapshot | None:
        """Return the latest snapshot within the sequence's reply, unless it has been evicted."""
        snapshot = self._holding(sequence).reply_snapshot
        return snapshot if snapshot and snapshot.state.node else None

    def free(self, sequence: Sequence) -> None:
        if holding := self.holdings.pop(sequence, None):
            self._release_source(holding)
            for state in (holding.own, *(snapshot.state for snapshot in holding.planned_snapshots)):
                if state:
                    self.pool.release(state)

    def _release_source(self, holding: _Holding) -> None:
        if holding.source and holding.source is not holding.own:
            self.pool.release(holding.source)
        holding.source = None

    def _replace_reply_snapshot(self, holding: _Holding, snapshot: Snapshot) -> None:
        previous, holding.reply_snapshot = holding.reply_snapshot, snapshot
        if previous and previous.state.node and not previous.state.ref_count:
            self.pool.evict(previous.state)

    @staticmethod
    def _prompt_ends(sequence: Sequence) -> tuple[int, int]:
        """Return the whole blocks before the tokens that a template may rewrite, and in the whole prompt."""
        length = sequence.num_prompt_tokens
        return (length - _REWRITTEN_TOKENS) // PAGE_SIZE, length // PAGE_SIZE

    def _wanted_snapshots(self, sequence: Sequence, first: int, last: int) -> list[int]:
        """Return the numbers of blocks above `first` and up to `last` that deserve one, most useful first."""
        if first == last:
            return []
        prompt_ends = self._prompt_ends(sequence)
        in_prompt = min(last, prompt_ends[1])
        periodic = range(in_prompt - in_prompt % _PERIODIC_BLOCKS, first, -_PERIODIC_BLOCKS)
        wanted = [
            *sorted(self.holdings[sequence].branches),
            *prompt_ends,
            *[last] * (last > in_prompt),
            *periodic,
        ]
        return [num_blocks for num_blocks in dict.fromkeys(wanted) if first < num_blocks <= last]
