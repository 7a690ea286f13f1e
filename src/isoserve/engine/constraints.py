"""Holds replies to their grammars. A mask is a function of the reply so far, so any engine can rebuild it."""

import copy
import functools
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from isoserve.grammars import compile_grammar, tokenizer_of
from isoserve.request import Request, Vocabulary

# The choices of one request, and most clients' requests, repeat a grammar.
_KEPT_GRAMMARS = 16


class Constraint:
    def __init__(self, matcher: LLMatcher, after: Sequence[tuple[int, ...]], words: int) -> None:
        self._matcher, self._free = matcher, b"\xff" * 4 * words
        # The runs of tokens that would start the grammar, until one has. Then the tokens that it has taken.
        self._after, self._latest = after, tuple[int, ...]()
        self.taken = 0

    def take(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._after:
                self._latest = (*self._latest, token)[-max(map(len, self._after)) :]
                if any(self._latest[-len(run) :] == run for run in self._after):
                    self._after = ()
            else:
                self._matcher.consume_token(token)
        self.taken += len(tokens)

    def _mask(self) -> bytes:
        mask = self._free if self._after else self._matcher.compute_bitmask()[: len(self._free)]
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error())
        return mask

    def masks(self, draft: list[int]) -> NDArray[np.uint32]:
        """For the next token, and after each guess. It cuts the draft short where that breaks the grammar."""
        masks, ahead = [self._mask()], None
        for token in draft:
            if not masks[-1][token // 8] >> token % 8 & 1:
                break
            if not ahead:
                ahead = copy.copy(self)
                ahead._matcher = self._matcher.deep_copy()
            ahead.take([token])
            try:
                masks.append(ahead._mask())
            except ValueError:
                break
        del draft[len(masks) - 1 :]
        return np.frombuffer(b"".join(masks), np.uint32).reshape(len(masks), -1)


class Compiler:
    """Keeps requests out of the step loop until their grammars are ready."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._thread, self._words = ThreadPoolExecutor(1, "grammars"), -(-size // 32)
        tokenizer = self._thread.submit(tokenizer_of, vocabulary, size)
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(
            lambda source: compile_grammar(tokenizer.result(), source)
        )

    def submit(self, request: Request) -> Future[Constraint]:
        return self._thread.submit(self._constraint, request)

    def _constraint(self, request: Request) -> Constraint:
        sampling = request.sampling
        constraint = Constraint(
            self._compile(sampling.grammar).deep_copy(), sampling.grammar_after, self._words
        )
        constraint.take(request.output)
        return constraint
