"""Holds replies to their grammars. A mask is a function of the reply so far, so any engine can rebuild it."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Event

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from isoserve.grammars import compile_grammar, tokenizer_of
from isoserve.request import Request, Vocabulary

_LANES = 4
# Each holds up the step loop for one compilation.
_FRESH_STARTS = 2


class Constraint:
    """It has a matcher of its own, since copies of one share their lexer, with its limits and its errors."""

    def __init__(
        self, compile: Callable[[], LLMatcher], after: Sequence[tuple[int, ...]], words: int
    ) -> None:
        self._compile, self._matcher, self._free = compile, compile(), b"\xff" * 4 * words
        # The runs of tokens that would start the grammar, until one has.
        self._after, self._latest = after, tuple[int, ...]()
        self._matched: list[int] = []
        self.taken, self._fresh_starts = 0, _FRESH_STARTS

    def take(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._after:
                self._latest = (*self._latest, token)[-max(map(len, self._after)) :]
                if any(self._latest[-len(run) :] == run for run in self._after):
                    self._after = ()
            else:
                self._matcher.consume_token(token)
                self._matched.append(token)
        self.taken += len(tokens)

    def _mask(self) -> bytes:
        mask = self._free if self._after else self._matcher.compute_bitmask()[: len(self._free)]
        if self._matcher.is_error():
            raise ValueError(self._matcher.get_error())
        return mask

    def _next_mask(self) -> bytes:
        """A lexer keeps the states of earlier masks and guesses too, so a new one may fit its limits."""
        try:
            return self._mask()
        except ValueError:
            if not self._fresh_starts:
                raise
        self._matcher, self._fresh_starts = self._compile(), self._fresh_starts - 1
        self._matcher.consume_tokens(self._matched)
        return self._mask()

    def masks(self, draft: list[int]) -> NDArray[np.uint32]:
        """For the next token, and after each guess. It cuts the draft short where that breaks the grammar."""
        masks, ahead = [self._next_mask()], None
        for token in draft:
            if not masks[-1][token // 8] >> token % 8 & 1:
                break
            if not ahead:
                ahead = copy.copy(self)
                ahead._matcher, ahead._matched = self._matcher.deep_copy(), []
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
        # The choices of one request share a lane, so a slow grammar leaves the others free.
        self._lanes, self._words = [ThreadPoolExecutor(1, "grammars") for _ in range(_LANES)], -(-size // 32)
        self._tokenizer = self._lanes[0].submit(tokenizer_of, vocabulary, size)
        self._finished: deque[tuple[int, Future[Constraint]]] = deque()
        self._news = Event()

    def submit(self, request: Request) -> Future[Constraint]:
        def announce(future: Future[Constraint]) -> None:
            self._finished.append((request.id, future))
            self._news.set()

        future = self._lanes[hash(request.sampling.grammar) % _LANES].submit(self._constraint, request)
        future.add_done_callback(announce)
        return future

    def finished(self, seconds: float) -> list[tuple[int, Future[Constraint]]]:
        """Those that have ended since the last call, by request. It waits this long for the first."""
        self._news.wait(seconds)
        self._news.clear()
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def _constraint(self, request: Request) -> Constraint:
        source, tokenizer = request.sampling.grammar or "", self._tokenizer.result()
        constraint = Constraint(
            lambda: compile_grammar(tokenizer, source), request.sampling.grammar_after, self._words
        )
        constraint.take(request.output)
        return constraint
