"""A request's state inside the engine, and its share of one step."""

import time
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from isoserve.backends.base import Adapter
from isoserve.config import PAGE_SIZE
from isoserve.engine.kv_cache.prefix_tree import Key, Node, Root
from isoserve.engine.pooling import PooledRows
from isoserve.engine.sequence_images import ImageRules, SequenceImages
from isoserve.request import Logprobs, Request

if TYPE_CHECKING:
    from isoserve.engine.constraints import Constraint


class Sequence:
    """The tokens and progress of one request. The scheduler creates it, and the engine appends its tokens.

    It has no pages of its own: the cache manager tracks those.
    """

    def __init__(
        self,
        request: Request,
        order: tuple[int, int],
        adapter: Adapter | None = None,
        image_rules: ImageRules | None = None,
    ) -> None:
        # `order` is the priority and then the arrival number. The lowest goes first.
        self.request, self.order, self.adapter = request, order, adapter
        self.root = Root(request.cache_salt, request.adapter)
        self.uses_prefix_cache = False
        self.images: SequenceImages | None = None
        if request.images:
            assert image_rules, "images need a vision tower"
            self.images = SequenceImages(request.images, request.cache_salt, image_rules)
        self.num_prompt_tokens = len(request.prompt)
        self.max_num_tokens = self.num_prompt_tokens + request.sampling.max_tokens
        self.stop_token_ids = frozenset(request.sampling.stop_token_ids)
        # The prompt and the reply so far, and how many of them have their keys and values in the cache.
        self.token_ids = array("i", request.prompt + request.output)
        self.num_computed_tokens = 0
        # Its row in the batch's tables while it runs, and how many of its tokens have been copied there.
        self.slot: int | None = None
        self.num_copied_tokens = 0
        self.constraint: Constraint | None = None
        # While this is set, the sequence keeps its slot and its pages but sits out each step.
        self.waits_for_mask = False
        self.was_preempted = False

        # None if the request doesn't ask for prompt logprobs, or if they have been sent.
        wants_prompt_logprobs = request.sampling.prompt_logprobs is not None and not request.output
        self.prompt_logprobs: list[Logprobs] | None = [] if wants_prompt_logprobs else None
        # The next block to look up cached prompt logprobs for, and its parent in the prefix tree.
        self.prompt_logprobs_cursor: tuple[int, Node | Root] = 0, self.root
        self.pooled_rows = PooledRows(request.pooling.mode, len(request.prompt)) if request.pooling else None
        # The first output reports the prompt logprobs, the prefix-cache hit and the time in the queue.
        self.sent_first_output = False
        self.num_cached_tokens = 0
        self.arrival_time = time.monotonic()
        self.queued_seconds: float | None = None

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed. Nothing from there on can be a cache hit."""
        if self.pooled_rows:
            return self.pooled_rows.next_position
        return len(self.token_ids) - 1 if self.prompt_logprobs is None else len(self.prompt_logprobs)

    def fit_chunk(self, num_tokens: int) -> int:
        """Return the length of the next chunk, which images may move away from `num_tokens`."""
        return self.images.fit_chunk(self.num_computed_tokens, num_tokens) if self.images else num_tokens

    def block_token_ids(self, index: int) -> bytes:
        """Return the token ids of block `index`, as the prefix cache compares them in memory and on disk.

        The digests of any images in the block follow them.
        """
        ids = self.token_ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE].tobytes()
        return ids + self.images.block_digests.get(index, b"") if self.images else ids

    def block_key(self, parent: Node | Root, index: int) -> Key:
        """Return the prefix tree's key for block `index`, given the node of the block before it."""
        return parent, self.block_token_ids(index)


@dataclass(slots=True)
class Span:
    """A sequence's rows in one step: `num_tokens` known tokens from position `start`, then draft tokens."""

    sequence: Sequence
    start: int
    num_tokens: int
    draft_token_ids: list[int] = field(default_factory=list)
    # The tokens that the grammar allows after the last known token, and after each draft token.
    grammar_masks: NDArray[np.uint32] | None = None

    @property
    def num_logits_rows(self) -> int:
        """How many of the span's last rows need logits."""
        first = max(self.start, self.sequence.first_logits_position)
        return max(0, self.start + self.num_tokens - first) + len(self.draft_token_ids)
