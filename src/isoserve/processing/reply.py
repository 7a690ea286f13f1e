"""Accumulates the engine's outputs for one sequence into text, logprobs and a finish reason."""

from collections.abc import Iterator

from msgspec.structs import replace

from isoserve.processing.packed_logprobs import PackedLogprobs
from isoserve.processing.stops import LoopDetector, StopStrings
from isoserve.processing.tokenizer.base import BaseTokenizer
from isoserve.processing.tokenizer.detokenizer import Detokenizer
from isoserve.request import Logprobs, Output, Request
from isoserve.sampling_params import SamplingParams


class Reply:
    """The front end's state of one sequence. `Processor` creates it, and the engine client adds to it.

    It detokenizes and checks stop conditions one token at a time, so the result does not depend on how the
    engine groups its outputs. `token_ids`, `pieces`, `offsets` and `logprobs` (if requested) each have one
    item for each token.
    """

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: BaseTokenizer | None,
        eos_token_id: int | None,
        kept_special_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.request = request
        self.token_ids: list[int] = []
        self.pieces: list[str] = []
        """The text that each token made final. A reply of no tokens may still have one piece."""
        self.offsets: list[int] = []
        """Where each token starts in the text."""
        self.logprobs = PackedLogprobs()
        self.prompt_logprobs: PackedLogprobs | None = None
        self.cached_tokens = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None
        self.refused = False
        self.pooled = b""

        self._eos_token_id = eos_token_id
        self._include_stop = params.include_stop_str_in_output
        self._length = 0
        self._detokenizer = None
        if tokenizer and params.detokenize:
            self._detokenizer = Detokenizer(
                tokenizer,
                request.prompt,
                params.skip_special_tokens,
                params.spaces_between_special_tokens,
                kept_special_ids,
            )
        self._stop_strings = StopStrings(params.stop, self._include_stop) if params.stop else None
        self._loop_detector = (
            LoopDetector(params.repetition_detection) if params.repetition_detection else None
        )

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def logprobs_per_token(self) -> int:
        """The chosen token's logprob and the others asked for, or 0 if the request asks for none."""
        others = self.request.sampling.logprobs
        return 0 if others is None else 1 + others

    def use_adapter(self, digest: str) -> None:
        self.request = replace(self.request, adapter=digest)

    def use_grammar(self, source: str) -> None:
        self.request = replace(self.request, sampling=replace(self.request.sampling, grammar=source))

    def skip_prompt_logprobs(self) -> None:
        self.request = replace(self.request, sampling=replace(self.request.sampling, prompt_logprobs=None))

    def remainder(self, request_id: int, group: int | None = None) -> Request:
        """Return the request that makes another engine produce the rest of this reply."""
        if not self.token_ids:
            return replace(self.request, id=request_id, group=group)
        sampling = replace(self.request.sampling, prompt_logprobs=None)
        output = list(self.token_ids)
        return replace(self.request, id=request_id, group=group, sampling=sampling, output=output)

    def add(self, output: Output) -> None:
        """Add one step's output. If this ends the reply before the engine does, the caller must abort."""
        if not self.token_ids:
            if output.prompt_logprobs is not None:
                self.prompt_logprobs = PackedLogprobs(output.prompt_logprobs)
            self.cached_tokens, self.pooled = output.cached_tokens or 0, output.pooled
        last = len(output.token_ids) - 1
        for index, token in enumerate(output.token_ids):
            if output.logprobs:
                self.logprobs.extend(output.logprobs[index : index + 1])
            self._add_token(token, output.finish_reason if index == last else None)
            if self.finish_reason:
                break
        if output.finish_reason and not self.finish_reason:
            self.finish_reason = output.finish_reason
            self.pieces.append(self._flush())
        if self.finish_reason == "error":
            self.error, self.refused = output.error, output.refused

    def abort(self) -> None:
        """End the reply with the tokens that it has."""
        self.finish_reason = "abort"
        self.pieces.append(self._flush())

    def _add_token(self, token: int, finish_reason: str | None) -> None:
        self.token_ids.append(token)
        self.offsets.append(self._length)
        text = ""
        if self._detokenizer and (finish_reason != "stop" or self._include_stop):
            text = self._detokenizer.add(token)
            self._length += len(text)
        if finish_reason == "stop" and token != self._eos_token_id:
            self.stop_reason = token
        if (
            self._loop_detector
            and self._loop_detector.ends_in_loop(self.token_ids)
            and not finish_reason
            and self._has_min_tokens(0)
        ):
            finish_reason, self.stop_reason = "repetition", "repetition_detected"
        if self._stop_strings:
            text, stop = self._stop_strings.add(text, self._has_min_tokens(1))
            if stop is not None:
                self.pieces.append(text)
                self.finish_reason, self.stop_reason = "stop", stop
                return
        self.pieces.append(text + self._flush() if finish_reason else text)
        self.finish_reason = finish_reason

    def _has_min_tokens(self, margin: int) -> bool:
        return len(self.token_ids) >= self.request.sampling.min_tokens + margin

    def _flush(self) -> str:
        held = self._stop_strings.flush() if self._stop_strings else ""
        return held + (self._detokenizer.flush() if self._detokenizer else "")


def logprob_entries(position: Logprobs) -> Iterator[tuple[int, float, int]]:
    """Yield a position's (token, logprob, rank) entries, with the chosen token first and no duplicates."""
    chosen = position.token_ids[0]
    for index, entry in enumerate(zip(position.token_ids, position.values, position.ranks, strict=True)):
        if index == 0 or entry[0] != chosen:
            yield entry
