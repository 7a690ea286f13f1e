"""The base class of the tool parsers, and the helpers that all of them use."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from isoserve.processing.grammar.builder import GrammarBuilder, quote
from isoserve.processing.parsers.scanner import SPACE, ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import NAME_PATTERN, Tool, ToolCallWriter


class ToolParser(ABC):
    """The tool call syntax of one model family.

    `ReplyParser` calls `read` to parse a reply, and `ToolUse` calls `rule` to build the grammar of forced or
    strict calls. Both work on blocks: a block is one call, or a list of calls that share their markers. A
    parser has no state, so one instance serves all requests.

    Models write imperfect calls. A parser accepts a slip if the call has only one sensible reading. If not,
    it raises `ParseError` and the text becomes content, because a client would run a wrong argument unseen.
    """

    start_markers: tuple[str, ...]
    """The strings that can start a block. A grammar uses the first one."""
    fallback_markers: tuple[str, ...] = ()
    """The strings that start a block when the model leaves out the start marker. No grammar allows them."""
    other_markers: tuple[str, ...] = ()
    """The syntax's other markers. The detokenizer keeps them even if they are special tokens."""
    calls_may_follow_text = True
    """Whether a block is recognized after other text, or only at the start of the reply."""
    keeps_text_after_calls = True
    """Whether text that follows a call is returned as content."""

    @property
    def starts_like_text(self) -> bool:
        """Whether ordinary text is likely to contain a start marker."""
        return "{" in self.start_markers or "[" in self.start_markers

    @abstractmethod
    def read(self, scanner: Scanner, calls: ToolCallWriter) -> ParseStep[None]:
        """Parse the block at the scanner, start marker included. Raise `ParseError` if it is not one."""

    @abstractmethod
    def rule(self, grammar: GrammarBuilder, tools: Sequence[Tool], parallel: bool) -> str:
        """Return the grammar of all of a reply's calls, without the first start marker."""

    def new_id(self, name: str, index: int) -> str:
        """Return the id of a call to `name`. `index` counts the conversation's earlier calls."""
        return f"chatcmpl-tool-{secrets.token_hex(8)}"


def arguments_rule(grammar: GrammarBuilder, tool: Tool) -> str:
    """Return the grammar of a tool's arguments: its schema if it is strict, or else any JSON object."""
    return grammar.json(tool.parameters if tool.strict else {"type": "object"})


def repeated(rule: str, separator: str, parallel: bool) -> str:
    """Return the grammar of one `rule`, or of several with separators if `parallel` is set."""
    return f"{rule} ({separator} {rule})*" if parallel else rule


def listed(grammar: GrammarBuilder, items: Sequence[tuple[str, bool]], separator: str) -> str:
    """Return the grammar of some rules in order, with separators. Each comes with whether it is required."""
    # The rules are built from the last item backwards. `rest` matches the items that may follow a
    # separator, and `first` matches the same items with no separator before the first one.
    rest = first = '""'
    for item, required in reversed(items):
        first = grammar.rule(f"{item} {rest}" + ("" if required else f" | {first}"))
        rest = grammar.rule(f"({quote(separator)} {item}){'' if required else '?'} {rest}")
    return first


def read_name(scanner: Scanner) -> ParseStep[str]:
    """Skip whitespace, and read the name of a tool or a parameter."""
    yield from scanner.take_while(SPACE)
    return (yield from collect(partial(scanner.take_while, NAME_PATTERN)))


def skip_code_fence(scanner: Scanner) -> ParseStep[None]:
    """Consume any whitespace, and the start or the end of a Markdown code block if one follows."""
    if (yield from scanner.skip("```")):
        yield from scanner.skip("json")


def expect_tag_or_end(scanner: Scanner) -> ParseStep[None]:
    """Check that a tag or the end of the reply follows a call. Other text may be a part of its arguments."""
    yield from scanner.take_while(SPACE)
    if (yield from scanner.peek()) not in ("<", ""):
        raise ParseError
