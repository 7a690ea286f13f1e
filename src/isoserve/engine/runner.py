"""Runs scheduled spans on a recorded model."""

from dataclasses import dataclass

from isoserve.backends.base import Batch, LogprobsReport, Program, StepSpan
from isoserve.config import LogprobsMode
from isoserve.engine.kv_cache.manager import CacheManager
from isoserve.engine.sequence import Sequence, Span
from isoserve.engine.sequence_images import step_images


@dataclass(frozen=True)
class Runner:
    """Copies a step's inputs into the batch's tables, and replays one model's program on them.

    The engine has one for the target model. A draft model has another, which shares the batch.
    """

    batch: Batch
    program: Program
    cache: CacheManager
    logprobs_mode: LogprobsMode

    def prepare_slot(self, sequence: Sequence, draft_token_ids: list[int]) -> int:
        """Bring the sampling parameters, tokens and page tables of the sequence's slot up to date."""
        batch, slot, num_known = self.batch, sequence.slot, len(sequence.token_ids)
        assert slot is not None
        if not sequence.num_copied_tokens:
            sampling = sequence.request.sampling
            batch.bind(slot, sampling, sequence.num_prompt_tokens, self.logprobs_mode, sequence.adapter)
        if (num_copied := sequence.num_copied_tokens) < num_known:
            batch.tokens[slot, num_copied:num_known] = sequence.token_ids[num_copied:]
            sequence.num_copied_tokens = num_known
        if draft_token_ids:
            batch.tokens[slot, num_known : num_known + len(draft_token_ids)] = draft_token_ids
        self.cache.copy_page_tables(sequence, batch.page_tables)
        return slot

    def plan_states(self, sequence: Sequence, start: int, known_end: int, end: int) -> None:
        """Tell any recurrent layers which states this span uses.

        Its tokens from `known_end` on are drafts.
        """
        self.cache.plan_states(sequence, start, known_end, end, self.batch.page_tables)

    def run(self, spans: list[Span]) -> tuple[list[int], dict[int, LogprobsReport]]:
        """Return a token for each logits row, and by that row's index the logprobs that were asked for."""
        rows: list[StepSpan] = []
        constrained = []
        for span in spans:
            slot = self.prepare_slot(span.sequence, span.draft_token_ids)
            known_end = span.start + span.num_tokens
            self.plan_states(span.sequence, span.start, known_end, known_end + len(span.draft_token_ids))
            rows.append((slot, span.start, span.num_tokens + len(span.draft_token_ids), span.num_logits_rows))
            if span.grammar_masks is not None:
                self.batch.constrain(slot, span.start + span.num_tokens - 1, span.grammar_masks)
                constrained.append((slot, span.grammar_masks))
        images = None
        if any(span.sequence.images for span in spans):
            images = step_images(
                [(span.sequence.images, *row[1:3]) for span, row in zip(spans, rows, strict=True)]
            )
        results = self.program.run(self.batch, rows, images)
        # A draft model shares the slots, and must not be held to the masks of rejected draft tokens.
        for slot, masks in constrained:
            self.batch.constrain(slot, 0, masks[:0])
        return results
