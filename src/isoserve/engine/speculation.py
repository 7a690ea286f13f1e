"""Speculative decoding: proposes draft tokens that a step verifies as extra rows.

A draft token is accepted only if the sampler draws that very token, so nothing here can change a reply. One
is proposed only if its chance of being accepted outweighs the cost of its row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from isoserve.backends.base import StepSpan
from isoserve.config import Speculation
from isoserve.engine.kv_cache.prefix_tree import Key
from isoserve.engine.runner import Runner
from isoserve.engine.sequence import Sequence, Span

ReserveDraftTokens = Callable[[Sequence, int], int]
"""`Scheduler.reserve_draft_tokens`."""

# How fast an estimated acceptance rate follows the evidence.
_LEARNING_RATE = 0.125
# The acceptance rate that a draft model is assumed to have before there is evidence.
_PRIOR_ACCEPTANCE_RATE = 0.8


class Drafter(Protocol):
    """A source of draft tokens. The engine calls `propose` before each step and `observe` after it."""

    def propose(self, spans: list[Span], reserve: ReserveDraftTokens, row_cost: float) -> None:
        """Set the spans' draft tokens. `row_cost` is what one more row costs, over what one token saves."""

    def observe(self, span: Span, token_ids: list[int]) -> None:
        """Take note of the tokens that the span produced."""


def _is_decoding(span: Span) -> bool:
    sequence = span.sequence
    return (
        span.num_tokens == 1
        and span.start >= sequence.num_prompt_tokens
        and sequence.num_uncomputed_tokens == 1
    )


@dataclass(slots=True)
class _NgramState:
    # By the length of a match: how often it continues for one more token.
    acceptance_rates: list[float]
    # The sequence with one character for each token, so that `str.rfind` does the search.
    text: str = ""
    # The last match's length, and the tokens that it predicted, whether or not they were proposed.
    match_length: int = 0
    predicted: list[int] | None = None


class NgramDrafter:
    """Prompt lookup: finds where the latest tokens occurred before, and proposes what followed them there."""

    def __init__(self, settings: Speculation) -> None:
        self._max_draft_tokens = settings.num_speculative_tokens or 15
        self._min_ngram = settings.prompt_lookup_min or settings.prompt_lookup_max or 2
        self._max_ngram = settings.prompt_lookup_max or settings.prompt_lookup_min or 8
        self._states: WeakKeyDictionary[Sequence, _NgramState] = WeakKeyDictionary()

    def _longest_match(self, text: str) -> tuple[int, int]:
        """Return the length of the longest suffix that occurred before, and where its latest copy ends."""
        length, end = 0, len(text) - 1
        for size in range(self._min_ngram, min(self._max_ngram, end) + 1):
            # A longer match ends no later than a shorter one, so the text is searched once in all.
            start = text.rfind(text[-size:], 0, end)
            if start < 0:
                break
            length, end = size, start + size
        return length, end

    def propose(self, spans: list[Span], reserve: ReserveDraftTokens, row_cost: float) -> None:
        for span in filter(_is_decoding, spans):
            sequence = span.sequence
            state = self._states.get(sequence)
            if state is None:
                state = self._states[sequence] = _NgramState([n / (n + 4) for n in range(13)])
            state.text += "".join(map(chr, sequence.token_ids[len(state.text) :]))
            state.match_length, end = self._longest_match(state.text)
            if not state.match_length:
                continue
            count, chance, last = 0, 1.0, len(state.acceptance_rates) - 1
            while count < self._max_draft_tokens:
                chance *= state.acceptance_rates[min(state.match_length + count, last)]
                if chance <= row_cost:
                    break
                count += 1
            count = reserve(sequence, count) if count else 0
            # A match that reaches the end of the sequence repeats with that period.
            period = len(sequence.token_ids) - end
            state.predicted = [sequence.token_ids[end + i % period] for i in range(count + 1)]
            span.draft_token_ids = state.predicted[:count]

    def observe(self, span: Span, token_ids: list[int]) -> None:
        state = self._states.get(span.sequence)
        if state and state.predicted:
            rates, pairs = state.acceptance_rates, zip(state.predicted, token_ids, strict=False)
            for length, (predicted, token) in enumerate(pairs, state.match_length):
                index = min(length, len(rates) - 1)
                rates[index] += _LEARNING_RATE * ((predicted == token) - rates[index])
            state.predicted = None


