"""Finds the earlier reply that a new one nearly copies. The cost is bounded however long the chat is."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from difflib import Match, SequenceMatcher
from functools import cached_property
from itertools import islice
from typing import Any

from isoserve.processing.templates.messages import texts_beside_images, texts_of

# A reply is a near-copy if its difflib ratio, computed over words, is at least this.
NEAR_COPY = 0.6
MAX_REPLIES = 64
MAX_CHARACTERS = 8000
# This budget suffices for a few hundred words of prose. Without one, text that has few distinct words
# would take cubic time.
_STEPS_PER_WORD = 300
_QUICK_CHARACTERS = 256


def earlier_replies(messages: Sequence[Mapping[str, Any]], continued: bool) -> Iterator[tuple[int, str]]:
    """Yield each assistant message's index and text, latest first, except one that is being continued."""
    for index in reversed(range(len(messages) - continued)):
        message = messages[index]
        if message["role"] == "assistant" and (text := "\n".join(texts_of(message.get("content")))):
            yield index, text


class _BoundedMatcher(SequenceMatcher[str]):
    """A `SequenceMatcher` with a budget of steps. Running out of steps can only lower its ratio."""

    def __init__(self, words: list[str]) -> None:
        super().__init__(None, [], words, autojunk=False)
        self.counts = Counter(words)
        self._steps = _STEPS_PER_WORD * len(words)
        self._old: list[str] = []

    def compare(self, old: list[str]) -> float:
        self._old = old
        self.set_seq1(old)
        return self.ratio()

    def find_longest_match(
        self, alo: int = 0, ahi: int | None = None, blo: int = 0, bhi: int | None = None
    ) -> Match:
        self._steps -= sum(1 + self.counts[word] for word in self._old[alo:ahi])
        return super().find_longest_match(alo, ahi, blo, bhi) if self._steps >= 0 else Match(alo, blo, 0)


class Repeats:
    """Holds a chat's earlier replies. The chat APIs and `LLM.chat` use it to report `repeats_message`."""

    def __init__(self, messages: Sequence[Mapping[str, Any]], continued: bool = False) -> None:
        latest = islice(earlier_replies(messages, continued), MAX_REPLIES)
        self._texts = [(index, text[:MAX_CHARACTERS]) for index, text in latest]
        self._prefill = (
            "\n".join(texts_beside_images(messages[-1].get("content")))[:MAX_CHARACTERS] if continued else ""
        )

    @cached_property
    def _words(self) -> list[tuple[int, list[str]]]:
        return [(index, text.split()) for index, text in self._texts]

    @property
    def possible(self) -> bool:
        """Whether the chat has an earlier reply to copy."""
        return bool(self._texts)

    def is_quick(self, reply: str) -> bool:
        """Return whether `find` is sure to take only a few milliseconds."""
        return len(self._prefill) + len(reply) <= _QUICK_CHARACTERS

    def find(self, reply: str) -> int | None:
        """Return the index of the latest message that `reply` nearly copies, or None."""
        if not self._texts or not (words := (self._prefill + reply)[:MAX_CHARACTERS].split()):
            return None
        matcher = _BoundedMatcher(words)
        for index, old in self._words:
            # The lengths, and then the words in common, each bound the ratio from above.
            total = len(old) + len(words)
            if 2 * min(len(old), len(words)) / total < NEAR_COPY:
                continue
            if 2 * (Counter(old) & matcher.counts).total() / total < NEAR_COPY:
                continue
            if old == words or matcher.compare(old) >= NEAR_COPY:
                return index
        return None
