"""Splits a reply's text into reasoning, content and tool calls, as it arrives."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from isoserve.processing.parsers.reasoning import HarmonyReasoningParser, ReasoningParser
from isoserve.processing.parsers.scanner import SPACE, ParseError, ParseStep, Scanner, collect
from isoserve.processing.parsers.tool_calls import Part, ToolCallWriter
from isoserve.processing.parsers.tool_parsers import harmony
from isoserve.processing.parsers.tools import ToolUse


@dataclass(frozen=True)
class OutputFormat:
    """Says whether a chat's replies may contain reasoning and tool calls, and how to parse them."""

    # This is set only if the replies may begin with reasoning.
    reasoning: ReasoningParser | None = None
    tools: ToolUse | None = None

    @property
    def markers(self) -> tuple[str, ...]:
        """The strings that the detokenizer must keep for the parsers, even if they are special tokens."""
        reasoning = self.reasoning.markers if self.reasoning else ()
        return reasoning + (
            self.tools.parser.start_markers + self.tools.parser.other_markers if self.tools else ()
        )


class ReplyParser:
    """Parses one reply incrementally. The chat APIs create one for each choice and feed it the text.

    The parts add up to the same result however the text is split into chunks.
    """

    def __init__(self, output_format: OutputFormat) -> None:
        self._format = output_format
        self._scanner = Scanner()
        self._parts: list[Part] = []
        tool_use = output_format.tools
        self._calls = ToolCallWriter(
            self._scanner,
            self._parts,
            tool_use.tools if tool_use else {},
            bool(tool_use and tool_use.calls_guaranteed),
        )
        self._emitted_calls = 0
        self._reasoning_start = self._reasoning_end = 0
        # The whitespace since the start or the last call, which is content only if text follows it.
        # It is None once there has been such text.
        self._whitespace: list[str] | None = []
        self._steps = self._read()

    @property
    def called(self) -> bool:
        """Whether the reply has at least one tool call, and no incomplete one."""
        return self._calls.count > 0 and not self._calls.incomplete

    def feed(self, text: str, last: bool) -> list[Part]:
        """Parse another chunk, and return the parts that are final. Adjacent text of one kind is joined."""
        self._scanner.feed(text, last)
        next(self._steps, None)
        parts: list[Part] = []
        for kind, group in groupby(self._parts, lambda part: part.kind):
            for part in group if kind == "call" else [Part(kind, "".join(each.text for each in group))]:
                self._emitted_calls += kind == "call"
                surplus = self._emitted_calls > 1 and self._format.tools and not self._format.tools.parallel
                if part.text and not (surplus and kind in ("call", "arguments")):
                    parts.append(part)
        self._parts.clear()
        return parts

    def reasoning_tokens(self, offsets: Sequence[int]) -> int:
        """Count the tokens that start inside the reasoning, given each token's offset in the text."""
        return bisect_left(offsets, self._reasoning_end) - bisect_left(offsets, self._reasoning_start)

    def _read(self) -> ParseStep[None]:
        if isinstance(self._format.reasoning, HarmonyReasoningParser):
            while (yield from self._scanner.peek()):
                yield from self._read_message()
            return
        if self._format.reasoning:
            yield from self._read_reasoning(self._format.reasoning)
        if self._format.tools:
            yield from self._read_calls(self._format.tools)
        else:
            yield from self._scanner.until((), self._add_content)

    def _read_reasoning(self, parser: ReasoningParser) -> ParseStep[None]:
        scanner = self._scanner
        space = yield from collect(lambda emit: scanner.take_while(SPACE, emit))
        if (yield from scanner.has(parser.start)):
            scanner.take(len(parser.start))
            space = ""
        elif parser.needs_start:
            self._add_content(space)
            return
        if parser.label and (yield from scanner.has(parser.label)):
            scanner.take(len(parser.label))
        self._reasoning_start = self._reasoning_end = scanner.offset - len(space)
        add = self._add_content if parser.stays_in_content else self._add_reasoning
        add(parser.start + space if parser.stays_in_content else space)
        if (yield from scanner.until((parser.end, *parser.implicit_end_markers), add)) == parser.end:
            scanner.take(len(parser.end))
            if parser.stays_in_content:
                add(parser.end)

    def _read_message(self) -> ParseStep[None]:
        """Read one message of the harmony format."""
        scanner, calls = self._scanner, self._calls
        text = yield from collect(partial(scanner.until, (harmony.MESSAGE,)))
        if not (yield from scanner.skip(harmony.MESSAGE)):
            # Either the reply was cut off in a header, or the model left the format.
            if not text.startswith((*harmony.MARKERS, " to")):
                self._add_content(text)
            return
        header = harmony.parse_header(text)
        if header.tool is not None and self._format.tools:
            scanner.consumed.clear()
            try:
                yield from harmony.read_call(scanner, calls, header.tool)
            except ParseError:
                calls.discard()
                self._add_content("" if calls.incomplete else "".join(scanner.consumed))
        is_reasoning = header.channel == "analysis"
        if is_reasoning and not self._reasoning_end:
            self._reasoning_start = self._reasoning_end = scanner.offset
        add = self._add_reasoning if is_reasoning else self._add_content
        end = yield from scanner.until(harmony.ENDS, add)
        scanner.take(len(end or ""))

    def _read_calls(self, tool_use: ToolUse) -> ParseStep[None]:
        scanner, calls, parser = self._scanner, self._calls, tool_use.parser
        markers = parser.start_markers + (() if tool_use.constrained else parser.fallback_markers)
        while True:
            if tool_use.calls_may_follow_text or (calls.count and parser.calls_may_follow_text):
                found = (yield from scanner.until(markers, self._add_content)) is not None
            else:
                yield from scanner.take_while(SPACE, self._add_content)
                found = False
                for start_marker in parser.start_markers if self._whitespace is not None else ():
                    found = found or (yield from scanner.has(start_marker))
            if not found:
                break
            scanner.consumed.clear()
            count_before, failed = calls.count, False
            try:
                yield from parser.read(scanner, calls)
            except ParseError:
                calls.discard()
                failed = not calls.incomplete
            if calls.count > count_before or calls.incomplete:
                self._whitespace = []
            if calls.incomplete:
                return
            if failed:
                self._add_content("".join(scanner.consumed))
        yield from scanner.until((), self._add_content)
        if self._whitespace and not calls.count and not tool_use.forced:
            self._parts.append(Part("content", "".join(self._whitespace)))

    def _add_reasoning(self, text: str) -> None:
        self._reasoning_end = self._scanner.offset
        self._parts.append(Part("reasoning", text))

    def _add_content(self, text: str) -> None:
        tool_use = self._format.tools
        if tool_use is None:
            self._parts.append(Part("content", text))
            return
        if tool_use.forced or (self._calls.count and not tool_use.parser.keeps_text_after_calls):
            return
        if self._whitespace is not None:
            self._whitespace.append(text)
            if not text.strip():
                return
            text, self._whitespace = "".join(self._whitespace), None
        self._parts.append(Part("content", text))