class ModelDrafter:
    """Runs a smaller model ahead. It samples with the request's seed, so its draws tend to agree.

    The draft model computes a sequence's prompt only when it first drafts for it, so it can be far behind the
    target model's windows. It therefore has a cache manager of its own, with its own prefix cache. A sequence
    that doesn't fit there gets no draft tokens.
    """

    def __init__(
        self, settings: Speculation, runner: Runner, relative_cost: float, max_step_tokens: int
    ) -> None:
        """`relative_cost` is the time of a draft model's step over that of the target model's."""
        self._max_draft_tokens = settings.num_speculative_tokens or 8
        self.runner, self._relative_cost, self._max_step_tokens = runner, relative_cost, max_step_tokens
        self._acceptance_rates: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()

    def _num_draft_tokens(self, sequence: Sequence, row_cost: float) -> int:
        rate = self._acceptance_rates.setdefault(sequence, _PRIOR_ACCEPTANCE_RATE)
        # A draft model as large as its target never pays, but whoever chose it still gets one draft token.
        threshold = min(row_cost + self._relative_cost, max(row_cost, 0.75))
        count = 0
        while count < self._max_draft_tokens and rate ** (count + 1) > threshold:
            count += 1
        return count

    def _catch_up(
        self, spans: list[Span], reserve: ReserveDraftTokens, row_cost: float
    ) -> tuple[list[tuple[Span, int]], list[int]]:
        """Run the draft model over the known tokens that its cache lacks, as far as one step allows.

        Return the spans that have caught up, each with the number of draft tokens reserved for it, and their
        first draft tokens.
        """
        cache, budget = self.runner.cache, self._max_step_tokens
        rows: list[StepSpan] = []
        ends, caught_up = [], []
        blocks_in_step: set[Key] = set()
        for span in filter(_is_decoding, spans):
            sequence, num_known = span.sequence, len(span.sequence.token_ids)
            count = self._num_draft_tokens(sequence, row_cost)
            if not (budget and count):
                continue
            start = cache.attach_cached_prefix(sequence, num_known - 1)
            end, key = min(num_known, start + budget), cache.next_block_key(sequence)
            # A shared prefix is computed once, and the other sequences attach it in a later step.
            if key in blocks_in_step and cache.can_attach(sequence, num_known - 1):
                continue
            if end < num_known and not cache.can_admit(sequence):
                continue
            count = reserve(sequence, count)
            # The last draft token is never an input to the draft model.
            if not count or not cache.allocate(sequence, end if end < num_known else end + count - 1):
                continue
            blocks_in_step.add(key)
            budget -= end - start
            rows.append((self.runner.prepare_slot(sequence, []), start, end - start, int(end == num_known)))
            ends.append((sequence, start, end))
            if end == num_known:
                caught_up.append((span, count))
        for sequence, start, end in ends:
            self.runner.plan_states(sequence, start, end, end)
        token_ids = self.runner.program.run(self.runner.batch, rows)[0] if rows else []
        for sequence, _, end in ends:
            cache.commit(sequence, end)
        return caught_up, token_ids

    def propose(self, spans: list[Span], reserve: ReserveDraftTokens, row_cost: float) -> None:
        active, token_ids = self._catch_up(spans, reserve, row_cost)
        while active:
            unfinished, rows = [], []
            for (span, count), token in zip(active, token_ids, strict=True):
                # A negative token reports that the row failed, which ends the draft.
                if token < 0:
                    continue
                draft = span.draft_token_ids
                draft.append(token)
                if len(draft) < count:
                    unfinished.append((span, count))
                    position = span.start + len(draft)
                    rows.append((self.runner.prepare_slot(span.sequence, draft), position, 1, 1))
                    self.runner.plan_states(span.sequence, position, span.start + 1, position + 1)
            active = unfinished
            token_ids = self.runner.program.run(self.runner.batch, rows)[0] if rows else []

    def observe(self, span: Span, token_ids: list[int]) -> None:
        sequence, draft = span.sequence, span.draft_token_ids
        if (rate := self._acceptance_rates.get(sequence)) is None:
            return
        for proposed, token in zip(draft, token_ids, strict=False):
            rate += _LEARNING_RATE / 2 * ((proposed == token) - rate)
        if not draft:
            # Without draft tokens there is no evidence, so the estimate slowly returns to the prior.
            rate += 0.01 * (_PRIOR_ACCEPTANCE_RATE - rate)
        elif token_ids:
            # The draft model has computed the accepted draft tokens, except for the last one proposed.
            self.runner.cache.commit(sequence, span.start + min(len(token_ids), len(draft)))
        self._acceptance_rates[sequence] = rate
