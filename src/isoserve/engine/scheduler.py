"""Decides which tokens each step computes."""

import bisect
import itertools
import time
from dataclasses import dataclass

from isoserve.backends.base import Adapter
from isoserve.backends.recurrent import MAX_PENDING_TOKENS
from isoserve.engine.kv_cache.disk_cache import DiskCache
from isoserve.engine.kv_cache.manager import CacheManager
from isoserve.engine.kv_cache.prefix_tree import Key
from isoserve.engine.request_queue import RequestQueue
from isoserve.engine.sequence import Sequence, Span
from isoserve.engine.sequence_images import ImageRules
from isoserve.request import Request

# While any sequence is decoding, a step computes at most this many prompt tokens.
MAX_PREFILL_TOKENS_WHILE_DECODING = 384
# All audits together compute at most this many prompt tokens in a step, so they hardly delay a stream.
MAX_AUDIT_TOKENS = 32
# A step admits no more sequences once those it has admitted have this many tokens. Cached tokens take none of
# the step's budget, but looking them up and copying their page tables still takes time.
MAX_ADMITTED_TOKENS = 131_072
# With recurrent layers, each chunk of a prompt is compared with this many requests, to find where they
# branch.
_MAX_COMPARED_SEQUENCES = 256
# Audits come after every 64-bit priority.
_AUDIT_PRIORITY = 2**63


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The scheduler's settings, with the flags' values fitted to the back end."""

    max_num_seqs: int
    max_num_batched_tokens: int
    # The most tokens that one prompt takes of a step, or 0 for no limit.
    long_prefill_token_threshold: int = 0
    enable_chunked_prefill: bool = True
    enable_prefix_caching: bool = True
    by_priority: bool = False
    # Whether even an audit must be computed in one step, as an encoder needs.
    whole_inputs: bool = False
    # Set for a model that has a vision tower.
    image_rules: ImageRules | None = None


class Scheduler:
    """Queues requests, and divides each step's token budget among them. It contains no model.

    The engine calls `schedule`, runs the spans, and then calls `update` for each. There are no prefill and
    decode phases: a decoding sequence is one that has a single uncomputed token. The scheduler asks the cache
    manager what is cached and what fits, and preempts a sequence when a step doesn't fit. Its
    `RequestQueue` says which sequence starts next and which is preempted.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheManager,
        draft_cache: CacheManager | None = None,
        *,
        disk_cache: DiskCache | None = None,
    ) -> None:
        self.config, self.cache, self.draft_cache = config, cache, draft_cache
        self.disk_cache = disk_cache
        # A sequence that stops running is freed in all of these.
        self.caches = [cache, draft_cache] if draft_cache else [cache]
        self.sequences: dict[int, Sequence] = {}
        # Sorted by `order`.
        self.running: list[Sequence] = []
        self.audits: set[Sequence] = set()
        # The engine resets this count when it reports it.
        self.num_preemptions = 0
        self._queue = RequestQueue()
        self._arrivals = itertools.count()
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        # If the head of the queue didn't fit: its `order`, and how many pages were free then.
        self._blocked: tuple[tuple[int, int], int] | None = None
        # For the step being scheduled: its spans, the tokens left, and the blocks that it will compute.
        self._spans: dict[Sequence, Span] = {}
        self._token_budget = self._audit_token_budget = 0
        self._blocks_in_step: set[Key] = set()
        self._prompt_logprobs_in_step: set[Key] = set()

    def add(self, request: Request, adapter: Adapter | None = None) -> None:
        priority = request.priority if self.config.by_priority else 0
        order = _AUDIT_PRIORITY if request.audit else priority, next(self._arrivals)
        sequence = self.sequences[request.id] = Sequence(request, order, adapter, self.config.image_rules)
        sequence.uses_prefix_cache = self.config.enable_prefix_caching and not request.audit
        if request.audit:
            self.audits.add(sequence)
        self._queue.add(sequence)

    def remove(self, id: int) -> None:
        """Forget a finished or aborted request. An unknown id is ignored."""
        if sequence := self.sequences.pop(id, None):
            self.audits.discard(sequence)
            self._queue.remove(sequence)
            if sequence.slot is not None:
                self._stop_running(sequence)

    def schedule(self) -> list[Span]:
        """Choose the next step's spans and allocate their blocks.

        Each decoding sequence has its token set aside first. Running prompts take what is left, and then
        waiting requests do, unless the running ones have outgrown the cache. A sequence that waits for its
        grammar's mask, the disk or the vision tower gets no span.
        """
        config, cache = self.config, self.cache
        self._queue.count_step()
        # This comes before the budget is divided, since the decoding sequences alone may use all of it.
        if not self._free_slots and (waiting := self._queue.peek()):
            self._give_way(self._queue.victim_for_slot(waiting))
        ready = [sequence for sequence in self.running if not sequence.waits_for_mask]
        num_decoding = sum(sequence.num_uncomputed_tokens == 1 for sequence in ready)
        self._token_budget = config.max_num_batched_tokens - num_decoding
        if num_decoding and config.enable_chunked_prefill:
            self._token_budget = min(self._token_budget, MAX_PREFILL_TOKENS_WHILE_DECODING)
        self._audit_token_budget = min(MAX_AUDIT_TOKENS, -(-config.max_num_batched_tokens // 4))
        self._blocks_in_step.clear()
        self._prompt_logprobs_in_step.clear()

        num_running, spans = len(self.running), self._spans
        for sequence in ready:
            # An earlier sequence may have preempted this one.
            if sequence.slot is None:
                continue
            is_decoding = sequence.num_uncomputed_tokens == 1
            num_tokens = sequence.fit_chunk(1) if is_decoding else self._take_prefill_chunk(sequence)
            end = sequence.num_computed_tokens + num_tokens
            if num_tokens and (cache.allocate(sequence, end) or self._preempt_to_allocate(sequence, end)):
                spans[sequence] = Span(sequence, sequence.num_computed_tokens, num_tokens)
        if len(self.running) == num_running:
            self._admit_waiting()
        if cache.states:
            others = list(itertools.islice(self.sequences.values(), _MAX_COMPARED_SEQUENCES))
            for sequence, span in spans.items():
                if span.num_tokens > 1:
                    cache.expect_branches(sequence, span.num_tokens, others)
        self._spans = {}
        return list(spans.values())

    def reserve_draft_tokens(self, sequence: Sequence, count: int) -> int:
        """Reserve budget and blocks for up to `count` draft tokens, without preempting. Return how many."""
        num_known = len(sequence.token_ids)
        max_tokens = min(self.cache.max_allocatable_tokens(sequence), sequence.max_num_tokens - 1)
        if any(cache.states for cache in self.caches):
            count = min(count, MAX_PENDING_TOKENS)
        count = max(0, min(count, self._token_budget, max_tokens - num_known))
        self.cache.allocate(sequence, num_known + count)
        self._token_budget -= count
        return count

    def update(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Record, after a step, that this many of the sequence's accepted tokens are in the cache."""
        sequence.num_computed_tokens = num_computed_tokens
        if self.disk_cache:
            self.disk_cache.save(sequence)
        snapshots = self.cache.commit(sequence, num_computed_tokens)
        if self.disk_cache:
            self.disk_cache.save_snapshots(sequence, snapshots)

    def preempt(self) -> None:
        """Send a running sequence back to the queue. It will recompute what the cache has evicted."""
        self._requeue(self._queue.victim_for_growth(self.running[-1]), hold=False)

    def _give_way(self, victim: Sequence | None) -> bool:
        """Preempt `victim` in favour of another request. Return False if there is none."""
        if victim:
            self._requeue(victim, hold=True)
        return victim is not None

    def _requeue(self, sequence: Sequence, hold: bool) -> None:
        self._stop_running(sequence)
        self._spans.pop(sequence, None)
        sequence.was_preempted = True
        self.num_preemptions += not sequence.request.audit
        self._queue.requeue(sequence, hold)

    def _admit_waiting(self) -> None:
        """Start waiting sequences, and give them spans, for as long as the step has room."""
        num_admitted_tokens = 0
        while self._token_budget and num_admitted_tokens < MAX_ADMITTED_TOKENS:
            sequence = self._queue.peek()
            if not sequence or not self._admit(sequence):
                return
            num_admitted_tokens += len(sequence.token_ids)
            if not sequence.waits_for_mask and (num_tokens := self._take_prefill_chunk(sequence)):
                allocated = self.cache.allocate(sequence, sequence.num_computed_tokens + num_tokens)
                assert allocated, "admission has checked that the prompt fits"
                self._spans[sequence] = Span(sequence, sequence.num_computed_tokens, num_tokens)

    def _admit(self, sequence: Sequence) -> bool:
        """Start the sequence if there are a slot and pages for it, or if a larger request gives them up."""
        cache, queue = self.cache, self._queue
        if not self._free_slots and not self._give_way(queue.victim_for_slot(sequence)):
            return False
        # Looking up a long prefix again at every step would slow the running sequences.
        if self._blocked and self._blocked[0] == sequence.order and cache.num_free_pages <= self._blocked[1]:
            return False
        self._attach_cached_prefix(sequence)
        fits_cache = cache.can_admit(sequence)
        while not fits_cache and self._give_way(queue.victim_for_pages(sequence)):
            fits_cache = cache.can_admit(sequence)
        fits_step = self.config.enable_chunked_prefill or sequence.num_uncomputed_tokens <= self._token_budget
        if not (fits_cache and fits_step):
            self._free_blocks(sequence)
            if not sequence.was_preempted:
                sequence.num_cached_tokens = 0
            self._blocked = None if fits_cache else (sequence.order, cache.num_free_pages)
            return False
        self._blocked = None
        queue.start(sequence)
        sequence.slot = self._free_slots.pop()
        bisect.insort(self.running, sequence, key=lambda running: running.order)
        if sequence.queued_seconds is None:
            sequence.queued_seconds = time.monotonic() - sequence.arrival_time
        return True

    def _attach_cached_prefix(self, sequence: Sequence) -> Key | None:
        """Skip the tokens that the prefix cache has.

        Return the key of the first block whose prompt logprobs are not cached, or None.
        """
        missing_logprobs = self.cache.attach_cached_prompt_logprobs(sequence)
        before = sequence.num_computed_tokens
        sequence.num_computed_tokens = self.cache.attach_cached_prefix(
            sequence, sequence.first_logits_position
        )
        if self.disk_cache:
            self.disk_cache.restore(sequence)
        if not sequence.was_preempted:
            num_cached_tokens = sequence.num_cached_tokens + sequence.num_computed_tokens - before
            sequence.num_cached_tokens = min(num_cached_tokens, sequence.num_prompt_tokens)
        return missing_logprobs

    def _take_prefill_chunk(self, sequence: Sequence) -> int:
        """Take tokens from the budget for a prompt, and return how many.

        A sequence takes none while another in this step computes the very block that it needs next, so
        requests that arrive together compute their shared prefix once. One that is loading its next blocks
        from the disk computes nothing, but uses up its share of the budget. Otherwise every waiting request
        would be admitted on the pages that it is about to fill.
        """
        missing_logprobs, key = self._attach_cached_prefix(sequence), self.cache.next_block_key(sequence)
        awaited = self.cache.awaited_block_keys(sequence, sequence.first_logits_position)
        if self._blocks_in_step and not self._blocks_in_step.isdisjoint(awaited):
            return 0
        if missing_logprobs in self._prompt_logprobs_in_step:
            return 0
        if missing_logprobs:
            self._prompt_logprobs_in_step.add(missing_logprobs)
        budget = self._token_budget
        num_tokens = min(
            sequence.num_uncomputed_tokens, budget, self.config.long_prefill_token_threshold or budget
        )
        if sequence.request.audit and not self.config.whole_inputs:
            num_tokens = min(num_tokens, self._audit_token_budget)
            self._audit_token_budget -= num_tokens
        else:
            self._blocks_in_step.add(key)
        # A chunk that grows to an image's end may exceed the budget. `plan_sizes` leaves room for one.
        num_tokens = sequence.fit_chunk(num_tokens)
        self._token_budget = max(0, budget - num_tokens)
        return 0 if self.disk_cache and self.disk_cache.is_loading(sequence) else num_tokens

    def _preempt_to_allocate(self, sequence: Sequence, num_tokens: int) -> bool:
        """Preempt sequences until this one's tokens fit. Return False if it had to preempt itself."""
        while True:
            self.preempt()
            if sequence.slot is None:
                return False
            if self.cache.allocate(sequence, num_tokens):
                return True

    def _stop_running(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot = None
        if self.disk_cache:
            self.disk_cache.forget(sequence)
        self._free_blocks(sequence)

    def _free_blocks(self, sequence: Sequence) -> None:
        for cache in self.caches:
            cache.free(sequence)
        sequence.num_computed_tokens = sequence.num_copied_tokens = 0
        sequence.prompt_logprobs_cursor = 0, sequence.root
        if sequence.images:
            sequence.images.release()
