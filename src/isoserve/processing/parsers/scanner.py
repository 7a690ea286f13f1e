"""A cursor over text that is still being generated.

A parser is a generator that is written as if the whole text were there. The scanner's methods suspend it
until enough text has arrived to answer. No answer depends on how the text was split into chunks, so a
streamed reply parses exactly as an unstreamed one. Only a partial marker is ever scanned twice, so parsing
takes linear time.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

T = TypeVar("T")
ParseStep = Generator[None, None, T]
"""A generator that yields whenever it needs more text, and finally returns a `T`."""
Emit = Callable[[str], object]

SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"""[^\s,<()\[\]{}"']*""")
_INSIDE_BRACKETS = re.compile(r"""[^()\[\]{}"']*""")


class ParseError(Exception):
    """The text does not follow the expected syntax."""


def discard(text: str) -> None:
    pass


@cache
def _marker_patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for a whole marker, and one for a partial marker at the end of the text."""
    starts = (marker[:size] for marker in markers for size in range(1, len(marker)))
    whole, start = ("|".join(map(re.escape, each)) for each in (markers, starts))
    return re.compile(whole), re.compile(rf"(?:{start})?\Z")


class Scanner:
    """Holds the unread text of one reply. `ReplyParser` feeds it, and the parsers read from it."""

    def __init__(self) -> None:
        self._text, self._position, self._ended = "", 0, False
        self.offset = 0
        """The number of characters consumed."""
        self.consumed: list[str] = []
        """The text consumed since this list was last cleared."""

    def feed(self, text: str, last: bool) -> None:
        """Append a chunk of text. `last` says that the reply ends with it."""
        self._text, self._position, self._ended = self._text[self._position :] + text, 0, last

    def take(self, size: int) -> str:
        """Consume and return `size` characters, which must have arrived already."""
        text = self._text[self._position : self._position + size]
        self._position += size
        self.offset += size
        self.consumed.append(text)
        return text

    def peek(self) -> ParseStep[str]:
        """Return the next character without consuming it, or "" at the end of the reply."""
        while self._position == len(self._text) and not self._ended:
            yield
        return self._text[self._position : self._position + 1]

    def has(self, literal: str) -> ParseStep[bool]:
        """Return whether the text continues with `literal`, without consuming it."""
        while True:
            ahead = self._text[self._position : self._position + len(literal)]
            if ahead == literal or self._ended or not literal.startswith(ahead):
                return ahead == literal
            yield

    def skip(self, literal: str) -> ParseStep[bool]:
        """Consume any whitespace, and then `literal` if it is next. Return whether it was."""
        yield from self.take_while(SPACE)
        if found := (yield from self.has(literal)):
            self.take(len(literal))
        return found

    def expect(self, *literals: str) -> ParseStep[None]:
        """Consume each literal in turn, with any whitespace before it, or raise `ParseError`."""
        for literal in literals:
            if not (yield from self.skip(literal)):
                raise ParseError

    def take_while(self, characters: re.Pattern[str], emit: Emit = discard) -> ParseStep[None]:
        """Consume a run of characters. The pattern must be one character class followed by `*`."""
        while True:
            match = characters.match(self._text, self._position)
            if match and match.end() > self._position:
                emit(self.take(match.end() - self._position))
            if self._position < len(self._text) or self._ended:
                return
            yield

    def until(self, markers: Sequence[str], emit: Emit) -> ParseStep[str | None]:
        """Consume the text before the first of `markers`, and return that marker, or None at the end.

        One marker may contain another only as its suffix.
        """
        whole, start = _marker_patterns(tuple(markers))
        longest = max(map(len, markers), default=0)
        while True:
            found, end = whole.search(self._text, self._position) if markers else None, len(self._text)
            undecided = found or (
                None if self._ended else start.search(self._text, max(self._position, end - longest))
            )
            if size := (undecided.start() if undecided else end) - self._position:
                emit(self.take(size))
            if found or self._ended:
                return found[0] if found else None
            yield

    def value(self, emit: Emit) -> ParseStep[None]:
        """Consume one JSON value or Python literal. Only its brackets and quotes are checked."""
        yield from self.take_while(SPACE)
        depth = 0
        while True:
            yield from self.take_while(_INSIDE_BRACKETS if depth else _SCALAR, emit)
            character = yield from self.peek()
            if character in ('"', "'"):
                yield from self._string(character, emit)
            elif character in ("(", "[", "{") or (depth and character):
                depth += 1 if character in "([{" else -1
                emit(self.take(1))
            elif depth:
                raise ParseError
            if not depth:
                return

    def _string(self, quote: str, emit: Emit) -> ParseStep[None]:
        if (yield from self.has(quote * 3)):
            quote *= 3
        emit(self.take(len(quote)))
        while (found := (yield from self.until((quote, "\\"), emit))) == "\\":
            emit(self.take(1))
            emit(self.take(len((yield from self.peek()))))
        if found is None:
            raise ParseError
        emit(self.take(len(quote)))


def collect(read: Callable[[Emit], ParseStep[object]]) -> ParseStep[str]:
    """Run a scanner method, and return all the text that it emits."""
    pieces: list[str] = []
    yield from read(pieces.append)
    return "".join(pieces)
