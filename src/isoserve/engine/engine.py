"""The step loop: schedule, run the model, process the outputs."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from isoserve.backends.base import NO_TOKEN, NOT_FINITE, LogprobsReport
from isoserve.config import Config
from isoserve.engine.scheduler import Scheduler
from isoserve.engine.sequence import Sequence, Span
from isoserve.engine.setup import assemble, build
from isoserve.request import Logprobs, Output, Request, Stats, Step, Vocabulary
from isoserve.weights.updates.inputs import NamedArrays

if TYPE_CHECKING:
    from isoserve.engine.grammar_manager import GrammarManager

FinishReason = Literal["stop", "length", "error"]

_FAILURES = {
    NOT_FINITE: "The model gave a logit that isn't finite; check the weights, or try --dtype bfloat16.",
    NO_TOKEN: "allowed_token_ids or bad_words leave no token that the grammar allows; loosen one of them.",
}
# After each step, the vision tower works for about this long if a sequence waits for it.
_TOWER_SECONDS = 0.05
_NO_ADAPTER = "The adapter has been unloaded; load it again."


class Engine:
    """Runs one model. Callers `add` requests, and call `step` for as long as the engine is `busy`.

    `LLM` calls it directly, and a server calls it in a child process. It trusts its requests, because the
    front end has validated them. It must not be used from two threads at once.
    """

    def __init__(self, config: Config) -> None:
        parts = build(config)
        self.info, self.scheduler, self.runner = parts.info, parts.scheduler, parts.runner
        self.drafter, self._rows_per_read = parts.drafter, parts.rows_per_read
        self._adapters, self._pooler = parts.adapters, parts.pooler
        self.images = parts.images
        self.ranks, self.backend = parts.ranks, parts.backend
        self._plan, self._released = parts.plan, False
        # The outputs of requests that failed before the model ran. The next step returns them.
        self._early_failures: list[Output] = []
        self._grammars: GrammarManager | None = None
        # Is told, before each forward pass, the ids of all the requests that aren't merely waiting.
        self.before_step: Callable[[list[int]], None] | None = None

    @property
    def busy(self) -> bool:
        compiling = self._grammars and self._grammars.compiling
        return bool(self.scheduler.sequences or self._early_failures or compiling)

    def add(self, request: Request) -> None:
        adapter = self._adapters.find(request.adapter) if request.adapter else None
        if request.adapter and not adapter:
            self._refuse(request.id, _NO_ADAPTER)
        elif request.sampling.grammar is not None:
            assert self._grammars, "a grammar needs a vocabulary"
            self._grammars.add(request, adapter)
        else:
            self.scheduler.add(request, adapter)

    def set_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Prepare for guided decoding. This must come before the first request that has a grammar."""
        # Imported late, since most engines never see a grammar.
        from isoserve.engine.grammar_manager import GrammarManager

        self._grammars = GrammarManager(vocabulary, self.info, self.scheduler.config)

    def load_adapter(self, folder: str) -> str:
        """Load a LoRA adapter, and return the digest that requests name it by. Each load needs an unload."""
        return self._adapters.load(folder)

    def unload_adapter(self, digest: str) -> None:
        """Undo one load. Requests that have already been added still finish with the adapter."""
        self._adapters.unload(digest)

    def update_weights(self, arrays: NamedArrays) -> None:
        """Take all of these tensors, or raise `SetupError` and take none. The engine must be idle.

        Call `restore` before the next request. Many updates then cost one load.
        """
        self._plan.device.update_weights(arrays)
        if not self._plan.sources[0].loaded:
            self._adapters.detach()
            if not self._released:
                self.release(weights=False)

    def release(self, weights: bool) -> None:
        """Drop every request, and give back the memory of the cache and perhaps of the weights."""
        if not self._released:
            self._released, self.drafter, self.scheduler.disk_cache = True, None, None
            del self.runner
            self.clear()
        if weights:
            self._adapters.detach()
        self._plan.device.release(weights)

    def load_to_device(self) -> None:
        """Put the current weights on the device without allocating a cache, and update the fingerprint."""
        self._plan.device.load_to_device()
        vision = self._plan.sources[0].vision
        self.info = replace(
            self.info, fingerprint=self._plan.fingerprint, vision=vision.info if vision else None
        )

    def check_files(self) -> None:
        """Raise `SetupError` if `restore` would find changed files. Unlike that, it harms no other rank."""
        for source in self._plan.sources:
            source.check_files()

    def restore(self) -> None:
        """Get ready for requests after `release` or `update_weights`. Otherwise this does nothing."""
        if self._released:
            self.check_files()
            # An interrupt may have left the programs of an earlier try.
            self.release(weights=False)
            parts = assemble(self._plan)
            self._adapters.attach_again()
            self.info, self.scheduler, self.drafter = parts.info, parts.scheduler, parts.drafter
            self.runner, self.images, self._released = parts.runner, parts.images, False

    def abort(self, id: int) -> None:
        self.scheduler.remove(id)
        if self._grammars:
            self._grammars.remove(id)

    def clear(self) -> None:
        """Drop every request and the cache in memory. This is safe even after an interrupt within a step."""
        old = self.scheduler
        self.scheduler = Scheduler(old.config, old.cache, old.draft_cache, disk_cache=old.disk_cache)
        if old.disk_cache:
            old.disk_cache.forget_all()
        for cache in old.caches:
            cache.clear()
        if self.images:
            self.images.clear()
        self._early_failures.clear()
        if self._grammars:
            self._grammars.clear()

    def stats(self) -> Stats:
        """Return the engine's load. Audits don't count as running or waiting."""
        scheduler, grammars = self.scheduler, self._grammars
        running = len(scheduler.running) - sum(audit.slot is not None for audit in scheduler.audits)
        compiling = len(grammars.compiling) - len(grammars.compiling_audits) if grammars else 0
        waiting = len(scheduler.sequences) - len(scheduler.audits) + compiling - running
        stats = Stats(running=running, waiting=waiting, cache_usage=scheduler.cache.usage)
        if states := scheduler.cache.states:
            stats.held_states = states.num_states - states.pool.num_free_pages
            stats.snapshots = states.pool.num_evictable_blocks
        return stats

    def reset_prefix_cache(self, preempt_running: bool = False) -> bool:
        """Empty the prefix cache, on disk too, and the cache of the vision tower's results.

        Return False if requests are running and may not be preempted, or if the disk isn't done yet.
        """
        if self.stats().running and not preempt_running:
            return False
        while self.scheduler.running:
            self.scheduler.preempt()
        for cache in self.scheduler.caches:
            cache.reset_prefix_cache()
        if self.images:
            self.images.clear()
        return self.scheduler.disk_cache.reset() if self.scheduler.disk_cache else True

    def step(self) -> Step:
        """Run one forward pass, and return what it added to each request."""
        if grammars := self._grammars:
            self._update_grammars(grammars)
        spans = self.scheduler.schedule()
        if self.before_step:
            running = [sequence.request.id for sequence in self.scheduler.running]
            self.before_step([*running, *grammars.compiling] if grammars else running)
        num_rows = sum(span.num_tokens for span in spans)
        if self.drafter:
            # A step costs one read of the weights plus its rows, and an accepted token saves one row's share.
            row_cost = num_rows / (self._rows_per_read + num_rows)
            drafted = [span for span in spans if grammars.may_draft(span.sequence)] if grammars else spans
            self.drafter.propose(drafted, self.scheduler.reserve_draft_tokens, row_cost)
        sampled, reports = self._run(spans)
        rows = self.runner.program.rows() if self._pooler and spans else None

        outputs, self._early_failures, first_row = self._early_failures, [], 0
        num_drafts = num_draft_tokens = num_accepted = 0
        for span in spans:
            end_row = first_row + span.num_logits_rows
            if rows is None:
                output = self._process_output(span, sampled, reports, first_row, end_row)
            else:
                output = self._pool(span, rows[first_row:end_row])
            first_row = end_row
            if output:
                outputs.append(output)
                if span.draft_token_ids:
                    num_drafts += 1
                    num_draft_tokens += len(span.draft_token_ids)
                    num_accepted += max(0, len(output.token_ids) - 1)

        if self.images:
            self.images.work([each.images for each in self.scheduler.running if each.images], _TOWER_SECONDS)
        stats = self.stats()
        stats.rows = num_rows + num_draft_tokens
        stats.drafts, stats.draft_tokens, stats.accepted_tokens = num_drafts, num_draft_tokens, num_accepted
        stats.preemptions, self.scheduler.num_preemptions = self.scheduler.num_preemptions, 0
        return Step(outputs, stats)

    def _refuse(self, id: int, message: str) -> None:
        self._early_failures.append(Output(id, finish_reason="error", error=message, refused=True))

    def _update_grammars(self, grammars: "GrammarManager") -> None:
        """Give the scheduler the requests whose grammars have been compiled, and update the masks."""
        for request, adapter, error in grammars.take_compiled():
            if error:
                grammars.remove(request.id)
                self._refuse(request.id, f"The grammar is invalid: {error}")
            else:
                self.scheduler.add(request, adapter)
                grammars.start(self.scheduler.sequences[request.id])
        for sequence, reason in grammars.update_masks():
            message = f"The grammar can't go on: {reason}"
            self._early_failures.append(self._make_output(sequence, [], None, "error", message))

    def _run(self, spans: list[Span]) -> tuple[list[int], dict[int, LogprobsReport]]:
        """Run the spans under their masks. With no spans, wait a moment for the disk or the grammars."""
        grammars = self._grammars
        if not spans:
            if self.scheduler.disk_cache:
                self.scheduler.disk_cache.wait()
            awaits_tower = any(each.images and each.images.awaited for each in self.scheduler.running)
            if grammars and self.busy and not self._early_failures and not awaits_tower:
                grammars.wait()
            return [], {}
        if not grammars:
            return self.runner.run(spans)
        for span in spans:
            grammars.set_masks(span)
        start = time.monotonic()
        results = self.runner.run(spans)
        grammars.record_step(spans, time.monotonic() - start)
        return results

    def _process_output(
        self, span: Span, sampled: list[int], reports: dict[int, LogprobsReport], row: int, end_row: int
    ) -> Output | None:
        """Apply the span's logits rows, `row` to `end_row`, to its sequence.

        Return None if the sequence is still in its prompt.
        """
        sequence, num_computed_tokens = span.sequence, span.start + span.num_tokens
        if (prompt_logprobs := sequence.prompt_logprobs) is not None:
            while row < end_row and len(prompt_logprobs) < sequence.num_prompt_tokens - 1:
                if sampled[row] == NOT_FINITE:
                    return self._make_output(sequence, [], None, "error", _FAILURES[NOT_FINITE])
                prompt_logprobs.append(Logprobs(*reports[row]))
                row += 1
        if row == end_row:
            self.scheduler.update(sequence, num_computed_tokens)
            return None

        new: list[int] = []
        draft, error = span.draft_token_ids, None
        reason: FinishReason | None = "length" if len(sequence.token_ids) >= sequence.max_num_tokens else None
        while not reason:
            token = sampled[row + len(new)]
            if token < 0:
                reason, error = "error", _FAILURES[token]
                break
            new.append(token)
            sequence.token_ids.append(token)
            if token in sequence.stop_token_ids:
                reason = "stop"
            elif len(sequence.token_ids) == sequence.max_num_tokens:
                reason = "length"
            # The next row counts only if its input, a draft token, is the token that was just sampled.
            if len(new) > len(draft) or token != draft[len(new) - 1]:
                break
        if self.drafter:
            self.drafter.observe(span, new)
        self.scheduler.update(sequence, num_computed_tokens + max(0, len(new) - 1))
        logprobs = None
        if sequence.request.sampling.logprobs is not None:
            logprobs = [Logprobs(*reports[row + i]) for i in range(len(new))]
        return self._make_output(sequence, new, logprobs, reason, error)

    def _pool(self, span: Span, rows: NDArray[np.float32]) -> Output | None:
        """Give a sequence the rows that its span returned. Return its result once it has them all."""
        sequence, pooling = span.sequence, span.sequence.request.pooling
        assert self._pooler and sequence.pooled_rows and pooling
        with np.errstate(all="ignore"):
            if len(rows):
                sequence.pooled_rows.add(rows)
            self.scheduler.update(sequence, span.start + span.num_tokens)
            if sequence.num_uncomputed_tokens:
                return None
            values = np.array(
                [self._pooler.finish(row, pooling) for row in sequence.pooled_rows.result()], "<f4"
            )
        if not np.isfinite(values).all():
            return self._make_output(sequence, [], None, "error", _FAILURES[NOT_FINITE])
        return replace(self._make_output(sequence, [], None, "stop", None), pooled=values.tobytes())

    def _make_output(
        self,
        sequence: Sequence,
        token_ids: list[int],
        logprobs: list[Logprobs] | None,
        reason: FinishReason | None,
        error: str | None,
    ) -> Output:
        """Build the sequence's output, and remove the sequence if it has finished."""
        id = sequence.request.id
        if reason:
            self.abort(id)
        refused = error not in (None, _FAILURES[NOT_FINITE])
        if sequence.sent_first_output:
            return Output(id, token_ids, logprobs, reason, error, refused=refused)
        prompt_logprobs, sequence.prompt_logprobs = sequence.prompt_logprobs, None
        sequence.sent_first_output = True
        return Output(
            id,
            token_ids,
            logprobs,
            reason,
            error,
            prompt_logprobs,
            sequence.num_cached_tokens,
            sequence.queued_seconds,
            refused,
        )
